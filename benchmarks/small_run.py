"""What a run spends on top of the arithmetic: the demo's time, and a default run beside `fit` on the same file.

python benchmarks/small_run.py [FILE.parquet [--keep category]] [--repeats 3]

Each time is the median over new processes. A run is timed as a whole command, and `fit` as the call alone.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile

from measuring import UCAN, markdown, timed

import ucan_dist

FIT = """
import sys, time
import pyarrow.parquet as pq
import ucan_dist.in_memory
from ucan_dist.data.arrow_vectors import vector_matrix

table = pq.read_table(sys.argv[1])
vectors, keep = vector_matrix(table["vector"]), {name: table[name].to_pylist() for name in sys.argv[2:]}
began = time.perf_counter()
ucan_dist.fit(vectors, table["domain"].to_pylist(), keep)
print(time.perf_counter() - began)
"""


def fit_seconds(file, keep):
    return float(subprocess.check_output([sys.executable, "-c", FIT, file, *keep]))


def time_command(arguments_for):
    """Return the command's seconds and the report of its release. `arguments_for` is given an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        seconds = timed(*UCAN, *arguments_for(folder)).seconds
        return seconds, ucan_dist.load(f"{folder}/out").report


def row(runs):
    """Return the cells for the median of `runs`, which are results of `time_command`."""
    seconds, report = sorted(runs, key=lambda run: run[0])[len(runs) // 2]
    stages = ", ".join(f"{name} {stage_seconds:.1f}" for name, stage_seconds in report.seconds.items())
    trained = sum(domain.alpha is not None for domain in report.domains.values())
    return {"Seconds": round(seconds, 1), "Domains trained": trained, "Stages": stages}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--keep", action="append", default=[])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    repeats = range(options.repeats)
    table = {"ucan demo": row([time_command(lambda folder: ["demo", folder]) for _ in repeats])}
    if options.file:
        arguments = ["run", "--input", options.file, *(f"--keep={name}" for name in options.keep), "--output"]
        fits, runs = [], []
        for _ in repeats:  # They take turns, so that a change in the machine's speed affects both.
            fits.append(fit_seconds(options.file, options.keep))
            runs.append(time_command(lambda folder: [*arguments, f"{folder}/out"]))
        table |= {"Default run": row(runs), "fit alone": {"Seconds": round(statistics.median(fits), 1)}}
        table["The run over fit"] = {"Seconds": round(table["Default run"]["Seconds"] - statistics.median(fits), 1)}
    print(markdown(table))


if __name__ == "__main__":
    main()
