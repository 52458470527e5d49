"""Checks every file of an output, and restores damaged files from sound copies in other releases."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ucan_dist.release.manifest import MANIFEST, Manifest, Stamp, read_manifest
from ucan_dist.release.output import Output
from ucan_dist.storage.damage import Damaged, DamageNote, read_notes
from ucan_dist.storage.folder import THREADS, Folder

DamageByRelease = dict[str, dict[str, str]]
"""For each damaged release, what is wrong with each of its damaged files."""


def verify(output: Output) -> DamageByRelease:
    """Check every file of every finished release against its checksum, and return what is damaged."""
    damage: DamageByRelease = {}
    known: dict[tuple[object, Stamp], str | None] = {}
    for name in sorted({*output.finished(), *filter(None, [output.current()])}):
        folder = output.release(name)
        try:
            manifest = read_manifest(folder)
            faults = _faults(folder, manifest, known) if manifest else {MANIFEST: "is missing"}
            while faults and manifest and manifest is not (manifest := manifest.latest(folder)):
                faults = _faults(folder, manifest, known)  # Rows were erased from it meanwhile.
        except Damaged:
            faults = {MANIFEST: "cannot be read"}
        if faults and (output.is_finished(name) or output.current() == name):  # Else it was just removed.
            damage[name] = faults
    return damage


def _faults(folder: Folder, manifest: Manifest, known: dict[tuple[object, Stamp], str | None]) -> dict[str, str]:
    """Return what is wrong with each damaged file. `known` saves reading a hard-linked file once for each release."""
    listed = folder.files()

    def fault(name: str) -> str | None:
        stamp, inode = manifest.files[name], listed.get(name, {}).get("ino")
        identity = (inode or folder.path(name), stamp)
        # That a file is missing is true of one link only, as when an old release is being removed.
        if identity not in known or known[identity] == "is missing":
            known[identity] = stamp.fault(folder, name)
        return known[identity]

    with ThreadPoolExecutor(THREADS) as pool:
        faults = dict(zip(manifest.files, pool.map(fault, manifest.files), strict=True))
    return {name: problem for name, problem in faults.items() if problem}


def note_findings(output: Output, damage: DamageByRelease) -> None:
    """Leave notes for the next run. A release that is being built may have reused a damaged file."""
    unfinished = [name for name in output.names() if not output.is_finished(name)] if damage else []
    for name, faults in damage.items():
        DamageNote(releases=[name, *unfinished], files=sorted(faults)).save(output.folder)


def restore(output: Output, last_try: bool) -> list[str]:
    """Replace each noted file that is damaged with another release's sound copy, and return the files' URIs.

    The copy has the checksum that the manifest names, so the release becomes again what it was when it was written.
    After the `last_try`, what is still damaged stays noted, and later calls leave it alone.
    """
    notes = [note for note in read_notes(output.folder) if not note.repair_tried]
    if not notes:
        return []
    manifests = dict(readable_manifests(output))
    being_built = [name for name in output.names() if output.is_being_built(name)]
    restored = []
    for note in notes:
        remaining = []  # These narrower notes replace this one.
        for release in sorted(manifests.keys() & set(note.releases)):
            folder, stamps, lost = output.release(release), manifests[release].files, []
            for name in note.files:
                if name not in stamps or not stamps[name].fault(folder, name):
                    continue
                if manifests[release].latest(folder) is not manifests[release]:
                    continue  # The file has just been replaced in an erasure, which a copy would undo.
                if source := _sound_copy(output, manifests, name, stamps[name]):
                    folder.copy_from(source, name)
                    folder.flush([name])
                    restored.append(folder.uri(name))
                else:
                    lost.append(name)
            if lost:
                remaining.append(DamageNote(releases=[release], files=lost, repair_tried=last_try))
        if building := [name for name in note.releases if name in being_built]:
            remaining.append(DamageNote(releases=building, files=note.files))
        for narrower in remaining:
            narrower.save(output.folder)
        if note not in remaining:
            output.folder.remove([note.file_name])
    return restored


def readable_manifests(output: Output) -> Iterator[tuple[str, Manifest]]:
    """Yield the name and manifest of each release whose manifest can be read, newest first."""
    for name in reversed(output.names()):
        with contextlib.suppress(Damaged):
            if manifest := read_manifest(output.release(name)):
                yield name, manifest


def _sound_copy(output: Output, manifests: dict[str, Manifest], name: str, stamp: Stamp) -> Folder | None:
    """Return the folder of one of these releases in which the file `name` matches `stamp`, if there is one."""
    for release, manifest in manifests.items():
        listed = manifest.files.get(name)
        if listed and listed.checksum == stamp.checksum and not stamp.fault_at(output.release(release), name):
            return output.release(release)
    return None
