"""How the cost of fitting grows with the width of the vectors.

python benchmarks/wide.py growth [--widths 384 1536 8192]      `fit` on 400 rows a domain, start alone
python benchmarks/wide.py fit [--rows 20000 --width 3072]       a default `fit` of three domains
python benchmarks/wide.py run FOLDER [--rows 20000 --width 3072]    a dry run beside the run, and two more nights
"""

import argparse
import json
import resource
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import UCAN, markdown, timed

import ucan_dist

CATEGORIES, LATENT = 12, 96
CASES = ("labels", "no labels", "matched", "matched, two widths")
NIGHTS = ("first", "refitted", "turned")


def made_up(rows, widths, case, seed=0):
    """Return each domain's vectors and categories: things in 96 directions of falling variance, and noise in all.

    With labels, each domain lays half of those directions out in its own way. Without, the domains differ by an offset.
    Matched domains hold the same things, and share no direction.
    """
    world, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    scales = np.arange(1, LATENT + 1, dtype=np.float32) ** -0.5
    centres = world.standard_normal((CATEGORIES, LATENT), np.float32)
    common, vectors, categories = world.standard_normal((LATENT, max(widths)), np.float32), {}, {}
    for number, width in enumerate(widths):
        if not (number and case.startswith("matched")):
            kinds = rng.integers(CATEGORIES, size=rows)
            things = (0.6 * centres[kinds] + rng.standard_normal((rows, LATENT), np.float32)) * scales
        axes = world.standard_normal((LATENT, width), np.float32)
        shared = slice({"labels": 0, "no labels": 0}.get(case, LATENT), None, 2 if case == "labels" else 1)
        axes[shared] = common[shared, :width]
        name = f"domain-{number}"
        vectors[name], categories[name] = rng.standard_normal((rows, width), np.float32), kinds
        vectors[name] += things @ axes
        vectors[name] += 1.5 * world.standard_normal(width, np.float32)
    return vectors, categories


def timed_fit(rows, width, domains, case, **settings):
    """Return the seconds, the CPU seconds and the alignment."""
    widths = [width * 3 // 4 if number and case == "matched, two widths" else width for number in range(domains)]
    vectors, categories = made_up(rows, widths, case)
    if case == "labels":
        settings["keep"] = {"category": categories}
    elif case.startswith("matched"):
        settings["match"] = dict.fromkeys(vectors, np.arange(rows))
    began, cpu_began = time.perf_counter(), time.process_time()
    alignment = ucan_dist.fit(vectors, target="domain-0", progress=False, **settings)
    return time.perf_counter() - began, time.process_time() - cpu_began, alignment


def growth(options):
    timed_fit(200, 16, 2, "matched", steps=0)  # This loads torch and SciPy.
    table = {}
    for case in options.cases:
        results = {width: timed_fit(400, width, 2, case, steps=0) for width in options.widths}
        table[case] = {width: f"{seconds:.1f} s ({cpu:.1f} CPU)" for width, (seconds, cpu, _) in results.items()}
        first, last = options.widths[0], options.widths[-1]
        table[case]["growth"] = f"{results[last][1] / results[first][1]:.1f}x for {last / first:.1f}x the width"
    print(markdown({case: {str(name): cell for name, cell in row.items()} for case, row in table.items()}))


def fit(options):
    table = {}
    for case in options.cases:
        seconds, cpu, alignment = timed_fit(options.rows, options.width, 3, case)
        report = alignment.domains["domain-1"]
        table[case] = {
            "time": f"{seconds:.0f} s ({cpu:.0f} CPU)",
            "peak memory so far": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB",
            "maps": f"{len(alignment.to_files()[1]) / 1e6:.0f} MB",
            "start": f"{report.start}, {report.verdict}",
            "precision": f"{report.before.precision} -> {report.after.precision}",
        }
    print(markdown(table))


def write_input(folder, rows, width, case, turned=False):
    """With `turned`, upstream has rotated every vector, by shifting its coordinates round."""
    folder.mkdir(parents=True, exist_ok=True)
    vectors, categories = made_up(rows, [width] * 3, case)
    for name, matrix in vectors.items():
        vector = pa.FixedSizeListArray.from_arrays(np.roll(matrix, int(turned), 1).ravel(), width)
        columns = {"id": np.arange(rows), "domain": [name] * rows, "vector": vector, "category": categories[name]}
        pq.write_table(pa.table(columns), folder / f"{name}.parquet", 2_000, use_dictionary=False, compression="none")


def run(options):
    source, output, case, table = options.folder / "input", options.folder / "output", options.cases[0], {}
    guide = {"labels": ["--keep", "category"], "no labels": []}.get(case, ["--match", "id"])
    command = [*UCAN, "run", "--input", source, "--output", output, *guide, *(f"--set={one}" for one in options.set)]

    def measure(name, *arguments):
        result = timed(*arguments)
        table[name] = {"time": f"{result.seconds:.1f} s", "memory": f"{result.private_gib:.1f} GiB in all"}
        if "run" in arguments:
            stages = ucan_dist.load(output).report.seconds
            table[name]["stages"] = ", ".join(f"{stage} {seconds:.0f}" for stage, seconds in stages.items())

    if "first" in options.nights:
        shutil.rmtree(output, ignore_errors=True)
        write_input(source, options.rows, options.width, case)
        plan = json.loads(subprocess.check_output([*command, "--dry-run", "--json"]))["plan"]
        table["the dry run's estimate"] = {"time": plan["time"], "memory": plan["memory"]}
        measure("first run", *command)
        measure("`ucan search`", *UCAN, "search", output, "7", "--domain", "domain-1", "--within", "domain-0")
        measure("`ucan report`", *UCAN, "report", output)
    if "refitted" in options.nights:
        measure("fitted afresh, and rotated into the kept space", *command, "--fresh")
    if "turned" in options.nights:
        write_input(source, options.rows, options.width, case, turned=True)
        measure("after upstream has rotated the vectors", *command)
    print(markdown(table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["growth", "fit", "run"])
    parser.add_argument("folder", nargs="?", type=lambda text: Path(text).resolve())
    parser.add_argument("--widths", type=int, nargs="+", default=[384, 1_536, 8_192])
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--width", type=int, default=3_072)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="`run` takes the first")
    parser.add_argument("--nights", nargs="+", choices=NIGHTS, default=NIGHTS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for `run`")
    options = parser.parse_args()
    {"growth": growth, "fit": fit, "run": run}[options.command](options)
