"""The fork server, with this process in the raylet's place and a small script in that of Ray's worker."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from waiting import wait_until

from ucan_dist.cluster import fork_launcher, fork_server

WORKER = """
import json, os, sys
preloaded = "colorsys" in sys.modules
import numpy
facts = {"pid": os.getpid(), "parent": os.getppid(), "preloaded": preloaded, "arguments": sys.argv[1:]}
print(json.dumps(facts | {"draw": numpy.random.random(), "colour": os.environ.get("COLOUR")}), flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def serving(*modules, **variables):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        (Path(folder) / "worker.py").write_text(WORKER)
        with fork_server.fork_server(Path(folder), modules, variables) as server:
            yield server


@contextlib.contextmanager
def worker_of(server, **context):
    """Start a worker as a raylet does. Yield its launcher, and what the worker says of itself."""
    script = Path(server.socket_path).with_name("worker.py")
    arguments = [script, "--port=1", f"--serialized-runtime-env-context={json.dumps(context)}", "--language=PYTHON"]
    command, environment = [sys.executable, fork_launcher.__file__, *arguments], os.environ | server.node_variables()
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        yield launcher, json.loads(launcher.stdout.readline())


@pytest.fixture(scope="module")
def server():
    """NumPy and Arrow both start threads here, which are no obstacle."""
    with serving("colorsys", "numpy.random", "pyarrow", OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="2") as server:
        yield server


def test_workers_share_the_imports_and_have_their_own_variables_and_random_numbers(server):
    with worker_of(server, env_vars={"COLOUR": "red"}) as (_, first), worker_of(server) as (_, second):
        assert (first["parent"], first["preloaded"], first["arguments"]) == (server.pid, True, ["--port=1"])
        assert (first["colour"], second["colour"]) == ("red", None)
        assert first["draw"] != second["draw"]


def test_a_worker_and_its_launcher_end_together(server):
    with worker_of(server) as (launcher, worker):
        launcher.kill()
        wait_until(lambda: not Path(f"/proc/{worker['pid']}").exists())
    with worker_of(server) as (launcher, worker):
        os.kill(worker["pid"], 9)
        assert (launcher.wait(60), launcher.stdout.read()) == (0, b"")  # No second worker has taken its place.


def test_a_runtime_environment_that_needs_a_new_process_gets_one(server):
    with worker_of(server, command_prefix=["export", "COLOUR=blue", "&&"]) as (launcher, worker):
        assert (worker["pid"], worker["colour"]) == (launcher.pid, "blue")


def test_nothing_is_forked_once_an_import_has_started_a_thread(tmp_path, monkeypatch):
    (tmp_path / "threaded.py").write_text("import threading\nthreading.Thread(target=threading.Event().wait).start()")
    monkeypatch.syspath_prepend(tmp_path)
    with serving("threaded") as server, worker_of(server, env_vars={"COLOUR": "red"}) as (launcher, worker):
        assert (worker["pid"], worker["colour"]) == (launcher.pid, "red")


def test_an_open_gpu_is_an_obstacle_to_forking(tmp_path, monkeypatch):
    monkeypatch.setattr(fork_server, "_GPU_DEVICES", (str(tmp_path / "nvidia"),))
    with (tmp_path / "nvidiactl").open("w"):
        assert "GPU" in fork_server._obstacle_to_forking()
