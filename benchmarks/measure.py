"""`ucan measure` beside the plain way: pandas, and scikit-learn's LinearSVC and MLPClassifier.

    python benchmarks/measure.py real DATA [--names airports] [--repeats 3]
    python benchmarks/measure.py made-up [--rows 2e6] [--repeats 3]
    python benchmarks/measure.py libraries

DATA holds venues_yelp, venues_simulated and airports as Parquet. The plain way reads the table, samples 20,000 rows,
and fits the SVM on ten 80/20 splits, side by side on every core. Its network is fitted on one split, and that of
`ucan measure` on five. Seconds are of whole commands, which take turns, and the best of the repeats counts.

`libraries` times each routine that is written by hand beside the library call that could replace it. Run it with
OMP_NUM_THREADS=1, since it counts CPU seconds.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import UCAN, markdown, timed

REAL = {"venues_yelp": "category", "venues_simulated": "category", "airports": "activity"}
FILE_ROWS = 250_000


def plain(path, feature):
    """Measure one feature with pandas and scikit-learn, and print the figures as `ucan measure --json` does."""
    from joblib import Parallel, delayed
    from sklearn.metrics import roc_auc_score
    from sklearn.model_selection import train_test_split
    from sklearn.neural_network import MLPClassifier
    from sklearn.svm import LinearSVC

    frame = pd.read_parquet(path, columns=["vector", feature]).dropna()
    frame = frame.sample(min(len(frame), 20_000), random_state=0)
    frame = frame[frame.groupby(feature)[feature].transform("size") >= 10]
    vectors, labels = np.stack(frame.vector), pd.factorize(frame[feature])[0]

    def auc(model, method, seed):
        train, test = train_test_split(np.arange(len(labels)), test_size=0.2, stratify=labels, random_state=seed)
        scores = getattr(model.fit(vectors[train], labels[train]), method)(vectors[test])
        return np.mean([roc_auc_score(labels[test] == code, column) for code, column in enumerate(scores.T)])

    linear = Parallel(-1, prefer="threads")(delayed(auc)(LinearSVC(), "decision_function", seed) for seed in range(10))
    with warnings.catch_warnings(action="ignore"):
        network = auc(MLPClassifier((128,), max_iter=50, random_state=0), "predict_proba", 0)
    figures = {"auc": np.mean(linear), "nonlinear_auc": network}
    print(json.dumps({"features": {feature: figures}}))


def run_once(command, feature):
    """Run a command that prints JSON, and return its time, memory and AUCs."""
    before = sum(os.times()[2:4])
    with tempfile.NamedTemporaryFile("r") as printed:
        took = timed("sh", "-c", '"$@" > "$0"', printed.name, *command)
        figures = json.load(printed)["features"][feature]
    return figures | {"seconds": took.seconds, "cpu": sum(os.times()[2:4]) - before, "gib": took.private_gib}


def compare(name, path, feature, repeats):
    commands = {
        "plain": [sys.executable, __file__, "plain", path, feature],
        "ucan measure": [*UCAN, "measure", path, "--feature", feature, "--json"],
    }
    runs = [[run_once(command, feature) for command in commands.values()] for _ in range(repeats)]
    best = [min(own, key=lambda run: run["seconds"]) for own in zip(*runs, strict=True)]
    return {
        f"{name}, {contender}": {
            "seconds": f"{run['seconds']:.2f}",
            "times as fast": f"{best[0]['seconds'] / run['seconds']:.1f}",
            "CPU seconds": f"{run['cpu']:.1f}",
            "GiB": f"{run['gib']:.2f}",
            "AUC": f"{run['auc']:.3f}",
            "non-linear AUC": f"{run['nonlinear_auc']:.3f}",
        }
        for contender, run in zip(commands, best, strict=True)
    }


def real(options):
    table = {}
    for name in options.names:
        table |= compare(name, options.data / f"{name}.parquet", REAL[name], options.repeats)
    print(markdown(table))


def made_up(options):
    """Compare the two on made-up rows of 128 dimensions, in which 40 classes overlap."""
    rng = np.random.default_rng(0)
    centres = 0.15 * rng.standard_normal((40, 128), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, int(options.rows), FILE_ROWS):
            labels = rng.integers(len(centres), size=min(FILE_ROWS, int(options.rows) - first))
            vectors = centres[labels] + rng.standard_normal((len(labels), 128), np.float32)
            table = pa.table({"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 128), "label": labels})
            pq.write_table(table, f"{folder}/part-{first}.parquet", use_dictionary=False, row_group_size=1 << 16)
        print(markdown(compare(f"{options.rows:,.0f} rows", folder, "label", options.repeats)))


def cpu_seconds(function):
    began = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        function()
    return time.process_time() - began


def libraries(options):
    """Time the hand-written routines and their library equivalents on 20,000 rows of 128 dimensions and 40 classes.

    A library model is fitted on one split, and its time is multiplied by the number of splits.
    """
    import torch
    from sklearn.cluster import KMeans
    from sklearn.metrics import roc_auc_score
    from sklearn.model_selection import StratifiedGroupKFold
    from sklearn.neural_network import MLPClassifier
    from sklearn.svm import LinearSVC

    from ucan_dist.apps.measure import mlp_probe, splits, strength, svm
    from ucan_dist.data.arrays import unit_rows
    from ucan_dist.numerics.kmeans import k_means
    from ucan_dist.numerics.mlp import FusedAdamW

    rng, groups = np.random.default_rng(0), np.arange(20_000)
    codes = rng.integers(40, size=len(groups))
    vectors = (0.15 * rng.normal(size=(40, 128))[codes] + rng.normal(size=(len(codes), 128))).astype(np.float32)
    held_out = splits.held_out_masks(codes, groups, 0)
    train, test = ~held_out[0], held_out[0]
    scores, directions = vectors[test, :40].T, unit_rows(rng.standard_normal((60_000, 128), np.float32))
    epochs = round(mlp_probe.MAX_STEPS * mlp_probe.BATCH_SIZE / train.sum())
    network = MLPClassifier(mlp_probe.HIDDEN_UNITS, batch_size=mlp_probe.BATCH_SIZE, max_iter=epochs)
    weights = torch.zeros(1, requires_grad=True)
    comparisons = {  # Each has the hand-written routine, the library's, and how often the library's would be called.
        "SVM, `LinearSVC`": (
            lambda: list(svm.svm_scores(vectors, codes, 40, held_out)),
            lambda: LinearSVC(C=svm.C).fit(vectors[train] / 128**0.5, codes[train]),
            len(held_out),
        ),
        "MLP, `MLPClassifier`": (
            lambda: list(mlp_probe.mlp_scores(vectors, codes, held_out[: splits.FOLDS], 0)),
            lambda: network.fit(vectors[train], codes[train]),
            splits.FOLDS,
        ),
        "AUC, `roc_auc_score`": (
            lambda: [strength.class_aucs(scores, codes[test]) for _ in range(len(held_out) + splits.FOLDS)],
            lambda: [roc_auc_score(codes[test] == code, row) for code, row in enumerate(scores)],
            len(held_out) + splits.FOLDS,
        ),
        "splits, `StratifiedGroupKFold`": (
            lambda: splits.held_out_masks(codes, groups, 0),
            lambda: list(StratifiedGroupKFold(splits.FOLDS, shuffle=True).split(vectors, codes, groups)),
            splits.REPEATS,
        ),
        "k-means of 60,000 rows, `KMeans`": (
            lambda: k_means(torch.from_numpy(directions), 1_000, 8),
            lambda: KMeans(1_000, init="random", n_init=1, max_iter=8, tol=0).fit(directions),
            1,
        ),
        "a process's first optimiser, `torch.optim.AdamW`": (
            lambda: FusedAdamW([weights]).step(weights.sum(), 0.1),
            lambda: torch.optim.AdamW([weights], fused=True).step(),
            1,
        ),
    }
    table = {
        name: {"by hand": f"{cpu_seconds(by_hand):.2f} s", "library": f"{calls * cpu_seconds(library):.2f} s"}
        for name, (by_hand, library, calls) in comparisons.items()
    }
    print(markdown(table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    kinds = parser.add_subparsers(required=True)
    kinds.add_parser("libraries").set_defaults(act=libraries)
    (command := kinds.add_parser("real")).set_defaults(act=real)
    command.add_argument("data", type=Path)
    command.add_argument("--names", nargs="+", choices=REAL, default=list(REAL))
    command.add_argument("--repeats", type=int, default=3)
    (command := kinds.add_parser("made-up")).set_defaults(act=made_up)
    command.add_argument("--rows", type=float, default=2e6)
    command.add_argument("--repeats", type=int, default=1)
    (command := kinds.add_parser("plain")).set_defaults(act=lambda given: plain(given.path, given.feature))
    command.add_argument("path")
    command.add_argument("feature")
    options = parser.parse_args()
    options.act(options)
