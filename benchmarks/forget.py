"""How long `ucan forget` takes on an output, and whether other rows' answers stay as they were.

    python benchmarks/forget.py OUTPUT [--counts 1 100 10000]

OUTPUT is a local output, such as the one that benchmarks/pipeline.py builds. It is not changed: each trial works on a
copy that is made of hard links.
"""

import argparse
import os
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from measuring import markdown

import ucan_dist
from ucan_dist.apps.forget.api import add_tombstones, erase_added
from ucan_dist.progress import Progress
from ucan_dist.release.output import Output
from ucan_dist.storage.traffic import traffic

QUERIES = 2_000


def hits_by_query(release, ids, within):
    table = release.search_many(ids, within, 10).to_pydict()
    hits = [[] for _ in ids]
    for query, id, score in zip(table["query"], table["id"], table["score"], strict=True):
        hits[query].append((id, score))
    return hits


def trial(folder, forgotten, queries, within):
    release = ucan_dist.load(folder)
    before = hits_by_query(release, queries, within)
    output, written, began, cpu = Output(str(folder)), traffic["written"], time.perf_counter(), time.process_time()
    added = add_tombstones(output, forgotten, None)
    assert not len(release.search_many(forgotten[:1], within, 1, skip_unknown=True))
    hidden = time.perf_counter() - began
    erase_added(output, added, Progress(shown=False))
    erased, cpu, written = time.perf_counter() - began, time.process_time() - cpu, traffic["written"] - written
    after, gone = hits_by_query(release, queries, within), set(forgotten)
    same = [old == new for old, new in zip(before, after, strict=True) if gone.isdisjoint(dict(old))]
    return {
        "Hidden after": f"{hidden:.2f} s",
        "Erased after": f"{erased:.1f} s",
        "CPU": f"{cpu:.1f} s",
        "Written": f"{written / 1e6:,.0f} MB",
        "Other answers that are identical": f"{sum(same):,} of {len(same):,}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 100, 10_000])
    options = parser.parse_args()
    warnings.simplefilter("ignore", ucan_dist.FailedAlignmentWarning)
    release = ucan_dist.load(options.output)
    rows = pq.read_table(release.report.aligned, columns=["id", "domain"])
    rows = rows.take(np.random.default_rng(0).choice(len(rows), max(options.counts) + QUERIES, replace=False))
    ids, table = rows["id"].to_pylist(), {}
    for count in options.counts:
        with tempfile.TemporaryDirectory(dir=options.output.parent) as scratch:
            copy = shutil.copytree(options.output, Path(scratch) / "out", copy_function=os.link)
            table[f"{count:,} ids"] = trial(copy, ids[:count], ids[-QUERIES:], rows["domain"][0].as_py())
    size = sum(stamp.size for stamp in release.manifest.files.values())
    print(f"{release.report.rows.indexed:,} rows in {len(release.domains)} domains, {size / 1e6:,.0f} MB\n")
    print(markdown(table))


if __name__ == "__main__":
    main()
