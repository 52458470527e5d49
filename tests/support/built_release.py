"""Builds and publishes a searchable release of vectors that are already aligned, without Ray or a fit."""

import numpy as np
import pyarrow.compute as pc
from stub_releases import report_of

import ucan_dist
from ucan_dist.config import Index
from ucan_dist.data.keys import row_keys
from ucan_dist.index.build import build_shard
from ucan_dist.release.manifest import DESCRIPTION, REPORT, WEIGHTS, Manifest
from ucan_dist.release.output import Output
from ucan_dist.release.workspace import Workspace


def built_release(
    folder, table, vectors, keep=(), display=(), weight=None, failed=(), ranking="cosine", alignment=None, **index
):
    """`table` has `id`, `domain` and the stored columns. The release has no aligned files, and by default no maps."""
    output, settings, table = Output(str(folder)), Index(**index), table.combine_chunks()
    name, shards, verdicts = output.new_name(), {}, {}
    files = {"lookup/keys.u64": np.sort(row_keys(table["id"].chunk(0), table["domain"].chunk(0))).tobytes()}
    for number, domain in enumerate(sorted(table["domain"].unique().to_pylist())):
        is_own = pc.equal(table["domain"], domain).to_numpy()
        rows, others = np.flatnonzero(is_own), vectors[np.flatnonzero(~is_own)[:: 1 + len(vectors) // 1000]]
        verdicts[domain] = len(rows), "failed" if domain in failed else "verified"
        for part, some in enumerate(np.array_split(rows, -(-len(rows) // settings.shard_rows))):
            arguments = table.take(some), vectors[some], others, settings, ranking == "csls"
            shard, written = build_shard(f"shard-{number}-{part}", *arguments, display=display)
            shards.setdefault(domain, []).append(shard)
            files |= written
    report = report_of(name, **verdicts).model_copy(update={"dimension": vectors.shape[1]})
    description, weights = alignment.to_files() if alignment else (b"", b"")
    files |= {REPORT: report.model_dump_json().encode(), DESCRIPTION: description, WEIGHTS: weights}
    Manifest(
        name=name,
        settings={"columns": {"weight": weight}, "keep": list(keep), "display": list(display)},
        input_fingerprint="",
        fingerprint="",
        target=next(iter(shards)),
        dimension=vectors.shape[1],
        ranking=ranking,
        filters=[column for column in table.column_names[2:] if column not in display],
        display=list(display),
        shards=shards,
        lookup=["lookup/keys.u64"],
        files=Workspace(output.release(name), []).seal(files),
    ).write(output.release(name))
    output.use(name)
    return ucan_dist.load(folder)
