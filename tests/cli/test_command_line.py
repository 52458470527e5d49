"""What the command and the package do before Ray, or without it."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
from pipeline_support import arguments, cities, tree, write_input

import ucan_dist
from ucan_dist.cli.signals import StopSignals
from ucan_dist.config import Align, Config
from ucan_dist.demo import demo_settings
from ucan_dist.release.output import Output


@pytest.fixture
def source(tmp_path):
    return write_input(tmp_path / "in", cities())


def heavy_imports(*arguments, others=()):
    command = [sys.executable, "-X", "importtime", "-m", "ucan_dist", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"ray", "torch", *others}


def test_help_and_search_load_neither_torch_nor_ray(trained):
    assert heavy_imports("--help") == set()
    assert heavy_imports("search", trained.output, "south-1", "--within", "east", others=["pandas.core"]) == set()
    vector = ("--vector", [1] * ucan_dist.load(trained.output).manifest.dimension, "--domain", "south")
    assert heavy_imports("search", trained.output, *vector, "--within", "east") == set()


def test_a_dry_run_loads_no_ray_and_writes_nothing(source, tmp_path):
    before = tree(tmp_path)
    assert "ray" not in heavy_imports(*arguments(source, tmp_path / "out"), "--dry-run")
    assert tree(tmp_path) == before


def test_a_dry_run_gives_the_plan(source, tmp_path, ucan, no_ray):
    done = ucan(*arguments(source, tmp_path / "out", align__alpha="[1,2,3]", index__shard_rows=500), "--dry-run")
    plan = dict(line.split(maxsplit=1) for line in done.out.splitlines())
    assert list(plan) == ["input", "domains", "pairs", "trials", "shards", "memory", "storage", "time"]
    assert plan["domains"] == "3: north (1,200), south (1,000), east (800)"
    assert (plan["pairs"], plan["shards"]) == ("2 to fit, into north", "7")
    assert plan["trials"].startswith("3 trials for each of")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--keep", "cuisine"], '"cuisine"'),
        (["--set", "columns.domain=town"], '"town"'),
        (["--input", "nowhere.parquet"], "nowhere.parquet"),
        (["--output", "in/0.parquet/out"], "0.parquet/out"),
        (["--output", "s4://bucket"], "s4"),
        (["--set", "align.alfa=3"], 'Unknown setting "align.alfa". Did you mean align.alpha'),
        (["--set", "align.steps=many"], "align.steps"),
        (["--set", "align.alpha={low: 3, high: 1}"], "align.alpha"),
        (["--set", "alpha"], "KEY=VALUE"),
        (["--set", "index.factory=Nonsense"], "Nonsense"),
        (["--set", "align.reuse=empty"], "align.reuse has nothing to reuse"),
        (["missing.yaml"], "missing.yaml"),
    ],
)
def test_bad_input_or_settings_give_exit_2_before_ray(source, tmp_path, ucan, no_ray, monkeypatch, flags, named):
    monkeypatch.chdir(tmp_path)
    before, done = tree(tmp_path), ucan(*arguments(source, "out"), *flags)
    (line,) = done.err.splitlines()
    assert named in line
    assert (done.code, done.out, tree(tmp_path)) == (2, "", before)


@pytest.mark.parametrize("verb", [["report"], ["releases"], ["search", "a", "--within", "b"]])
def test_an_output_without_a_release_is_named(tmp_path, ucan, verb):
    done = ucan(verb[0], tmp_path, *verb[1:])
    assert done.code == 2
    assert f"There is no release in {tmp_path}" in done.err


def test_flags_override_the_file_and_set_overrides_both(tmp_path):
    (tmp_path / "job.yaml").write_text("input: a\noutput: b\nkeep: c\nalign: {target: no, steps: 5}\n")
    settings = Config.read(tmp_path / "job.yaml", ["align.steps=7", "output=z"], input="x", output="y", keep=None)
    assert (settings.input, settings.output, settings.keep) == ("x", "z", ("c",))
    assert (settings.align.target, settings.align.steps) == ("no", 7)


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"align": {"alfa": 3}}, "align.alfa"), ({"dtype": "int8"}, "dtype"), ({"keep": ["id"]}, '"id"')],
)
def test_a_config_that_is_built_in_python_is_checked_too(settings, named):
    with pytest.raises(ucan_dist.InputError, match=named):
        ucan_dist.Config(input="a", output="b", **settings)


def test_so_is_a_section():
    with pytest.raises(ucan_dist.InputError, match="Bad setting steps"):
        Align(steps=-1)


def test_the_package_exports_the_types_that_its_calls_return(trained):
    assert isinstance(trained.release, ucan_dist.Release)
    assert isinstance(trained.release.alignment, ucan_dist.Alignment)
    assert isinstance(trained.release.search("east-1", "north")[0], ucan_dist.Hit)
    assert not hasattr(ucan_dist, "Nothing")


def test_a_remote_release_is_searched_from_a_cache_that_mends_itself(trained, store, tmp_path, monkeypatch):
    local, remote, fetched = Output(trained.output).folder, Output(store.uri).folder, []
    for name in local.files():
        remote.copy_from(local, name)
    monkeypatch.setenv("UCAN_CACHE", str(tmp_path))
    store.before = lambda method, path: fetched.append(path) if method == "GET" and "/shards/" in path else None

    def downloads():
        fetched.clear()
        assert ucan_dist.load(store.uri).search("east-1", "north") == trained.release.search("east-1", "north")
        return len(fetched)

    assert (downloads(), downloads()) == (4, 0)
    os.truncate(max(tmp_path.iterdir(), key=os.path.getsize), 10)
    assert downloads() == 1

    for file in tmp_path.iterdir():
        file.unlink()
    monkeypatch.setenv("UCAN_CACHE_GB", "0")
    assert (downloads(), len(tree(tmp_path))) == (4, 1)


def test_the_demo_trains_and_shows_a_search_that_aligning_puts_right(cluster, tmp_path, ucan):
    done = ucan("demo", tmp_path)
    assert done.code == 0, done.err
    sources = [domain for domain in ucan_dist.load(tmp_path / "out").report.domains.values() if domain.start]
    assert [(domain.alpha is not None, domain.after.nonlinear_auc < 0.7) for domain in sources] == 3 * [(True, True)]
    wanted = done.out.partition("Like lakeside-0 (")[2].partition(")")[0]
    rows = [line.split() for line in done.out.splitlines() if line.startswith("oldtown-")]
    assert [row[3] for row in rows] == 5 * [wanted]
    assert wanted not in [row[1] for row in rows]
    assert "Nothing has changed" in ucan("demo", tmp_path).err


def test_the_demo_leaves_the_alignment_to_a_user_who_sets_any_of_it():
    assert demo_settings(["align.method=centre"]) == ["align.method=centre"]
    assert Config.read(None, demo_settings(["baselines=centre"]), input="in", output="out").align.max_domain_auc


@pytest.mark.parametrize("uri", ["s3://key:hunter/2@bucket/in", "https://127.0.0.1/in.parquet?X-Amz-Signature=hunter"])
def test_a_secret_in_a_uri_is_refused_and_not_repeated(ucan, tmp_path, uri):
    done = ucan("run", "--input", uri, "--output", tmp_path)
    assert (done.code, "password or a signature" in done.err, "hunter" in done.err) == (2, True, False)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_lands_in_a_finaliser_still_ends_the_command(ucan, monkeypatch, number):
    class Unlucky:
        def __del__(self):
            signal.raise_signal(number)

    monkeypatch.setattr("ucan_dist.api.load", lambda *_, **__: (bool(Unlucky()), time.sleep(30)))
    assert ucan("search", "out", "id", "--within", "north").code == 128 + number


def test_sigterm_works_where_ctrl_c_is_ignored_and_a_second_one_does_not_cut_the_ending_short(ucan, monkeypatch):
    def load(*_, **__):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            print("Tidied up.")

    monkeypatch.setattr("ucan_dist.api.load", load)
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        done = ucan("search", "out", "id", "--within", "north")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (done.code, done.out, done.err) == (143, "Tidied up.\n", "Stopped by SIGTERM.\n")


def test_a_command_that_hangs_after_sigterm_is_ended(monkeypatch, capsys):
    codes, exited = [], threading.Event()
    monkeypatch.setattr("ucan_dist.cli.signals.GRACE_SECONDS", 0.01)
    monkeypatch.setattr(os, "_exit", lambda code: (codes.append(code), exited.set()))
    with StopSignals(resumes=False):
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        exited.wait(30)
    assert (codes, capsys.readouterr().err) == ([143], "Stopped by SIGTERM.\n")


@pytest.fixture
def closed_port(monkeypatch):
    """A port that is bound and does not listen, for a process that has started no Ray of its own."""
    monkeypatch.setattr("ucan_dist.cluster.connection._has_started_ray", lambda: False)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@pytest.mark.parametrize("scheme", ["ray", "http"])
@pytest.mark.parametrize("verb", ["run", "demo", "export", "serve"])
def test_a_url_as_the_address_is_refused(trained, source, tmp_path, ucan, closed_port, monkeypatch, verb, scheme):
    command = {
        "run": arguments(source, tmp_path / "out"),
        "demo": ["demo", tmp_path / "demo"],
        "export": ["export", trained.output, "--from", "south", "--within", "north", "--to", tmp_path / "top"],
        "serve": ["serve", trained.output],
    }[verb]
    url = f"{scheme}://user:hunter@127.0.0.1:{closed_port}"
    by_flag = ucan(*command, "--address", url)
    monkeypatch.setenv("RAY_ADDRESS", url)
    for done, subject in [(by_flag, "The address"), (ucan(*command), "RAY_ADDRESS")]:
        assert (done.code, done.err.startswith(f"Error: {subject} is that of")) == (2, True), done.err
        assert f"ray job submit --address http://127.0.0.1:{closed_port if scheme == 'http' else 8265} --" in done.err
        assert done.err.endswith("give the address local.\n")
        assert "hunter" not in done.err


@pytest.mark.parametrize(
    ("address", "cause"),
    [("ray://127.0.0.1:{}", "Ray Client"), ("127.0.0.1:{}", "Connection refused"), ("127.0.0.1", "Give HOST:PORT")],
)
def test_python_names_what_is_wrong_with_an_address(source, tmp_path, closed_port, address, cause):
    with pytest.raises(ucan_dist.InputError, match=cause):
        ucan_dist.run(Config(input=source, output=tmp_path / "out"), address=address.format(closed_port))
