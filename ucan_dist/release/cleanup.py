"""Removing old releases, and what dead runs have left. Only files that a run writes are ever removed.

Files that releases share are hard links or copies, so a release never depends on another's folder.
"""

import re
from concurrent.futures import ThreadPoolExecutor

from ucan_dist.errors import InputError
from ucan_dist.records import PAGE
from ucan_dist.release.manifest import (
    ALIGNED,
    ALIGNMENT_FILES,
    ANCHORS,
    BLEND,
    MANIFEST,
    PENDING,
    RECENT,
    REFERENCE,
    REPORT,
    SAMPLES,
    TASK_RECORDS,
)
from ucan_dist.release.output import Output
from ucan_dist.release.workspace import WORK
from ucan_dist.storage.damage import read_notes
from ucan_dist.storage.folder import STAGED, THREADS

_FOLDERS = (ALIGNED, "alignment", "keys", "lookup", "rejects", SAMPLES, "shards")
_TASK_FILE = re.compile(rf"({'|'.join(_FOLDERS)})/[a-z]+-[0-9a-f]{{20}}(-\d+)?\.(parquet|u64|faiss|arrows?)")


def is_product_file(name: str) -> bool:
    """Return whether a file in a release's folder is one that a run writes."""
    return (
        name in (MANIFEST, REPORT, PAGE, BLEND, TASK_RECORDS, RECENT, REFERENCE, ANCHORS, *ALIGNMENT_FILES)
        or name.startswith((f"{WORK}/", f"{PENDING}/"))
        or bool(_TASK_FILE.fullmatch(name) or STAGED.fullmatch(name.rpartition("/")[2]))
    )


def keep_newest(output: Output, count: int) -> list[str]:
    """Remove old releases and the folders of dead runs, and return their names.

    A good release is one that was published and is not damaged. These releases stay:

    - the `count` newest good ones, and any others among the `count` newest of all;
    - the current one, and the last good one before it, to roll back to;
    - those that are being built.
    """
    if count < 1:
        raise InputError(f"--keep-newest should be at least 1. Found {count}.")
    finished = output.finished()
    published = list(dict.fromkeys(pointer.release for pointer in output.pointers()))
    good = [name for name in published if name in finished and output.intact(name)]
    roll_back_to = [name for name in good if name != published[0]][:1]
    kept = {*sorted(good)[-count:], *finished[-count:], *roll_back_to}
    old = [name for name in finished if name not in kept and not output.is_being_built(name)]
    return sorted([name for name in old if remove(output, name)] + sweep(output))


def sweep(output: Output) -> list[str]:
    """Remove the folders of runs that died, and return their names.

    A run that died after finishing its release loses only its work files. Notes of damage in releases that no longer
    exist are removed too.
    """

    def remove_if_dead(name: str) -> bool:
        # The checks are in this order because a live run may finish at any moment, and a dead one cannot.
        if output.is_being_built(name):
            return False
        if output.is_finished(name):
            remove_work(output, name)
            return False
        return remove(output, name)

    names = output.names()
    output.folder.remove(note.file_name for note in read_notes(output.folder) if set(note.releases).isdisjoint(names))
    with ThreadPoolExecutor(THREADS) as pool:
        return [name for name, was_removed in zip(names, pool.map(remove_if_dead, names), strict=True) if was_removed]


def remove_work(output: Output, name: str) -> None:
    """Remove the files that only the release's own run needed."""
    (output.release(name) / WORK).clear()


def remove(output: Output, name: str) -> bool:
    """Remove a release's files, and return whether it had any. The current release is never removed."""
    if output.current() == name:
        return False
    folder = output.release(name)
    # The manifest goes first, after which nobody can switch to the release. It comes back if somebody just did.
    if manifest := folder.read_if_there(MANIFEST):
        folder.remove([MANIFEST])
        if output.current() == name:
            folder.write(MANIFEST, manifest)
            folder.flush([MANIFEST])
            return False
    product_files = [file for file in folder.files() if is_product_file(file)]
    folder.remove(file for file in product_files if not file.startswith(f"{WORK}/"))
    remove_work(output, name)  # The heartbeat goes last, so that a removal that is cut short still shows a dead run.
    folder.remove_if_empty([*_FOLDERS, PENDING, ""])
    return bool(manifest or product_files)
