"""Run as a script: a Ray of two nodes with a cache each, which builds two releases and lasts until its input ends."""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from forked_workers import NODE_OPTIONS, forked_workers

import ucan_dist
from ucan_dist.demo import made_up_cities
from ucan_dist.release.output import Output

SIZES = {"big": 6000, "chicago": 900, "tiny": 3}
NODE_GB = 1.5


def cities(seed):
    table = made_up_cities(SIZES, 24, seed)
    visits = np.random.default_rng(seed).integers(1, 50, len(table))
    table = table.append_column("note", pa.array([f"note {row}" for row in range(len(table))]))
    return table.append_column("zip", pa.array(np.arange(len(table)) % 50)).append_column("visits", pa.array(visits))


def main(folder):
    import ray
    from ray.cluster_utils import Cluster

    def add_node(number, **options):
        os.environ["UCAN_CACHE"] = str(folder / f"cache-{number}")
        nodes.add_node(num_cpus=2, memory=int(NODE_GB * 1e9), **NODE_OPTIONS, **options)

    nodes = Cluster()
    try:
        add_node(0, include_dashboard=False, _system_config={"enable_metrics_collection": False})
        ray.init(nodes.address, log_to_driver=False)
        for seed in range(2):
            pq.write_table(cities(seed), folder / f"{seed}.parquet")
            settings = ["align.steps=0", "align.start=centre", "filters=zip", "columns.weight=visits"]
            settings += ["index.shard_rows=2500", "index.exact_rows=1000", "display=note"]
            places = {"input": folder / f"{seed}.parquet", "output": folder / "out"}
            with contextlib.suppress(ucan_dist.NotPublished):  # the second gives every id an unrelated vector
                ucan_dist.run(ucan_dist.Config.read(None, settings, **places))
        output = Output(str(folder / "out"))
        output.use(output.finished()[-1])
        ray.shutdown()
        add_node(1)
        print(nodes.address, flush=True)
        sys.stdin.read()
    finally:
        ray.shutdown()
        nodes.shutdown()


if __name__ == "__main__":
    with forked_workers("ray.serve", "s3fs"):
        main(Path(sys.argv[1]))
