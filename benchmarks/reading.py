"""The reader against pyarrow alone, from files to float32 matrices: CPU time, wall time and peak memory.

Each reading runs in a process of its own, on one thread, and the contenders take turns.

    python benchmarks/reading.py --megabytes 100 1000
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
from measuring import markdown

DIMENSION = 128
BLOCK_ROWS = 20_000
FILES = {
    "Parquet": "vectors.parquet",
    "Parquet, one row group": "one-group.parquet",
    "CSV, a column for each coordinate": "columns.csv",
    "CSV, the vector in one cell": "cells.csv",
    "JSON Lines": "vectors.jsonl",
}


def write(path, megabytes):
    """Writes blocks of the same random vectors, with new ids, until the file is large enough."""
    matrix = np.random.default_rng(0).normal(size=(BLOCK_ROWS, DIMENSION)).astype(np.float32)
    lists = pa.FixedSizeListArray.from_arrays(matrix.ravel(), DIMENSION).cast(pa.list_(pa.float32()))
    numbers = pc.binary_join(lists.cast(pa.list_(pa.string())), ",").to_pylist()
    header, line = {
        "columns.csv": ("id,domain," + ",".join(f"v{place}" for place in range(DIMENSION)) + "\n", "m{},d{},{}\n"),
        "cells.csv": ("id,domain,vector\n", 'm{},d{},"[{}]"\n'),
    }.get(path.name, ("", '{{"id":"m{}","domain":"d{}","vector":[{}]}}\n'))
    if path.suffix == ".parquet":
        count = max(1, int(megabytes * 1e6 / (4 * DIMENSION * BLOCK_ROWS)))
        rows = range(count * BLOCK_ROWS)
        columns = {"id": [f"m{row}" for row in rows], "domain": [f"d{row % 9}" for row in rows]}
        table = pa.table(columns | {"vector": pa.chunked_array([lists] * count)})
        pq.write_table(table, path, row_group_size=len(rows) if path.name == "one-group.parquet" else BLOCK_ROWS)
        return
    with path.open("w") as file:
        file.write(header)
        first = 0
        while file.tell() < megabytes * 1e6:
            file.writelines(line.format(row, row % 9, cells) for row, cells in enumerate(numbers, first))
            first += BLOCK_ROWS


def with_pyarrow(path):
    """What one would write by hand, with no checks. Returns the number of rows and when the table had been read."""
    if path.suffix == ".parquet":
        table = pq.read_table(path, use_threads=False)
    elif path.suffix == ".jsonl":
        table = pyarrow.json.read_json(path, pyarrow.json.ReadOptions(use_threads=False))
    else:
        table = pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=False))
    table_read, rows = time.process_time(), 0
    for batch in table.to_batches():
        if path.name == "columns.csv":
            values = batch.drop_columns(["id", "domain"]).to_tensor().to_numpy()
        elif path.name == "cells.csv":
            values = pc.split_pattern(pc.ascii_trim(batch["vector"], "[]"), ",").flatten().cast(pa.float32()).to_numpy()
        else:
            values = batch["vector"].flatten().to_numpy()
        rows += len(values.astype(np.float32, copy=False).reshape(-1, DIMENSION))
    return rows, table_read


def measure_here(contender, path):
    import pandas  # noqa: F401  (pyarrow imports it on first use, which is no part of reading)

    from ucan_dist.config import Columns
    from ucan_dist.data.plan import plan_files

    began, began_cpu, figures = time.perf_counter(), time.process_time(), {}
    if contender == "pyarrow":
        rows, table_read = with_pyarrow(path)
        figures["table"] = table_read - began_cpu
    else:
        plan = plan_files(str(path), Columns(), ())
        rows = sum(len(batch.vectors) for part in plan.parts for batch in plan.reader.read(part.pieces))
        figures["tasks"] = len(plan.parts)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    figures |= {"cpu": time.process_time() - began_cpu, "wall": time.perf_counter() - began}
    print(json.dumps(figures | {"rows": rows, "mib": int(status["VmHWM"].split()[0]) / 1024}))


def compare(path, repeats):
    """Returns the run with the least CPU time for each contender."""
    runs = defaultdict(list)
    for _ in range(repeats):
        for name in ("ucan", "pyarrow"):
            command = [sys.executable, __file__, "--measure", name, str(path)]
            runs[name].append(json.loads(subprocess.check_output(command)))
    if len({run["rows"] for own in runs.values() for run in own}) > 1:
        sys.exit(f"The contenders read different numbers of rows from {path.name}.")
    return {name: min(own, key=lambda run: run["cpu"]) for name, own in runs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--files", nargs="+", choices=FILES.values(), default=list(FILES.values()))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure_here(options.measure[0], Path(options.measure[1]))
    table = {}
    for title, name in ((title, name) for title, name in FILES.items() if name in options.files):
        for megabytes in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, name), megabytes)
                runs = compare(path, options.repeats)
            cells = {
                name: f"{run['cpu']:.2f} s ({run['wall']:.2f}), {run['mib']:,.0f} MiB" for name, run in runs.items()
            }
            extra = {"pyarrow, table alone": f"{runs['pyarrow']['table']:.2f} s", "tasks": runs["ucan"]["tasks"]}
            table[f"{title}, {megabytes:,} MB"] = cells | extra
    print("CPU seconds (wall seconds), and peak memory.\n")
    return print(markdown(table))


if __name__ == "__main__":
    main()
