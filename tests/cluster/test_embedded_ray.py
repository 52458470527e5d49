"""The Ray that a run starts for itself, in processes of its own."""

import contextlib
import ipaddress
import os
import re
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
import ray
from pipeline_support import (
    UCAN,
    arguments,
    assert_whole,
    cities,
    only,
    training_arguments,
    tree,
    write_input,
)
from waiting import wait_until

import ucan_dist
from ucan_dist.cluster.embedded import embedded_ray
from ucan_dist.storage.folder import Folder

TWO_RAYS = """
import os, sys
from ucan_dist.cli import main
from ucan_dist.cluster import capacity
from ucan_dist.cluster.connection import Cluster
from ucan_dist.config import Resources
from ucan_dist.storage.folder import Folder

capacity.QUIET_WAIT_SECONDS += 600  # On a busy machine, a worker that is slow to start would add a line.
second, *command = sys.argv[1:]
before = dict(os.environ)
assert main(command) == 0
with Cluster(None, Resources()) as cluster:
    cluster.ray.get(cluster.ray.remote(lambda: Folder.at(second).write("written", b"by a worker")).remote())
assert all(os.environ.get(name) == value for name, value in before.items())
"""
TWO_CITIES = only(cities(), "north", "south")


class Watched:
    """A command on one CPU, with every process that it starts and every address that those listen on.

    Its home folder holds the only AWS keys that it has.
    """

    def __init__(self, command, cpu, folder):
        import psutil  # Ray brings it

        self.psutil, self.log, self.family, self.listening = psutil, folder / "stderr", set(), set()
        self.commands = {}
        """The latest command line of each process, and the process id of its parent."""
        self.home, self.scratch = folder / "home", Path(tempfile.mkdtemp(dir=os.environ["RAY_TMPDIR"], prefix=""))
        (self.home / ".aws").mkdir(parents=True)
        (self.home / ".aws/credentials").write_text("[default]\naws_access_key_id = a\naws_secret_access_key = b\n")
        env = {
            name: value for name, value in os.environ.items() if name != "RAY_AUTH_MODE" and "ACCESS_KEY" not in name
        }
        env |= {"HOME": str(self.home), "RAY_TMPDIR": str(self.scratch)}
        with self.log.open("w") as log:
            pinned = ["taskset", "--cpu-list", str(cpu), *command]
            self.process = psutil.Popen(pinned, stderr=log, env=env, start_new_session=True)

    def look(self):
        with contextlib.suppress(self.psutil.Error):
            self.family |= {self.process, *self.process.children(recursive=True)}
        for process in self.family:
            with contextlib.suppress(self.psutil.Error):
                if command := " ".join(process.cmdline()).strip():
                    self.commands[process.pid] = command, process.ppid()
                self.listening |= {
                    connection.laddr.ip
                    for connection in process.net_connections("tcp")
                    if connection.status == "LISTEN"
                }

    def signal_group_when(self, condition, number):
        wait_until(lambda: condition(self) or self.process.poll() is not None)
        self.look()
        os.killpg(self.process.pid, number)
        return self

    def finish(self):
        """Waits until the command and all that it started have ended."""
        try:
            while self.process.poll() is None:
                self.look()
                with contextlib.suppress(self.psutil.TimeoutExpired):
                    self.process.wait(1)  # Each look is costly, and Ray listens for much longer than this.
            wait_until(lambda: not any(map(self._is_alive, self.family)))
        finally:
            for process in filter(self._is_alive, self.family):
                process.kill()
        return self

    def _is_alive(self, process):
        with contextlib.suppress(self.psutil.Error):
            return process.is_running() and process.status() != "zombie"
        return False


def printed_lines(run):
    """Return a command's lines without their timestamps, and without those that only a slow machine prints."""
    lines = (re.sub(r"^\d{4}-\S+ +", "", line) for line in run.log.read_text().splitlines())
    return [line for line in lines if " running for " not in line and not line.startswith("Waiting for a node")]


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.fixture(scope="module")
def embedded_runs(s3_server, tmp_path_factory):
    """The commands of this module, once ended. Each has one CPU, so the two short ones run beside the long one."""
    cpus, bucket = sorted(os.sched_getaffinity(0)), "s3://embedded"

    def stopped(number, condition):
        folder = tmp_path_factory.mktemp("stopped")
        command = [*UCAN, *arguments(write_input(folder / "in", cities()), folder / "out")]
        return Watched(command, cpus[-1], folder).signal_group_when(condition, number).finish()

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setenv("AWS_ENDPOINT_URL", s3_server.url)
        s3 = fsspec.get_filesystem_class("s3")
        s3.clear_instance_cache()  # a client keeps the endpoint that it began with
        s3().mkdir(bucket)
        places = [write_input(f"{bucket}/in", TWO_CITIES, files=1), f"{bucket}/first", f"{bucket}/second"]
        command = [sys.executable, "-c", TWO_RAYS, places[2], *training_arguments(*places[:2]), "--set=align.steps=12"]
        whole = pool.submit(Watched(command, cpus[0], tmp_path_factory.mktemp("whole")).finish)
        yield {
            "ctrl-c": stopped(signal.SIGINT, lambda run: "scan" in run.log.read_text()),
            "sigterm": stopped(signal.SIGTERM, lambda run: any(run.scratch.glob("*/session_latest/sockets/raylet"))),
            "whole": whole.result(),
        }
        s3.clear_instance_cache()


def test_a_whole_run_on_one_cpu_is_quiet_and_private(embedded_runs):
    run = embedded_runs["whole"]
    assert run.process.returncode == 0, run.log.read_text()
    stages = [line.split()[0] for line in printed_lines(run)]
    assert stages == ["scan", "sample", "start", "tune", "train", "apply", "check", "index", "publish"]
    assert run.listening
    assert all(map(is_loopback, run.listening)), run.listening


def test_a_run_forks_its_workers_and_starts_only_what_it_needs_of_ray(embedded_runs):
    commands = embedded_runs["whole"].commands
    servers = {pid for pid, (command, _) in commands.items() if command == "ucan fork server"}
    assert any(command.startswith("ray::") and parent in servers for command, parent in commands.values())
    assert not [command for command, _ in commands.values() if re.search(r"(monitor|dashboard)\.py", command)]


def test_two_rays_in_one_process_with_credentials_in_the_home_folder(embedded_runs):
    assert_whole(ucan_dist.load("s3://embedded/first"), TWO_CITIES)
    assert Folder.at("s3://embedded/second").read("written") == b"by a worker"


def test_ctrl_c_from_a_terminal_leaves_no_process(embedded_runs):
    assert embedded_runs["ctrl-c"].process.returncode == 130
    *stages, last = printed_lines(embedded_runs["ctrl-c"])
    assert last.startswith("Interrupted.")
    assert {line.split()[0] for line in stages} <= {"scan", "sample", "start"}


def test_sigterm_to_the_whole_group_while_ray_starts_gives_one_line_and_leaves_no_process(embedded_runs):
    assert embedded_runs["sigterm"].process.returncode == 143
    expected = "Stopped by SIGTERM. Run the same command to resume: finished work is kept."
    assert printed_lines(embedded_runs["sigterm"]) == [expected]


@pytest.mark.parametrize("name", ["whole", "ctrl-c", "sigterm"])
def test_no_file_is_left(embedded_runs, name):
    assert (tree(embedded_runs[name].home), tree(embedded_runs[name].scratch)) == ([".aws", ".aws/credentials"], [])


def test_it_sets_the_offline_switches_itself(tmp_path, monkeypatch):
    """The other tests inherit these switches, so here they are taken away, and no Ray is started."""
    switches = ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED", "RAY_USAGE_STATS_REPORT_URL"]
    home, seen = tmp_path, {}

    def init(address, runtime_env, **options):
        seen.update(
            switches=[os.environ[name] for name in switches],
            probe_is_skipped=(Path.home() / "ray_bootstrap_config.yaml").exists(),
            workers_home=runtime_env["env_vars"]["HOME"],
        )

    for name in switches:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr("ray.experimental.internal_kv._internal_kv_put", lambda *_, **__: None)
    with embedded_ray({}):
        assert Path.home() == home
    assert seen == {"switches": ["0", "0", "disabled://"], "probe_is_skipped": True, "workers_home": str(home)}
    assert not os.environ.keys() & switches
