"""An alignment on its own, as `Alignment.save` writes it and as `Alignment.load` and `align.reuse` read it.

It is one safetensors file, so it appears whole or not at all, and reading it runs no code. Each array holds the bytes
of one of the files that a release has for its alignment. See docs/releases.md.
"""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import fsspec
import numpy as np
import safetensors.numpy

from ucan_dist.align.provenance import Provenance
from ucan_dist.data.lineage import Lineage
from ucan_dist.errors import InputError, UcanError, shortened
from ucan_dist.release.manifest import (
    DESCRIPTION,
    FORMAT,
    LINEAGE,
    MANIFEST,
    PLOT_DATA,
    REFERENCE,
    WEIGHTS,
    Manifest,
    format_for,
    read_manifest,
)
from ucan_dist.release.output import Output
from ucan_dist.release.reference import parse_reference, read_reference, reference_file
from ucan_dist.storage.damage import Damaged
from ucan_dist.storage.folder import Folder, check_reachable
from ucan_dist.storage.hashing import checksum, fingerprint

FILE_NAME = "alignment.ucan"
"""The name of the file when the path that the user gives is a folder."""
_MARK = "ucan-dist alignment"
"""The only key in the file's metadata. Its value is the fingerprint of all arrays."""
_MARK_BYTES = 64
"""safetensors writes the metadata first, so the mark is within this many bytes of the start, even of a cut-off file."""
_CHAINED = re.compile(r"\w+(://[^\[:]*::|::\w+://)")
"""Matches fsspec's URIs for one store behind another, such as zip://cities.ucan::a.zip and simplecache::s3://a/b."""
_INDEX = "index.json"
_INDEXED = ("seed", "freeze_target", "space", "first_names")
"""The fields of `Provenance` that the index holds, beside the format."""


class SavedAlignment(NamedTuple):
    """An alignment as it is stored, which can be read and written without torch."""

    map_files: tuple[bytes, bytes]
    """The arguments of `Alignment.from_files`."""
    provenance: Provenance

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write the file at `path`, or into it if it is a folder. The only file that this replaces is one like it."""
        if _CHAINED.match(uri := _as_uri(path)):  # An archive would lose its other files.
            raise InputError(
                "An alignment can be loaded from a chained URI, but not saved to one. Name the store itself."
            )
        check_reachable(uri)
        folder = Folder.at(uri)
        with folder.refusing_if_unwritable():
            is_folder = uri.endswith("/") or (folder.details() or {}).get("type") == "directory"
            if is_folder and (is_output(uri) or _is_release(folder)):
                raise InputError(
                    f"{folder.uri()} is the output of a run, or one of its releases, and has an alignment of its own. "
                    "Save to another path."
                )
            if output := _output_above(folder):
                raise InputError(f"{folder.uri()} is among the releases of {output}. Save to another path.")
            name = FILE_NAME if is_folder else ""
            if (existing := folder.details(name)) and existing["size"] and not _has_mark(folder, name):
                raise InputError(
                    f"{folder.uri(name)} exists and is not a saved alignment, so it was left as it is. "
                    "Remove it, or save to another path."
                )
            folder.write(name, self._to_bytes())
            folder.flush([name])

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "SavedAlignment":
        """Read the alignment at `path`: a saved file or its folder, a release, or an output's current release."""
        if _CHAINED.match(uri := _as_uri(path)):
            return cls._of_file(Folder(*fsspec.url_to_fs(uri)), "")
        check_reachable(uri)
        folder = Folder.at(uri)
        if (details := folder.details()) and details["type"] != "directory":
            return cls._of_file(folder, "")
        if is_output(uri):
            return cls._of_release(*Output(uri).open())
        if folder.has(FILE_NAME):
            return cls._of_file(folder, FILE_NAME)
        if _is_release(folder) and (manifest := read_manifest(folder)):
            return cls._of_release(folder, manifest)
        raise InputError(
            f"There is no release in {folder.uri()}, and no saved alignment. "
            "Give the path that `Alignment.save` was given, or the output of a finished `ucan run`."
        )

    @classmethod
    def _of_release(cls, folder: Folder, manifest: Manifest) -> "SavedAlignment":
        map_files = manifest.read(folder, DESCRIPTION), manifest.read(folder, WEIGHTS)
        return cls(map_files, release_provenance(folder, manifest))

    @classmethod
    def _of_file(cls, folder: Folder, name: str) -> "SavedAlignment":
        where = folder.uri(name)
        if not _has_mark(folder, name):
            raise InputError(f"{where} is not a file that `Alignment.save` has written. Check the path.")
        files = _verified_files(folder.read(name))
        if files is None:
            raise InputError(f"The saved alignment {where} is damaged or cut short. Copy it or save it again.")
        index = json.loads(files[_INDEX])
        if index["format"] > FORMAT:
            raise UcanError(
                f"{where} has format {index['format']}, and this ucan-dist reads up to {FORMAT}. Upgrade it."
            )
        provenance = Provenance(
            **{field: index[field] for field in _INDEXED},
            lineage=Lineage.from_bytes(files[LINEAGE]) if LINEAGE in files else None,
            reference=parse_reference(files[REFERENCE]),
            plot_data=files.get(PLOT_DATA),
        )
        return cls((files[DESCRIPTION], files[WEIGHTS]), provenance)

    def _to_bytes(self) -> bytes:
        (description, weights), provenance = self
        index = {"format": format_for(description)} | {field: getattr(provenance, field) for field in _INDEXED}
        optional = {LINEAGE: provenance.lineage and provenance.lineage.to_bytes(), PLOT_DATA: provenance.plot_data}
        files = {
            _INDEX: json.dumps(index).encode(),
            DESCRIPTION: description,
            WEIGHTS: weights,
            REFERENCE: reference_file(provenance.reference),
        } | {name: data for name, data in optional.items() if data}
        arrays = {name: np.frombuffer(data, np.uint8) for name, data in files.items()}
        return safetensors.numpy.save(arrays, {_MARK: _fingerprint(files)})


def release_provenance(folder: Folder, manifest: Manifest) -> Provenance:
    """Return what a release records of its alignment. A damaged record is left out, since the maps work without it."""
    files = {}
    for name in manifest.files.keys() & {LINEAGE, PLOT_DATA}:
        with contextlib.suppress(Damaged):
            files[name] = manifest.read(folder, name)
    align = manifest.settings["align"]
    return Provenance(
        seed=align["seed"],
        freeze_target=align.get("freeze_target", False),
        space=manifest.space,
        first_names=manifest.first_names,
        lineage=Lineage.from_bytes(files[LINEAGE]) if LINEAGE in files else None,
        reference=read_reference(folder, manifest),
        plot_data=_without_ids(files[PLOT_DATA]) if PLOT_DATA in files else None,
    )


def is_output(uri: str) -> bool:
    """Return whether runs have finished a release at `uri`, published or not."""
    output = Output(uri)
    return output.current() is not None or bool(output.finished())


def _output_above(folder: Folder) -> str | None:
    """Return the URI of the output in whose folder of releases `folder` lies, if there is one."""
    roots = (folder.root[: found.start()] for found in re.finditer(r"(?<=.)/releases(?=/|$)", folder.root))
    return next(filter(is_output, (folder.with_root(root).uri() for root in roots)), None)


def _as_uri(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike) or not str(path):
        raise InputError(f"Give a path or a URI for the alignment. Found {shortened(repr(path))}.")
    return str(path)  # `os.fspath` would make a remote path object drop its protocol, or download itself.


def _without_ids(plot_data: bytes) -> bytes:
    """Drop the example searches, which name rows by their ids. A saved alignment is made to be passed on."""
    plots = json.loads(plot_data)
    for domain in plots["domains"].values():
        domain.pop("examples", None)
    return json.dumps(plots, separators=(",", ":")).encode()


def _is_release(folder: Folder) -> bool:
    return folder.has(MANIFEST) and folder.has(DESCRIPTION)


def _has_mark(folder: Folder, name: str) -> bool:
    return folder.has(name) and _MARK.encode() in folder.read(name, 0, _MARK_BYTES)


def _verified_files(data: bytes) -> dict[str, bytes] | None:
    """Return the files that a saved alignment holds, or None if it is not as it was written."""
    try:
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        files = {name: array.tobytes() for name, array in safetensors.numpy.load(data).items()}
        return files if header["__metadata__"][_MARK] == _fingerprint(files) else None
    except (ValueError, KeyError, safetensors.SafetensorError):
        return None


def _fingerprint(files: Mapping[str, bytes]) -> str:
    return fingerprint({name: checksum(data) for name, data in files.items()})
