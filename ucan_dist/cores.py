"""How many cores this process may use."""

import os


def usable_cores() -> int:
    """`os.cpu_count` takes no notice of the affinity that taskset or Slurm has set."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
