"""The Ray that a run starts for itself, in processes of its own."""

import contextlib
import ipaddress
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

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
    wait_until,
    write_input,
)

import ucan_dist
from ucan_dist.pipeline.embedded import embedded_ray


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def user_environment(home):
    return {name: value for name, value in os.environ.items() if name != "RAY_AUTH_MODE"} | {"HOME": str(home)}


class Watched:
    """A command, with every process that it starts and every address that those listen on."""

    def __init__(self, command, home, tmp_path):
        import psutil  # Ray brings it

        self.psutil, self.log, self.family, self.listening = psutil, tmp_path / "stderr", set(), set()
        with self.log.open("w") as log:
            self.process = psutil.Popen(command, stderr=log, env=user_environment(home), start_new_session=True)

    def look(self):
        with contextlib.suppress(self.psutil.Error):
            self.family |= {self.process, *self.process.children(recursive=True)}
        for process in self.family:
            with contextlib.suppress(self.psutil.Error):
                self.listening |= {one.laddr.ip for one in process.net_connections("tcp") if one.status == "LISTEN"}

    def finish(self):
        """The exit code, once the command and all that it started have ended."""
        try:
            while self.process.poll() is None:
                self.look()
                with contextlib.suppress(self.psutil.TimeoutExpired):
                    self.process.wait(0.5)
            wait_until(lambda: not any(map(self._is_alive, self.family)))
        finally:
            for process in filter(self._is_alive, self.family):
                process.kill()
        return self.process.returncode

    def _is_alive(self, process):
        with contextlib.suppress(self.psutil.Error):
            return process.is_running() and process.status() != "zombie"
        return False


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_a_whole_run_on_one_cpu_is_quiet_private_and_leaves_nothing(tmp_path, home):
    table, one_cpu = only(cities(), "north", "south"), str(min(os.sched_getaffinity(0)))
    scratch = Path(os.environ["RAY_TMPDIR"])
    command = [*UCAN, *training_arguments(write_input(tmp_path / "in", table), tmp_path / "out")]
    run = Watched(["taskset", "--cpu-list", one_cpu, *command], home, tmp_path)
    assert run.finish() == 0, run.log.read_text()
    stages = [line.split()[0] for line in run.log.read_text().splitlines()]
    assert stages == ["scan", "sample", "start", "tune", "train", "apply", "index", "publish"]
    assert run.listening
    assert all(map(is_loopback, run.listening)), run.listening
    assert tree(home) == []
    assert not list(scratch.glob("ucan-*"))
    assert_whole(ucan_dist.load(tmp_path / "out"), table)


def test_ctrl_c_from_a_terminal_leaves_no_process(tmp_path, home):
    run = Watched([*UCAN, *arguments(write_input(tmp_path / "in", cities()), tmp_path / "out")], home, tmp_path)
    wait_until(lambda: "scan" in run.log.read_text() or run.process.poll() is not None)
    run.look()
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.finish() == 130
    *stages, last = run.log.read_text().splitlines()
    assert last.startswith("Interrupted.")
    assert {line.split()[0] for line in stages} <= {"scan", "sample", "start"}


def test_two_runs_in_one_process_with_credentials_in_the_home_folder(trained, store, home):
    (home / ".aws").mkdir()
    (home / ".aws" / "credentials").write_text("[default]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n")
    source = write_input(f"{store.uri}/in", cities(), files=1)
    script = f"""
        import os, ucan_dist
        align, before = {{"reuse": {trained.output!r}}}, dict(os.environ)
        for name in "ab":
            ucan_dist.run(ucan_dist.Config(input={source!r}, output="{store.uri}/" + name, align=align))
        assert all(os.environ.get(name) == value for name, value in before.items())
    """
    keyless = {name: value for name, value in user_environment(home).items() if "ACCESS_KEY" not in name}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=keyless, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert [ucan_dist.load(f"{store.uri}/{name}").report.rows.indexed for name in "ab"] == [3_000, 3_000]
    assert tree(home) == [".aws", ".aws/credentials"]


def test_it_sets_the_offline_switches_itself(home, monkeypatch):
    """The other tests inherit these switches, so here they are taken away, and no Ray is started."""
    switches = ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED", "RAY_USAGE_STATS_REPORT_URL"]
    seen = {}

    def init(address, runtime_env, **options):
        seen.update(
            switches=[os.environ[name] for name in switches],
            probe_is_skipped=(Path.home() / "ray_bootstrap_config.yaml").exists(),
            workers=runtime_env["env_vars"],
        )

    for name in switches:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    with embedded_ray({}):
        assert Path.home() == home
    assert seen == {"switches": ["0", "0", "disabled://"], "probe_is_skipped": True, "workers": {"HOME": str(home)}}
    assert not os.environ.keys() & switches
