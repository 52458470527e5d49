"""The batch export: the top k in one or more domains for every row of a domain, as Parquet."""

import functools
import json
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from ucan_dist.cluster.connection import Cluster
from ucan_dist.cluster.imports import Preload
from ucan_dist.cluster.spread import map_with_tasks
from ucan_dist.config import Resources
from ucan_dist.data.arrays import unit_rows
from ucan_dist.data.row_ranges import RowRange, split_ranges
from ucan_dist.data.tombstones import Tombstones
from ucan_dist.errors import InputError, UcanError, explaining, listing, unknown
from ucan_dist.progress import Progress
from ucan_dist.release.aligned import AlignedReader, row_groups
from ucan_dist.release.manifest import TASK_RECORDS
from ucan_dist.release.query.opened import Release
from ucan_dist.release.query.spec import QuerySpec
from ucan_dist.release.tombstone_log import TombstoneLog, still_to_erase
from ucan_dist.storage.folder import Folder, check_reachable
from ucan_dist.storage.hashing import fingerprint

TASK_QUERIES = 20_000
"""The most queries in one task and one file, which is a few seconds of searching."""
TASK_HITS = 4_000_000
"""The most hits in one task, which keeps its memory to a few hundred megabytes at a large k."""
DONE = "_SUCCESS"
WARNINGS_KEY = "ucan_dist.warnings"
"""The key in each file's metadata that holds a JSON list of sentences, if a domain has failed."""
_Version = tuple[str | None, str | None]


def export(release: Release, source: str, spec: QuerySpec, to: str, address: str | None) -> None:
    """Write the hits of a search from every row of the domain `source`, as Parquet files in the folder `to`.

    The same export run again writes only the files that are missing. If rows are forgotten meanwhile, its files
    may have them, so it removes those and raises.
    """
    spec, k = spec._replace(domain=source), spec.k
    within = release.check_query(spec)
    manifest = release.manifest.latest(release.folder)
    if source not in manifest.shards:
        raise unknown("domain", source, manifest.shards)
    version = _version(release)
    records = json.loads(manifest.read(release.folder, TASK_RECORDS))
    groups = row_groups(record["result"]["files"] for key, record in records.items() if key.startswith("part-"))[source]
    name = fingerprint(release.name, version, within, repr(spec._replace(within=None)))[:8]  # A set has no order.
    files = {
        f"top-{name}-{number:05d}.parquet": ranges
        for number, ranges in enumerate(split_ranges(groups, min(TASK_QUERIES, TASK_HITS // k)))
    }
    check_reachable(to)
    folder, progress = Folder.at(to), Progress()
    existing = {file for file in folder.files() if not file.startswith(".")}
    if existing - {*files, DONE}:
        raise InputError(
            f"{folder.uri()} holds other files, which would be mixed up with this export. Give an empty folder."
        )
    folder.check_writable()
    todo = [item for item in files.items() if item[0] not in existing]
    cluster = Cluster(address, Resources(), preload=Preload(workers=[__name__]))
    with explaining(), cluster, progress.stage("export"):
        work = functools.partial(_export, release.output, release.name, version, spec, folder)
        try:
            if todo:
                progress.count(0, len(todo))
                for count, _ in enumerate(map_with_tasks(cluster, work, todo, device=True, name="ucan-export"), 1):
                    progress.count(count, len(todo))
        finally:
            if _version(release) != version or version[0] != manifest.erased:
                folder.remove(files)
                raise UcanError("Rows were forgotten during the export, so its files were removed. Run it again.")
        if missing := files.keys() - folder.files().keys():
            raise InputError(
                f"{len(missing):,} files did not arrive in {folder.uri()}. It must be in storage that all nodes share."
            )
        folder.write(DONE, b"")
        rows = sum(row_range.rows for row_range in groups)
        progress.summary = f"the top {k} in {listing(within, 3)} for {rows:,} rows of {source}"


def _version(release: Release) -> _Version:
    """Return the marks of the last tombstones that the release has been erased for, and of the last that there are."""
    erased = release.manifest.latest(release.folder).erased
    return erased, TombstoneLog.read_from(Folder.at(release.output), erased).mark


@functools.lru_cache(1)
def _open(output: str, name: str, version: _Version) -> tuple[Release, AlignedReader, Tombstones]:
    """Open a release once in each worker, and again for another `version` of it."""
    release = Release(output, name)
    manifest = release.manifest
    return release, AlignedReader.of_release(release.folder, manifest), still_to_erase(release.folder, manifest)


def _export(
    output: str, name: str, version: _Version, spec: QuerySpec, folder: Folder, item: tuple[str, Sequence[RowRange]]
) -> None:
    """Search with the rows in some ranges, and write their hits as one file."""
    release, reader, forgotten = _open(output, name, version)
    rows, vectors = reader.read(item[1])
    if forgotten:
        remaining = forgotten.remaining(rows)
        rows, vectors = rows.filter(remaining), vectors[remaining]
    ids = rows["id"].combine_chunks()
    answer = release.answer_aligned(ids, unit_rows(vectors), spec)
    hits = answer.table().set_column(0, "query", ids.take(answer.columns.query))
    folder.write(item[0], _to_parquet(hits, answer.warnings()))


def _to_parquet(hits: pa.Table, warnings: Sequence[Warning]) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, hits.schema, store_schema=False) as writer:
        writer.write_table(hits)
        if warnings:
            writer.add_key_value_metadata({WARNINGS_KEY: json.dumps([str(warning) for warning in warnings])})
    return sink.getvalue()
