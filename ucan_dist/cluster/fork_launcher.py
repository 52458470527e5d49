"""The script that a raylet starts in place of a worker, when workers are forked (see `fork_server.py`).

It hands its arguments, environment and output streams to the fork server, and then stands in for the forked worker:
each ends when the other does. If the server gives it no worker, it becomes an ordinary one. It runs once for every
worker, so it imports nothing but a few modules of the standard library.
"""

import contextlib
import json
import os
import select
import socket
import sys

SOCKET_VARIABLE = "UCAN_FORK_SERVER"
"""The environment variable that has the path of the server's socket."""
FALLBACK_VARIABLE = "UCAN_ORDINARY_WORKER"
"""The environment variable that has the path of the script with which Ray itself would start the worker."""
WATCH_SECONDS = 0.2
"""How often the launcher checks that its raylet is still there, which is as long as a worker can outlive it."""


def launch(arguments: list[str]) -> None:
    """Get a worker for these arguments of the raylet's, and return when the worker or the raylet has ended."""
    raylet, is_forked = os.getppid(), False
    with socket.socket(socket.AF_UNIX) as worker, contextlib.suppress(OSError):
        worker.connect(os.environ[SOCKET_VARIABLE])
        socket.send_fds(worker, [b"."], [0, 1, 2])
        worker.sendall(json.dumps([os.getpid(), arguments, dict(os.environ)]).encode() + b"\n")
        while os.getppid() == raylet:
            if select.select([worker], [], [], WATCH_SECONDS)[0]:
                if not worker.recv(1):  # A worker sends one byte as it begins, and its end closes the connection.
                    break
                is_forked = True
    if not is_forked and os.getppid() == raylet:
        os.execv(sys.executable, [sys.executable, os.environ[FALLBACK_VARIABLE], *arguments])


if __name__ == "__main__":
    launch(sys.argv[1:])
