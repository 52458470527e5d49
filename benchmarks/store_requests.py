"""Counts each stage's requests to a local S3 server, with and without the gathering of small pieces.

    python benchmarks/store_requests.py FOLDER [--parts 32] [--domains 50]

The input is tiny, and has the shape of a very large one: every part has rows of every domain. The sizes by which a run
divides its work are scaled down with it, so that each file is a part, there are 64 buckets of keys, and a gathering
task takes 16 aligned files.
"""

import argparse
import contextlib
import math
import os
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from large_input import write_input
from measuring import markdown, stay_on_loopback

GROUP_ROWS, DIMENSION, BUCKETS, FILES_PER_TASK = 6, 128, 64, 16
ALIGNED_GROUP_BYTES = 3_600
"""About what one row group of that many rows takes, with its share of the footer."""


def count_requests(store, source, output):
    """Run the pipeline, and return the number of requests by (stage, whether it is a GET)."""
    import ucan_dist
    from ucan_dist.progress import Progress

    counts, begin_stage = Counter(), Progress.stage

    def counting(progress, name):
        store.before = lambda method, _: counts.update([(name, method == "GET")])
        return begin_stage(progress, name)

    with patch.object(Progress, "stage", counting):
        ucan_dist.run(ucan_dist.Config(input=str(source), output=output, align={"steps": 0, "start": "centre"}))
    return counts


def main(options):
    stay_on_loopback()
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
    import s3fs
    from loopback_s3 import Store

    from ucan_dist.data import keys, plan
    from ucan_dist.pipeline import gather

    rows, source = options.parts * options.domains * GROUP_ROWS, options.folder / "small-input"
    write_input(source, rows, DIMENSION, options.domains, options.parts)
    plan.PART_BYTES, keys.BUCKET_KEYS = plan.FILE_COST, 2 * rows // BUCKETS
    gather.TASK_BYTES = FILES_PER_TASK * options.domains * ALIGNED_GROUP_BYTES
    with contextlib.closing(Store()) as store:
        os.environ["AWS_ENDPOINT_URL"] = store.url
        s3fs.S3FileSystem().mkdir("benchmark")
        gathered = count_requests(store, source, "s3://benchmark/gathered")
        gather.LEAST_SAVING = math.inf
        direct = count_requests(store, source, "s3://benchmark/direct")
    # Apply gathers the samples that check reads, and sample those that the fitting stages read.
    stages = {"scan": ["scan"], "sample to train": ["sample", "start", "tune", "train"]}
    stages |= {"apply and check": ["apply", "check"], "index": ["index"]}
    table = {}
    for row, names in stages.items():
        reads, others = (
            [sum(counts[name, is_read] for name in names) for counts in (direct, gathered)] for is_read in (True, False)
        )
        table[row] = {"Reads, direct": reads[0], "Gathered": reads[1], "Times fewer": f"{reads[0] / reads[1]:.1f}"}
        table[row] |= {"Other requests, direct": others[0], "With gathering": others[1]}
    print(markdown(table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--parts", type=int, default=32)
    parser.add_argument("--domains", type=int, default=50)
    main(parser.parse_args())
