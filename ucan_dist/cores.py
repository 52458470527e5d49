"""The cores that this process may use."""

import os


def usable_cores() -> int:
    """`os.cpu_count` takes no notice of the affinity that taskset or Slurm has set."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def wait_without_spinning() -> None:
    """Before torch is imported. Its threads otherwise spin, which makes many small steps crawl if a core is shared."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
