"""The search on Ray Tune and the training on Ray Train, as users see them: trials, loggers, plug-ins and resuming."""

import json
import struct
import sys
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
import pytest
import torch
from loopback_s3 import DENIED
from pipeline_support import (
    ALIGN,
    aligned_vectors,
    arguments,
    cities,
    only,
    stage_lines,
    training_arguments,
    write_input,
)
from tensorboardX.proto.event_pb2 import Event

import ucan_dist
from ucan_dist.align.training.local import fit_samples
from ucan_dist.cluster.capacity import Capacity
from ucan_dist.data.arrow_vectors import vector_matrix
from ucan_dist.pipeline import fit
from ucan_dist.pipeline.loggers import import_mlflow
from ucan_dist.release.fit_history import read_rows
from ucan_dist.release.manifest import CURVES, TRIALS

USERS_MODULE = """
import math

from ray import tune
from ray.tune.search.optuna import OptunaSearch

BEST_ALPHAS = {"south": 2, "east": 50, "west": 2}
results = []


def objective(trial):
    return -abs(math.log(trial["params"]["alpha"] / BEST_ALPHAS[trial["domain"]]))


def searcher():
    return OptunaSearch(seed=0)


class Recorder(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        results.append((trial.config, result))
"""


def tensorboard_scalars(folder):
    """Return {name: {step: value}} from a run's event files. A record is a length, a checksum, data and a checksum."""
    scalars = defaultdict(dict)
    for file in sorted(folder.iterdir()):
        data = file.read_bytes()
        while data:
            (length,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            for value in event.summary.value:
                scalars[value.tag][event.step] = value.simple_value
    return scalars


def test_a_search_with_the_users_own_searcher_objective_and_loggers(cluster, tmp_path, ucan, monkeypatch):
    (tmp_path / "my_tuning.py").write_text(USERS_MODULE)  # The cluster's workers cannot import it.
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "my_tuning", raising=False)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    settings = {f"align__{name}": value for name, value in ALIGN.items()}
    settings |= {"align__alpha": "{low: 2, high: 50}", "align__trials": 5, "align__hidden": 32}
    settings |= {"align__objective": "my_tuning:objective", "align__searcher": "my_tuning:searcher"}
    settings |= {"loggers__tensorboard": "board", "loggers__mlflow": "runs", "loggers__callbacks": "my_tuning:Recorder"}
    command = arguments(write_input("in", cities(west=600)), "out", resources__train_workers=3, **settings)
    planned, done = ucan(*command, "--dry-run"), ucan(*command)
    assert done.code == 0, done.err
    counts = "5 trials for each of 3 domains, in 2 rungs"
    assert counts in planned.out
    assert stage_lines(done.err)["tune"].startswith(counts)

    release, users_module = ucan_dist.load("out"), sys.modules["my_tuning"]
    trials = json.loads(ucan("trials", "out", "--json").out)
    assert Counter((trial["domain"], trial["state"]) for trial in trials) == {
        (domain, state): count
        for domain in users_module.BEST_ALPHAS
        for state, count in [("stopped", 3), ("finished", 2)]
    }
    assert [trial["objective"] for trial in trials] == pytest.approx(list(map(users_module.objective, trials)))
    alphas = sorted({trial["params"]["alpha"] for trial in trials})
    chosen = {trial["domain"]: trial for trial in trials if trial["chosen"]}
    winners = {"east": alphas[-1], "south": alphas[0], "west": alphas[0]}
    assert {domain: trial["params"]["alpha"] for domain, trial in chosen.items()} == winners
    assert {domain: release.report.domains[domain].alpha for domain in winners} == winners

    # Each domain is a group of its own here, so Tune has seen just what the table has.
    seen = [(config["alpha"], result["step"], result["objective"]) for config, result in users_module.results]
    assert sorted(seen) == sorted(
        (trial["params"]["alpha"], rung["step"], rung["objective"]) for trial in trials for rung in trial["rungs"]
    )

    curve = [row for row in read_rows(release.manifest.read(release.folder, CURVES)) if row["domain"] == "east"]
    scalars = tensorboard_scalars(tmp_path / "board" / release.name / "east" / f"trial-{chosen['east']['trial']}")
    client = import_mlflow().MlflowClient("runs")
    runs = client.search_runs([client.get_experiment_by_name("ucan-dist").experiment_id])
    (run,) = (run for run in runs if (run.data.tags["domain"], run.data.tags["chosen"]) == ("east", "true"))
    assert (len(runs), run.info.status, float(run.data.params["alpha"])) == (15, "FINISHED", winners["east"])
    for name in ("generator_loss", "discriminator_loss", "probe_auc"):
        stored = {row["step"]: row[name] for row in curve if row[name] is not None}
        assert max(stored) == ALIGN["steps"]
        assert scalars[name] == pytest.approx(stored, rel=1e-5)
        assert {point.step: point.value for point in client.get_metric_history(run.info.run_id, name)} == stored


def test_sources_that_keep_their_start_are_assessed_outside_train(cluster, tmp_path, ucan, monkeypatch):
    from ucan_dist.pipeline import trainer

    (tmp_path / "east_trains.py").write_text(
        'def objective(trial):\n    return float((trial["domain"] == "east") == (trial["params"]["alpha"] == 20))'
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ucan_dist.pipeline.train.LEAST_UNTRAINED_PER_WORKER", 0)
    monkeypatch.setattr(trainer, "run_trainer", spy := mock.Mock(wraps=trainer.run_trainer))
    settings = {"align__steps": 6, "align__start": "anchored", "align__objective": "east_trains:objective"}
    done = ucan(*arguments(write_input("in", cities(), files=1), "out", **settings))
    assert done.code == 0, done.err
    assert [list(task.winners) for task in spy.call_args.args[1]] == [["east"]]
    domains = ucan_dist.load("out").report.domains
    assert (domains["south"].alpha, domains["south"].verdict, domains["east"].verdict) == (None, "verified", "verified")


@pytest.mark.slow
def test_a_run_resumes_on_a_smaller_cluster_and_gives_the_maps_that_fit_does(trained, store, ucan, monkeypatch):
    command = training_arguments(write_input(f"{store.uri}/in", cities(), files=1), f"{store.uri}/out")
    written = []

    def refuse_the_last_trial(method, path):
        if method == "PUT" and "/work/trial-" in path:
            written.append(path)
            return DENIED if len(written) > 3 else None
        return None

    store.before = refuse_the_last_trial
    done = ucan(*command)
    assert (done.code, len(written)) == (1, 4), "A trial that was refused was tried again."
    assert done.err.splitlines()[-1].startswith("Error: PermissionError: Access Denied.")

    # With one CPU the two sources are one group, where each had been a group of its own.
    monkeypatch.setattr(Capacity, "cpus", 1)
    in_memory, ray_executor = {}, fit.RayExecutor

    def fit_in_memory_too(job, domains, *rest):
        in_memory.update(fit_samples(*domains.read(), domains.align).sources)
        return ray_executor(job, domains, *rest)

    monkeypatch.setattr(fit, "RayExecutor", fit_in_memory_too)
    tasks = []
    store.before = lambda method, path: (
        tasks.append(path.rpartition("/")[2]) if "/receipts/" in path and method == "PUT" else None
    )
    done = ucan(*command)
    assert done.code == 0, done.err
    kinds = Counter(task.partition("-")[0] for task in tasks)
    assert (kinds["start"], kinds["train"]) == (0, 1)
    assert kinds["trial"] in (1, 2)  # The trial that ran beside the refused one may have been cut short.
    release = ucan_dist.load(f"{store.uri}/out")
    np.testing.assert_allclose(aligned_vectors(release), aligned_vectors(trained.release), atol=1e-4)
    # On the same samples the plan gives the same maps without Ray. Stacks of other sizes round differently, which moves
    # a coordinate by up to 0.001 after training in bfloat16, where training itself moves it by 0.01 to 0.03.
    for name in ("south", "east"):
        rows = torch.nn.functional.normalize(torch.tensor(vector_matrix(only(cities(), name)["vector"])))
        assert release.report.domains[name].alpha == in_memory[name].report.alpha
        torch.testing.assert_close(release.alignment.maps[name](rows), in_memory[name].map(rows), atol=4e-3, rtol=0)


def test_trials_are_listed_as_text_and_outlive_a_reuse(trained, output, tmp_path, ucan):
    before = ucan("trials", output).out
    header, *rows, _, totals = before.splitlines()
    assert header.split()[:5] == ["domain", "trial", "alpha", "step", "objective"]
    assert [(row.split()[0], row.split()[-1]) for row in rows] == [
        (domain, state) for domain in ("east", "south") for state in ("chosen", "finished")
    ]
    assert totals == "4 trials in all, for 2 domains."
    assert "Did you mean south?" in ucan("trials", output, "--domain", "suoth").err

    assert ucan(*arguments(write_input(tmp_path / "in", cities().slice(9)), output, align__reuse=output)).code == 0
    release = ucan_dist.load(output)
    assert release.name != trained.release.name
    assert ucan("trials", output).out == before
    assert all(release.manifest.files[name] == trained.release.manifest.files[name] for name in (TRIALS, CURVES))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"align__objective": "nowhere:score"}, 'align.objective is "nowhere:score", which cannot be imported'),
        ({"align__objective": "math:pi"}, "which is a float"),
        ({"align__searcher": "optuma"}, '"optuma" is not random, optuna or a top-level name'),
        ({"align__searcher": "json:dumps"}, 'align.searcher is "json:dumps", which should need no arguments'),
        ({"loggers__callbacks": "json:Nothing"}, "has no attribute 'Nothing'"),
        ({"loggers__mlflow": "postgresql://me:secret@127.0.0.1/runs"}, "the mlflow URI has a password"),
    ],
)
def test_bad_plug_ins_are_refused_before_any_work(tmp_path, ucan, no_ray, setting, message):
    done = ucan(*arguments(write_input(tmp_path / "in", cities(), files=1), tmp_path / "out", **setting))
    assert (done.code, message in done.err, "secret" in done.err) == (2, True, False), done.err
