"""Run as a script: a Ray of two nodes with a cache each, which lasts until its input ends."""

import os
import sys
from pathlib import Path

from forked_workers import NODE_OPTIONS, forked_workers

NODE_GB = 1.5


def main(folder):
    from ray.cluster_utils import Cluster

    def add_node(number, **options):
        os.environ["UCAN_CACHE"] = str(folder / f"cache-{number}")
        nodes.add_node(num_cpus=2, memory=int(NODE_GB * 1e9), **NODE_OPTIONS, **options)

    nodes = Cluster()
    try:
        add_node(0, include_dashboard=False, _system_config={"enable_metrics_collection": False})
        add_node(1)
        print(nodes.address, flush=True)
        sys.stdin.read()
    finally:
        nodes.shutdown()


if __name__ == "__main__":
    with forked_workers("ray.serve", "s3fs", "ucan_dist.serve.app", whole_package=False):
        main(Path(sys.argv[1]))
