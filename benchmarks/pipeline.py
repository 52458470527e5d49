"""Whole commands on made-up input: a default run, `align.reuse`, the plain pipeline, a refresh, and searches.

    python benchmarks/pipeline.py FOLDER --rows 2e6 [--space shared] [--plain-lists 1024]
        [--steps train reuse plain refresh search export]

FOLDER is scratch space for about four times the input. `--alignment` names an output to reuse in place of `train`.
With `--plain-lists`, the plain pipeline's indexes have that many lists, and are trained on 64 rows for each.
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import search
from large_input import add_shape_options, shape, write_input
from measuring import UCAN, markdown, timed

import ucan_dist

STEPS = ("train", "reuse", "plain", "refresh", "search", "export")


def row(result, output=None):
    cells = {"seconds": f"{result.seconds:.1f}", "private GiB": f"{result.private_gib:.1f}"}
    if output:
        report = ucan_dist.load(output).report
        cells["ranking"] = report.ranking
        cells["recall@10"] = f"{min(one.recall for one in report.domains.values()):.3f}"
        cells["stages"] = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in report.seconds.items())
    return cells


def main(options):
    folder, table = options.folder, {}
    source, trained, output = folder / "input", options.alignment or folder / "trained", folder / "reused"
    if not source.exists():
        write_input(source, **shape(options))
        os.sync()  # The first timed run would otherwise wait for these writes as well as its own.
    run = [*UCAN, "run", "--input", source, "--keep", "category", *(f"--set={one}" for one in options.set)]
    reuse = [*run, "--output", output, "--set", f"align.reuse={trained}"]
    if "train" in options.steps:
        table["default run"] = row(timed(*run, "--output", trained, "--fresh"), trained)
    if "reuse" in options.steps:
        shutil.rmtree(output, ignore_errors=True)
        ours = timed(*reuse)
        table["run with `align.reuse`"] = row(ours, output)
        table["the same again"] = row(timed(*reuse))
    if "plain" in options.steps:
        script, lists = Path(__file__).with_name("plain_pipeline.py"), options.plain_lists
        result = timed(sys.executable, script, source, trained, folder / "plain", *([lists] if lists else []))
        found = json.loads((folder / "plain" / "result.json").read_text())
        stages = f"apply {found['apply']:.1f}, index {found['index']:.1f}"
        table["plain pipeline"] = row(result) | {"recall@10": f"{found['recall']:.3f}", "stages": stages}
        if "reuse" in options.steps:
            table["plain pipeline"]["times the reuse run"] = f"{result.seconds / ours.seconds:.2f}"
        shutil.rmtree(folder / "plain")
    output = output if output.exists() else trained
    if "search" in options.steps:
        search.speed(output)
        table["`ucan report`"] = row(timed(*UCAN, "report", output))
        table["`ucan run --dry-run`"] = row(timed(*run, "--output", folder / "none", "--dry-run"))
    if "export" in options.steps:
        domains = ucan_dist.load(output).domains
        shutil.rmtree(folder / "export", ignore_errors=True)
        export = ["export", output, "--from", domains[0], "--within", domains[1], "--to", folder / "export"]
        table["`ucan export` of one domain"] = row(timed(*UCAN, *export))
    if "refresh" in options.steps:
        files = len(list(source.iterdir()))
        changed = np.random.default_rng(0).choice(files, max(1, files // 100), replace=False)
        write_input(source, **shape(options), only=changed, seed=1)
        table[f"refresh after {len(changed)} of {files} files changed"] = row(timed(*reuse), output)
    print(markdown(table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--alignment", type=lambda text: Path(text).resolve())
    parser.add_argument("--plain-lists", type=int)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    add_shape_options(parser)
    main(parser.parse_args())
