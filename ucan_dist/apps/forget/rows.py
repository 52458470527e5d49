"""Erases forgotten rows from the large files of one release, and brings the records of their tasks in line.

The result is what the release's run would have stored without those rows, under the same file names and task keys. The
next run therefore takes the files over as usual.
"""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from ucan_dist.apps.forget import row_files
from ucan_dist.apps.forget.row_files import AlignedEdit
from ucan_dist.apps.forget.text import names_forgotten_id, without_ids
from ucan_dist.cores import usable_cores
from ucan_dist.data import keys
from ucan_dist.data.row_ranges import RowRange
from ucan_dist.data.tombstones import Tombstones
from ucan_dist.errors import UcanError
from ucan_dist.index.removal import without_rows
from ucan_dist.index.shard import Shard
from ucan_dist.release.aligned import source_checksums
from ucan_dist.release.manifest import SAMPLES, TASK_RECORDS
from ucan_dist.release.revision import Revision
from ucan_dist.storage.hashing import hash_strings

T = TypeVar("T")

MAX_THREADS = 8
"""Each thread holds a few copies of one file of about 100 MB, so this bounds the memory."""


@dataclass
class ErasedRows:
    """What has been taken out of one release."""

    shards: dict[str, list[Shard]]
    """The shards that are left. A domain that has lost its last row is not among them."""
    ids: set[str] = field(default_factory=set)
    """The forgotten ids that the release had anywhere: as rows, as rows that were gone, or as rejects."""
    rows: Counter[str] = field(default_factory=Counter)
    """How many rows each domain has lost."""
    labelled: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many of those had a value, by domain and stored column."""
    vectors: list[np.ndarray] = field(default_factory=list)
    """Their aligned vectors, in blocks (rows, d)."""


class _Hit(NamedTuple):
    """The forgotten rows of one shard, with those that are gone from its domain."""

    domain: str
    shard: Shard
    positions: np.ndarray
    ids: list[str]


def erase_rows(revision: Revision, tombstones: Tombstones, known_ids: Mapping[str, str]) -> ErasedRows:
    """Erase the rows from the shards, aligned files, samples, rejects, keys and task records of a release.

    `known_ids` has the id of any tombstone for which the caller knows it. If it has them all, the lookup table says
    which domains' shards to read. Otherwise every shard's ids are read.
    """
    return _RowEraser(revision, tombstones).erase(known_ids)


class _RowEraser:
    def __init__(self, revision: Revision, tombstones: Tombstones) -> None:
        self._revision, self._manifest, self._tombstones = revision, revision.manifest, tombstones
        self._records: dict[str, Any] = json.loads(revision.read(TASK_RECORDS))
        self._erased = ErasedRows({})

    def erase(self, known_ids: Mapping[str, str]) -> ErasedRows:
        before = json.dumps(self._records)
        hits = self._find(known_ids)
        aligned = self._erase_aligned(hits)
        self._erase_shards(hits, aligned)
        self._erase_rejects()
        self._erase_keys()
        for key, record in list(self._records.items()):
            self._settle_record(key, record)
        if (after := json.dumps(self._records)) != before:
            self._revision.write(TASK_RECORDS, after.encode())
        return self._erased

    def _find(self, known_ids: Mapping[str, str]) -> dict[str, _Hit]:
        """Return the forgotten rows of each shard that has any, by the shard's name."""

        def find(entry: tuple[str, Shard]) -> _Hit:
            domain, shard = entry
            change = functools.partial(row_files.erase_shard_ids, self._tombstones, domain)
            return _Hit(domain, shard, *self._revision.edit(shard.rows_file, change))

        domains = self._domains_holding(known_ids)
        # The lookup table has no key for a row that is gone.
        shards = [
            (domain, shard)
            for domain, own in self._manifest.shards.items()
            for shard in own
            if domain in domains or shard.gone
        ]
        hits = {hit.shard.name: hit for hit in _side_by_side(find, shards) if hit.ids}
        self._erased.ids.update(*(hit.ids for hit in hits.values()))
        return hits

    def _domains_holding(self, known_ids: Mapping[str, str]) -> set[str]:
        domains, lookup = list(self._manifest.shards), self._manifest.lookup
        if not domains or not known_ids.keys() >= self._tombstones.in_any_domain:
            return set(domains)
        hashes = hash_strings(pa.array([known_ids[tombstone] for tombstone in self._tombstones.in_any_domain]))
        buckets, domain_hashes = keys.bucket_of(hashes, len(lookup)), hash_strings(pa.array(domains))

        def look_up(bucket: int) -> list[str]:
            stored = np.frombuffer(self._revision.read(lookup[bucket]), "<u8")
            numbers = keys.domains_holding(stored, hashes[buckets == bucket], domain_hashes)[1]
            return [domains[number] for number in np.unique(numbers)]

        return set().union(*_side_by_side(look_up, np.unique(buckets).tolist()))

    def _ranges(self, shard: Shard) -> list[tuple[RowRange, int, bool]]:
        """Return each range of a shard's rows, the position of its first row, and whether it is live."""
        ranges, position = [], 0
        for fields in self._records[shard.name]["result"]["runs"]:
            is_live = not any(start <= position < stop for start, stop in shard.gone)
            ranges.append((RowRange(*fields), position, is_live))
            position += ranges[-1][0].rows
        return ranges

    def _erase_aligned(self, hits: Mapping[str, _Hit]) -> dict[str, AlignedEdit]:
        """Erase the aligned files that the shards point to, and the samples of the same parts of the input."""
        files = {
            rows.file
            for hit in hits.values()
            for rows, position, is_live in self._ranges(hit.shard)
            if is_live and _count_between(hit.positions, position, position + rows.rows)
        }
        change = functools.partial(row_files.erase_aligned, self._tombstones)
        edits = dict(zip(files, _side_by_side(lambda file: self._revision.edit(file, change), files), strict=True))
        parts = {key: own for key, record in self._records.items() if (own := edits.keys() & record["files"])}
        for key, own in parts.items():
            for file in sorted(own):
                self._count_out(self._records[key]["result"], file, edits[file])
        _side_by_side(self._erase_sample, parts)
        return edits

    def _count_out(self, part: dict[str, Any], file: str, edit: AlignedEdit) -> None:
        """Subtract what a file has lost from its part's result, and add it to the release's total."""
        part["files"][file] = edit.groups
        if not edit.groups:
            del part["files"][file]
        part["forgotten"] = part.get("forgotten", 0) + edit.rows.total()
        if "unlabelled" in part:  # Version 0.1 did not count them.
            part["unlabelled"] = [
                (domain, column, count - edit.rows[domain] + edit.labelled[domain, column])
                for domain, column, count in part["unlabelled"]
                if count > edit.rows[domain] - edit.labelled[domain, column]
            ]
        self._erased.rows += edit.rows
        self._erased.labelled += edit.labelled
        self._erased.vectors.append(edit.vectors)

    def _erase_sample(self, key: str) -> None:
        record = self._records[key]
        for file in (file for file in record["files"] if file.startswith(f"{SAMPLES}/")):
            change = functools.partial(row_files.erase_sample, self._tombstones, record["result"]["sample"])
            record["result"]["sample"] = self._revision.edit(file, change)

    def _erase_shards(self, hits: Mapping[str, _Hit], aligned: Mapping[str, AlignedEdit]) -> None:
        """Erase the shards' other files, and renumber the rows in every shard's record."""
        _side_by_side(self._erase_index, hits.values())
        for domain, shards in self._manifest.shards.items():
            for shard in shards:
                positions = hits[shard.name].positions if shard.name in hits else np.empty(0, np.int64)
                if (left := _shard_without(shard, positions)).live_rows:
                    self._renumber(shard, positions, aligned)
                    self._erased.shards.setdefault(domain, []).append(left)
                else:
                    for file in self._records.pop(shard.name)["files"]:
                        self._revision.drop(file)
        for domain, shards in self._manifest.shards.items():
            lost = sum(shard.live_rows for shard in shards)
            lost -= sum(shard.live_rows for shard in self._erased.shards.get(domain, ()))
            if lost != self._erased.rows[domain]:
                raise UcanError(f'The shards and the aligned files of "{domain}" do not have the same rows.')

    def _erase_index(self, hit: _Hit) -> None:
        shard, positions = hit.shard, hit.positions
        if _shard_without(shard, positions).live_rows:
            self._revision.edit(shard.index_file, lambda data: (without_rows(data, positions), None))
            if shard.display_file in self._manifest.files:
                self._revision.edit(shard.display_file, functools.partial(row_files.erase_shard_columns, positions))

    def _renumber(self, shard: Shard, positions: np.ndarray, aligned: Mapping[str, AlignedEdit]) -> None:
        """Make a shard's record name its rows by their places in the new aligned files."""
        result, runs = self._records[shard.name]["result"], []
        sources = result.get("sources", {})  # Older releases have none, and no run takes their shards over.
        for rows, position, is_live in self._ranges(shard):
            lost = _count_between(positions, position, position + rows.rows)
            if is_live and rows.file in aligned and lost < rows.rows:
                rows = aligned[rows.file].moved(rows)
                sources |= source_checksums([rows], self._revision.files)
            elif lost and not is_live:
                sources.pop(rows.file, None)  # If that file came back, its row numbers would be other ones.
            if lost < rows.rows:
                runs.append(rows._replace(rows=rows.rows - lost))
        result["runs"], result["shard"]["rows"] = runs, shard.rows - len(positions)

    def _erase_rejects(self) -> None:
        files = [file for file in self._manifest.files if file.startswith("rejects/")]
        change = functools.partial(row_files.erase_rejects, self._tombstones)
        self._erased.ids.update(*_side_by_side(lambda file: self._revision.edit(file, change), files))

    def _erase_keys(self) -> None:
        """Take the rows' keys out of the lookup table, and drop each file of a part's keys that has one of them.

        A part's counts cannot be corrected from here, so the next run scans that part again. That reads no vector.
        """
        if not self._erased.ids:
            return
        scans = {key: record for key, record in self._records.items() if key.startswith("keys-")}
        domains = {name for record in scans.values() for name in record["result"]["tallies"]}
        ids, lookup = pa.array(sorted(self._erased.ids)), self._manifest.lookup
        files = [lookup[bucket] for bucket in np.unique(keys.bucket_of(hash_strings(ids), len(lookup)))]
        files += [file for file in self._manifest.files if file.startswith("lookup/") and file not in lookup]
        change = functools.partial(
            row_files.erase_lookup, self._tombstones, ids, sorted({*domains, *self._manifest.shards})
        )
        row_keys, holding = zip(*_side_by_side(lambda file: self._revision.edit(file, change), files), strict=True)
        holders = set().union(*holding)
        files = [
            file for scan in scans.values() if holders & scan["result"]["tallies"].keys() for file in scan["files"]
        ]
        drop = functools.partial(row_files.drop_if_holding, np.unique(np.concatenate(row_keys)))
        _side_by_side(lambda file: self._revision.edit(file, drop), files)

    def _settle_record(self, key: str, record: dict[str, Any]) -> None:
        """Give a record the new stamps of its files, or drop it if it no longer holds. The task is then done again."""
        kind, stamps = key.partition("-")[0], self._revision.files
        changed = [file for file in record["files"] if stamps.get(file) != self._manifest.files.get(file)]
        if kind in ("part", "keys"):
            record["result"]["examples"] = without_ids(record["result"]["examples"], self._tombstones, self._erased.ids)
        if kind in ("part", "shard"):
            record["files"] |= {file: stamps[file].model_dump() for file in changed if file in stamps}
            record["files"] = {file: stamp for file, stamp in record["files"].items() if file in stamps}
        elif changed or (kind != "keys" and names_forgotten_id(record["result"], self._tombstones)):
            del self._records[key]


def _shard_without(shard: Shard, positions: np.ndarray) -> Shard:
    """Return what the manifest says of a shard once the rows at the sorted `positions` have left it."""
    gone = [tuple(edge - int(positions.searchsorted(edge)) for edge in edges) for edges in shard.gone]
    return shard.model_copy(
        update={"rows": shard.rows - len(positions), "gone": [(start, stop) for start, stop in gone if stop > start]}
    )


def _count_between(positions: np.ndarray, start: int, stop: int) -> int:
    return int(positions.searchsorted(stop) - positions.searchsorted(start))


def _side_by_side(work: Callable[[Any], T], items: Iterable[Any]) -> Sequence[T]:
    with ThreadPoolExecutor(min(MAX_THREADS, 2 * usable_cores())) as pool:
        return list(pool.map(work, items))
