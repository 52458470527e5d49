"""Starts the workers of a local Ray by forking one process that has already imported the libraries.

A run uses about fourteen worker processes, since Ray Data, Tune and Train each have actors that end with their stage.
A new process takes 2 to 5 CPU seconds to import Ray, torch and this package. A forked one takes a small part of a
second, shares those libraries' memory with the others, and from there on runs Ray's own worker code.

Forking is safe only from a process with no thread that could hold a lock, and with no CUDA context. The driver may
have both, so the server is a new process that does nothing but import. Should an import leave a thread running or open
a GPU all the same, the server ends, and every worker starts in the ordinary way.
"""

import contextlib
import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ucan_dist.cluster import fork_launcher, ray_internals
from ucan_dist.cluster.imports import import_modules
from ucan_dist.errors import debugging

CAN_FORK = sys.platform == "linux"
"""The system libraries of macOS do not survive a fork."""
_GPU_DEVICES = ("/dev/nvidia", "/dev/dxg", "/dev/kfd")
"""The files that a process has open once it has initialised CUDA, CUDA under WSL, or ROCm."""
_ALLOCATOR_THREAD = "jemalloc_bg_thd"
"""The name of the thread with which Arrow's allocator returns memory. It lasts, but the allocator handles a fork."""
_EXITING_FLAG = 0x4
"""Linux's `PF_EXITING`. A thread that has been joined can still be listed for a moment, with this flag."""
_SERVER_PROGRAM = f"""
import gc, json, sys
gc.disable()
sys.path[:] = json.loads(sys.argv[1])
from {__name__} import serve
serve(int(sys.argv[2]), sys.argv[3:])
"""


class ForkServer(NamedTuple):
    """A running server, and what a Ray node needs in order to use it."""

    pid: int
    """The server's process, whose children are the workers."""
    socket_path: str

    def node_variables(self) -> dict[str, str]:
        """Return the environment variables that the node has to be started with. This imports Ray."""
        fallback = ray_internals.ordinary_worker_script()
        return {fork_launcher.SOCKET_VARIABLE: self.socket_path, fork_launcher.FALLBACK_VARIABLE: fallback}


@contextlib.contextmanager
def fork_server(folder: Path, modules: Sequence[str], variables: Mapping[str, str]) -> Iterator[ForkServer]:
    """Run a server that imports `modules` for the length of the block, which begins without waiting for it.

    `folder` gets its socket, and no other user may have access to it. `variables` are the workers' additions to this
    process's environment, which the server needs because libraries read their settings on import.
    """
    socket_path, search_path = str(folder / "fork"), json.dumps([str(entry) for entry in sys.path])
    with socket.socket(socket.AF_UNIX) as listener:  # Once this copy is closed, a server that has ended refuses.
        listener.bind(socket_path)
        listener.listen(socket.SOMAXCONN)
        server = subprocess.Popen(
            [sys.executable, "-P", "-c", _SERVER_PROGRAM, search_path, str(listener.fileno()), *modules],
            # Ray gives a worker of one CPU one thread, but only after the libraries would have read this variable.
            env={"OMP_NUM_THREADS": "1", **os.environ, **variables},
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=None if debugging() else subprocess.DEVNULL,
            start_new_session=True,  # A signal to the caller's process group leaves it alone.
        )
    with server:
        try:
            yield ForkServer(server.pid, socket_path)
        finally:
            server.kill()  # It may still be importing, and has nothing to save.


def serve(listener_fd: int, modules: Sequence[str]) -> None:
    """Import `modules`, and then fork a worker for each launcher that connects, until standard input is closed."""
    listener = socket.socket(fileno=listener_fd)
    import_modules(modules)
    ray_internals.prepare_for_forked_workers()
    if obstacle := _obstacle_to_forking():
        print(f"Workers are not forked, since {obstacle}.", file=sys.stderr, flush=True)
        os._exit(1)  # An ordinary exit would wait for the thread.
    gc.freeze()  # A worker's collections then leave these objects alone, so their memory stays shared.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the workers.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as launcher:
            if os.fork() == 0:
                listener.close()
                _become_worker(launcher)
                return


def _obstacle_to_forking() -> str | None:
    """Return in words what a child of this process would inherit in a broken state, or None if there is nothing."""
    if any(os.path.realpath(link).startswith(_GPU_DEVICES) for link in Path("/proc/self/fd").iterdir()):
        return "an import has opened a GPU"
    # A library that is ready for a fork, as OpenBLAS is, ends its threads first. So only those that outlast one count.
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    threads = [name for name in _thread_names() if name != _ALLOCATOR_THREAD]
    return "an import has started a thread" if len(threads) > 1 else None


def _thread_names() -> Iterator[str]:
    """Yield the name of each thread of this process, native ones included, except those that are ending."""
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            name, _, fields = (thread / "stat").read_text().partition("(")[2].rpartition(")")
            if not int(fields.split()[6]) & _EXITING_FLAG:
                yield name


def _become_worker(launcher: socket.socket) -> None:
    """Take over all that the raylet has given the launcher, and run Ray's worker in this process."""
    import resource  # Windows lacks this module.

    os.setsid()  # A raylet kills the process group of a worker that has ended.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, stream in enumerate(socket.recv_fds(launcher, 1, 3)[1]):
        os.dup2(stream, target)
        os.close(stream)
    with launcher.makefile() as request:
        launcher_pid, arguments, environment = json.loads(request.readline())
    os.environ.clear()
    os.environ.update(environment)
    if not (run_worker := ray_internals.worker_for(arguments)):
        return
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.prlimit(launcher_pid, resource.RLIMIT_NOFILE))
    with contextlib.suppress(OSError):  # A raylet marks its workers as the first to go when memory runs out.
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{launcher_pid}/oom_score_adj").read_text())
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # Python reseeds its own generator after a fork, and NumPy does not.
    launcher.sendall(b".")
    threading.Thread(target=_exit_with, args=[launcher], name="ucan-launcher-watch", daemon=True).start()
    run_worker()


def _exit_with(launcher: socket.socket) -> None:
    """End this worker when its launcher has gone."""
    with contextlib.suppress(OSError):
        launcher.recv(1)
    os._exit(1)
