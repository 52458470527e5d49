"""`ucan measure` beside the plain way: pandas, and scikit-learn's LinearSVC and MLPClassifier.

    python benchmarks/measure.py real DATA
    python benchmarks/measure.py made-up [--rows 2e6]

DATA holds venues_yelp, venues_simulated and airports as Parquet. The plain way reads the table, samples 20,000 rows,
and fits the SVM on ten 80/20 splits, side by side on every core. Its network is fitted on one split, ours on five.
Seconds are of whole commands.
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
        return np.mean([roc_auc_score(labels[test] == one, column) for one, column in enumerate(scores.T)])

    linear = Parallel(-1, prefer="threads")(delayed(auc)(LinearSVC(), "decision_function", seed) for seed in range(10))
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        network = auc(MLPClassifier((128,), max_iter=50, random_state=0), "predict_proba", 0)
    figures = {"auc": np.mean(linear), "nonlinear_auc": network, "network_seconds": time.perf_counter() - began}
    print(json.dumps({"features": {feature: figures}}))


def run_once(command, feature):
    before = os.times().children_user
    with tempfile.NamedTemporaryFile("r") as printed:
        took = timed("sh", "-c", '"$@" > "$0"', printed.name, *command)
        found = json.load(printed)["features"][feature]
    network = f" ({found['network_seconds']:.1f} in the network)" if "network_seconds" in found else ""
    return {
        "seconds": f"{took.seconds:.1f}{network}",
        "CPU seconds": f"{os.times().children_user - before:.1f}",
        "GiB": f"{took.private_gib:.2f}",
        "AUC": f"{found['auc']:.3f}",
        "non-linear AUC": f"{found['nonlinear_auc']:.3f}",
    }


def compare(name, path, feature):
    return {
        f"{name}, plain": run_once([sys.executable, __file__, "plain", path, feature], feature),
        f"{name}, ours": run_once([*UCAN, "measure", path, "--feature", feature, "--json"], feature),
    }


def real(options):
    table = {}
    for name, feature in REAL.items():
        table |= compare(name, options.data / f"{name}.parquet", feature)
    print(markdown(table))


def made_up(options):
    """128 dimensions, in which 40 classes overlap."""
    rng = np.random.default_rng(0)
    centres = 0.15 * rng.standard_normal((40, 128), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, int(options.rows), FILE_ROWS):
            labels = rng.integers(len(centres), size=min(FILE_ROWS, int(options.rows) - first))
            vectors = centres[labels] + rng.standard_normal((len(labels), 128), np.float32)
            table = pa.table({"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 128), "label": labels})
            pq.write_table(table, f"{folder}/part-{first}.parquet", use_dictionary=False, row_group_size=1 << 16)
        print(markdown(compare(f"{options.rows:,.0f} rows", folder, "label")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    kinds = parser.add_subparsers(required=True)
    (one := kinds.add_parser("real")).set_defaults(act=real)
    one.add_argument("data", type=Path)
    (one := kinds.add_parser("made-up")).set_defaults(act=made_up)
    one.add_argument("--rows", type=float, default=2e6)
    (one := kinds.add_parser("plain")).set_defaults(act=lambda given: plain(given.path, given.feature))
    one.add_argument("path")
    one.add_argument("feature")
    options = parser.parse_args()
    options.act(options)
