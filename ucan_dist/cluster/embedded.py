"""Starts a private Ray on this machine, which listens only on loopback, contacts nothing, and is removed afterwards."""

import contextlib
import os
import secrets
import shutil
import signal
import site
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ucan_dist.cluster import fork_launcher, ray_internals
from ucan_dist.cluster.fork_server import CAN_FORK, fork_server
from ucan_dist.cores import usable_cores
from ucan_dist.errors import debugging

_TOKEN = secrets.token_hex(32)
"""The secret that guards Ray's ports. A process has only one, since Ray keeps the first token that it reads."""


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for the length of the block. A value of None unsets its variable."""

    def assign(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    previous = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(previous)


@contextlib.contextmanager
def embedded_ray(worker_environment: Mapping[str, str], preload: Sequence[str] = (), **options: Any) -> Iterator[None]:
    """Run a private Ray for the length of the block. `options` are passed to `ray.init`.

    If `preload` names modules, the workers are forked from one process that has imported them.

    A Ray head asks the cloud metadata addresses where it is, unless ~/ray_bootstrap_config.yaml exists. So the head
    alone gets a temporary home folder that has this file. Workers get the user's home back, and with it their
    credentials. Nothing here stops an AWS or Google client from finding an instance role.
    """
    # Ray's sockets live in this folder, and a socket's path may not be much over 100 bytes.
    scratch = Path(tempfile.mkdtemp(prefix="ucan-", dir=os.environ.get("RAY_TMPDIR", "/tmp")))
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    isolation = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the switch, on Linux too, that keeps every address on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_ADDRESS": None,
        "CUDA_CACHE_PATH": str(scratch / "cuda"),
    }
    head_variables = {"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase()}
    # Nothing preempts this Ray, and Train would watch for that in a process of its own.
    worker_variables = {**worker_environment, "HOME": str(Path.home()), "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}
    with contextlib.ExitStack() as exits:
        if not debugging():
            exits.callback(shutil.rmtree, scratch, ignore_errors=True)
        exits.enter_context(environment(isolation))
        # The server goes first, since its imports take longer than all the rest.
        server = exits.enter_context(fork_server(scratch, preload, worker_variables)) if preload and CAN_FORK else None
        exits.enter_context(ray_internals.loopback_only())
        import ray

        exits.callback(ray.shutdown)
        with (
            environment({**head_variables, **(server.node_variables() if server else {})}),
            ray_internals.sigterm_left_alone(),
            ray_internals.own_process_groups(),
            _stop_signals_deferred(),
            ray_internals.lean_head(fork_launcher.__file__ if server else None),
        ):
            ray.init(
                "local",
                num_cpus=min(max(1, int(ray_internals.container_cpus())), usable_cores()),
                include_dashboard=False,
                runtime_env={"env_vars": worker_variables},
                **ray_internals.embedded_options(str(scratch)),
                **options,
            )
        yield


@contextlib.contextmanager
def _stop_signals_deferred() -> Iterator[None]:
    """Handle Ctrl-C and SIGTERM only at the end of the block, since `ray.shutdown` cannot end a half-started Ray."""
    received: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda caught, _: received.append(caught))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
