"""Forks the workers of a test cluster as the embedded Ray does, from a process that has imported the whole package."""

import contextlib
import pkgutil
import tempfile
from pathlib import Path

import ucan_dist
from ucan_dist.cluster import fork_launcher
from ucan_dist.cluster.embedded import environment
from ucan_dist.cluster.fork_server import fork_server

NODE_OPTIONS = {"setup_worker_path": fork_launcher.__file__, "no_monitor": True, "include_log_monitor": False}
"""Pass these to `add_node` for a node whose workers are forked."""


@contextlib.contextmanager
def forked_workers(*libraries, whole_package=True):
    """Run a fork server for the nodes that are added in the block, and yield it. It also imports `libraries`."""
    modules = [module.name for module in pkgutil.walk_packages(ucan_dist.__path__, "ucan_dist.")]
    modules.remove("ucan_dist.__main__")
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        fork_server(Path(folder), [*libraries, *(modules if whole_package else ())], {}) as server,
        environment(server.node_variables()),
    ):
        yield server
