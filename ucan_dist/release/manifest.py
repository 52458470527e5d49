"""The manifest, which lists a release's files with their checksums, and says what a query needs to know.

It is written last, so a release exists from the moment that its manifest does. See docs/releases.md.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import xxhash
from pydantic import model_validator

from ucan_dist.errors import InputError, UcanError
from ucan_dist.index.shard import Shard
from ucan_dist.records import Ranking, Record
from ucan_dist.storage.damage import Damaged, damaged, note_damage
from ucan_dist.storage.folder import Folder
from ucan_dist.storage.hashing import checksum

T = TypeVar("T")

FORMAT = 3
"""The highest version of the stored format. A release has the lowest that is enough for it: see `format_for`."""

# The names of files and subfolders in a release's folder.
MANIFEST = "manifest.json"
REPORT = "report.json"
TASK_RECORDS = "receipts.json"
ALIGNED = "aligned"
SAMPLES = "samples"
PENDING = "pending"
"""While rows are being erased, the files that are about to replace others. See `revision.py`."""
REFERENCE = "reference.safetensors"
ANCHORS = "anchors.safetensors"
RECENT = "recent.json"
BLEND = "blend.safetensors"
DESCRIPTION = "alignment/alignment.json"
WEIGHTS = "alignment/alignment.safetensors"
LANDMARKS = "alignment/landmarks.safetensors"
"""Only releases of version 0.1 have this, in place of `REFERENCE`."""
PLOT_DATA = "alignment/exhibits.json"
LINEAGE = "alignment/lineage.safetensors"
TRIALS = "alignment/trials.parquet"
CURVES = "alignment/curves.parquet"
ALIGNMENT_FILES = (DESCRIPTION, WEIGHTS, LANDMARKS, PLOT_DATA, LINEAGE, TRIALS, CURVES)
"""An alignment needs only the first two."""

SPACE_ID_DIGITS = 12
"""A space id has this many hex digits, which is short enough to read and too long to be repeated by chance."""

_BLOCK_BYTES = 16 << 20
"""A file is checked in blocks of this size: few requests, and little memory even on 16 threads."""


class Rewritten(UcanError):
    """A file is not what the reader's manifest says, because forgotten rows have been erased from it since."""


class Stamp(Record):
    """The size and checksum of a file as it was written."""

    size: int
    checksum: str
    footer: "Stamp | None" = None
    """For a Parquet file, the stamp of its footer, which lets a reader check a part of the file."""

    @classmethod
    def of(cls, data: Any) -> "Stamp":
        """Return the stamp of any buffer."""
        return cls(size=memoryview(data).nbytes, checksum=checksum(data))

    @classmethod
    def of_file(cls, name: str, data: Any) -> "Stamp":
        """Return the stamp of a file, with that of its footer if it is a Parquet file."""
        stamp = cls.of(data)
        return stamp.model_copy(update={"footer": cls.of(parquet_footer(data))}) if name.endswith(".parquet") else stamp

    @property
    def pending_name(self) -> str:
        """Where the file lies while it has yet to replace an older one."""
        return f"{PENDING}/{self.checksum}"

    def at_either_name(self, name: str, read: Callable[[str], T]) -> T:
        """Return `read(name)` or, if that raises `Damaged`, what it gives for the pending file."""
        try:
            return read(name)
        except Damaged:
            with contextlib.suppress(Damaged):
                return read(self.pending_name)
            return read(name)  # The pending file may have been put in its place just now.

    def matches(self, data: Any) -> bool:
        """Return whether a buffer is what was written."""
        return memoryview(data).nbytes == self.size and checksum(data) == self.checksum

    def read(self, folder: Folder, name: str) -> bytes:
        """Return the whole file, or raise `Damaged`."""

        def read_checked(name: str) -> bytes:
            data = folder.read_if_there(name)
            if data is None or not self.matches(data):
                raise damaged(folder.uri(name), "is missing" if data is None else "does not match its checksum")
            return data

        return self.at_either_name(name, read_checked)

    def verify(self, folder: Folder, name: str) -> None:
        """Raise `Damaged` unless the file is sound. It is never in memory as a whole."""
        if fault := self.fault(folder, name):
            raise damaged(folder.uri(name), fault)

    def fault(self, folder: Folder, name: str) -> str | None:
        """Return what is wrong with the file, or None if it is sound, either in its place or as a pending file."""
        is_sound = not self.fault_at(folder, name) or not self.fault_at(folder, self.pending_name)
        return None if is_sound else self.fault_at(folder, name)  # It may have been put in its place just now.

    def fault_at(self, folder: Folder, name: str) -> str | None:
        """Read the file of this very name a block at a time, and return what is wrong with it, or None."""
        details, digest = folder.details(name), xxhash.xxh3_128()
        if details is None or details["size"] != self.size:
            return "has the wrong size" if details else "is missing"
        try:
            for start in range(0, self.size, _BLOCK_BYTES):
                digest.update(folder.read(name, start, min(start + _BLOCK_BYTES, self.size)))
        except FileNotFoundError:
            return "is missing"
        return None if digest.hexdigest() == self.checksum else "does not match its checksum"


def parquet_footer(data: Any) -> memoryview:
    """Return the end of a Parquet file: its metadata, then four bytes for that length, and four magic bytes."""
    view = memoryview(data).cast("B")
    return view[-8 - int.from_bytes(view[-8:-4], "little") :]


class Manifest(Record):
    """The content of a release's manifest.json."""

    format: int = 1
    name: str
    settings: dict[str, Any]
    """Every setting of the run, defaults included."""
    input: str | None = None
    """The input's absolute path or URI. The settings may have a relative path."""
    input_fingerprint: str
    """Identifies the input's place, and the name, size and version of each of its files."""
    fingerprint: str
    """Identifies the input, the code and every setting that shapes the result. Equal ones mean equal releases."""
    target: str
    space: str = ""
    """The id of the space that the aligned vectors are in."""
    first_names: dict[str, str] = {}
    """The name with which each renamed domain entered the space, by its present name."""
    dimension: int
    ranking: Ranking
    filters: list[str]
    """The columns that a query may filter on."""
    display: list[str] = []
    """The columns that are stored only to be shown with hits. If there are any, each shard has a `display_file`."""
    shards: dict[str, list[Shard]]
    """Each domain's shards."""
    lookup: list[str]
    """The files of the table that says which domains hold an id. Each has an equal range of the sorted row keys."""
    files: dict[str, Stamp]
    erased: str | None = None
    """The mark of an entry of the output's tombstone log. The release has no row that was forgotten up to that one."""
    built_shards: dict[str, int] | None = None
    """Once rows have been erased: what `shard_sizes` was before."""

    @model_validator(mode="before")
    @classmethod
    def _with_space(cls, values: Any) -> Any:
        """Version 0.1 stored no space id. Each of its fits made a new space, so the maps' checksum serves as one."""
        if "space" in values:
            return values
        weights = dict(values["files"].get(WEIGHTS, {}))
        return values | {"space": weights.get("checksum", "")[:SPACE_ID_DIGITS]}

    def read(self, folder: Folder, name: str) -> bytes:
        """Return one of the release's files, or raise `Damaged`. If it has been erased since, return the new one."""
        try:
            with self.noting_damage(folder, name):
                return self.files[name].read(folder, name)
        except Rewritten:
            if name not in (latest := self.latest(folder)).files:
                raise
            return latest.read(folder, name)

    def latest(self, folder: Folder) -> "Manifest":
        """Return the manifest that has replaced this one in an erasure, or else this very object."""
        with contextlib.suppress(Damaged):
            if (stored := read_manifest(folder)) and stored.erased != self.erased:
                return stored
        return self

    def check_has_rows(self) -> None:
        """Raise an `InputError` if there is nothing to query or read."""
        if not self.shards:
            raise InputError(f"Release {self.name} has no rows, since all of them have been forgotten.")

    def shard_sizes(self) -> dict[str, int]:
        """Return the bytes of each shard as it was built, by name. An erasure changes neither them nor their order."""
        return self.built_shards or {
            shard.name: self.files[shard.index_file].size + self.files[shard.rows_file].size
            for shards in self.shards.values()
            for shard in shards
        }

    @contextlib.contextmanager
    def noting_damage(self, folder: Folder, name: str) -> Iterator[None]:
        """If the block finds the file `name` damaged, leave a note of it, so that the next run repairs it.

        If the file has been replaced in an erasure, raise `Rewritten` instead.
        """
        try:
            yield
        except Damaged:
            if self.latest(folder).files.get(name) != self.files.get(name):
                raise Rewritten(
                    f"`ucan forget` erased rows from release {self.name} while it was being read. Start again."
                ) from None
            if folder.has(MANIFEST):  # Otherwise the release has been removed, which is not damage.
                note_damage(folder, [name])
            raise

    def write(self, folder: Folder) -> None:
        """Finish the release: make sure that its files are all there and on disk, and then add the manifest."""
        self.check_sizes(folder)
        folder.flush(self.files)
        folder.write(MANIFEST, self.to_bytes())

    def to_bytes(self) -> bytes:
        """Return the file, which ends in its own checksum."""
        body = self.model_dump_json().encode()
        return body[:-1] + _ending(checksum(body))

    def check_sizes(self, folder: Folder) -> None:
        """Raise `Damaged` if a file is missing or has the wrong size. This takes one listing, and reads no file."""
        listed = folder.files()
        for name, stamp in self.files.items():
            if listed.get(name, {}).get("size") != stamp.size and stamp.pending_name not in listed:
                if (latest := self.latest(folder)) is not self:
                    return latest.check_sizes(folder)
                if self.erased and (folder.details(name) or {}).get("size") == stamp.size:
                    continue  # It was put in its place while the folder was being listed.
                raise damaged(folder.uri(name), "has the wrong size" if name in listed else "is missing")
        return None


def format_for(description: bytes) -> int:
    """Return the lowest format whose readers apply the maps with this DESCRIPTION rightly. Older ones refuse them."""
    domains = json.loads(description)["domains"].values()
    if any("rank" in domain for domain in domains):
        return 3
    return 2 if any("clusters" in domain or "width" in domain for domain in domains) else 1


def read_manifest(folder: Folder) -> Manifest | None:
    """Return the manifest in a release's folder, or None if it has none. Raise `Damaged` if it is unsound."""
    data = folder.read_if_there(MANIFEST)
    if data is None:
        return None
    try:
        values = json.loads(data)
        if "checksum" in values:  # Manifests from version 0.1 have none.
            body = data.removesuffix(_ending(values["checksum"])) + b"}"
            if checksum(body) != values["checksum"]:
                raise damaged(folder.uri(MANIFEST), "does not match its checksum")
        if values["format"] > FORMAT:
            raise UcanError(
                f"{folder.uri()} has format {values['format']}, and this ucan-dist reads up to {FORMAT}. Upgrade it."
            )
        return Manifest.model_validate(values)
    except (ValueError, KeyError, TypeError):
        raise damaged(folder.uri(MANIFEST), "cannot be read") from None


def _ending(own_checksum: str) -> bytes:
    """Return a manifest's last field, which holds the checksum of the manifest without that field."""
    return f',"checksum":"{own_checksum}"}}'.encode()
