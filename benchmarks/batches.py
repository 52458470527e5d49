"""Default `fit` without labels beside harmonypy, on batches of cells.

    python benchmarks/batches.py DATA/cells_covid.parquet [--splits 3] [--rows 1e6]

It needs `pip install harmonypy`. Each split scores 40% of every batch against the largest batch. Harmony cannot map
new rows, so it sees the scored rows, and `auto` is fitted both with and without them. With --rows, the cells are
resampled with noise to that many, and each method fits and maps them all in a process of its own, which is timed.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import batch_methods
import numpy as np
import pandas as pd
import torch
from batch_methods import auto, harmony
from measuring import markdown, timed
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import normalize

import ucan_dist
from ucan_dist.numerics.neighbours import nearest, neighbours_kept


def centred_harmony(vectors, batches):
    """Harmony on unit rows, centred afterwards, which trades neighbours for precision as `auto` does."""
    corrected = harmony(normalize(vectors), batches)
    return corrected - corrected.mean(0)


def same_label_auc(source, source_types, target, target_types, rng):
    """Return the AUC of an MLP that tells the two batches apart, given the same number of each cell type in both."""
    counts = {kind: min((source_types == kind).sum(), (target_types == kind).sum()) for kind in np.unique(source_types)}
    sides = [
        rng.permutation(np.concatenate([rows[types == kind][:count] for kind, count in counts.items()]))
        for rows, types in ((source, source_types), (target, target_types))
    ]
    rows, is_target = np.concatenate(sides), np.repeat([False, True], len(sides[0]))
    rows = (rows - rows.mean(0)) / rows.std(0).mean()
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        probe = MLPClassifier((128,), max_iter=150, random_state=0).fit(rows[::2], is_target[::2])
    return roc_auc_score(is_target[1::2], probe.predict_proba(rows[1::2])[:, 1])


def precision(source, source_types, target, target_types):
    """Return the share of the 10 nearest target cells with the query's type, averaged over the common types."""
    hits = nearest(torch.from_numpy(source), torch.from_numpy(target), 10)[1].numpy()
    by_type = pd.Series((target_types[hits] == source_types[:, None]).mean(1)).groupby(source_types)
    return by_type.mean()[(by_type.size() >= 10) & (pd.Series(target_types).value_counts() >= 10)].mean()


def figures(raw, aligned, types, scored):
    """Yield each source's figures. `scored` has the row numbers of each batch, with the target's first."""
    rng, (target, *sources) = np.random.default_rng(0), scored
    for source in sources:
        rows, target_rows, raw_rows = (
            normalize(x).astype("f4") for x in (aligned[source], aligned[target], raw[source])
        )
        yield {
            "same-label AUC": same_label_auc(rows, types[source], target_rows, types[target], rng),
            "precision": precision(rows, types[source], target_rows, types[target]),
            "neighbours": float(neighbours_kept(torch.from_numpy(raw_rows), torch.from_numpy(rows)).mean()),
        }


def held_out(batches, seed):
    """Return the scored row numbers of each batch, the largest batch's first."""
    rng, (names, counts) = np.random.default_rng(seed), np.unique(batches, return_counts=True)
    scored = [
        rng.permutation(np.flatnonzero(batches == name))[int(0.6 * count) :]
        for name, count in zip(names, counts, strict=True)
    ]
    return [scored[number] for number in np.argsort(-counts, kind="stable")]


def mean_figures(rows):
    return pd.DataFrame(rows).mean().map("{:.3f}".format).to_dict()


def compare_quality(vectors, batches, types, splits):
    methods = {
        "raw": lambda vectors, _: vectors,
        "harmonypy, all rows": harmony,
        "harmonypy on unit rows, centred, all rows": centred_harmony,
        "auto, all rows": auto,
    }
    all_scored, results = [held_out(batches, seed) for seed in range(splits)], {}
    for name, method in methods.items():
        aligned = method(vectors, batches)
        results[name] = [row for scored in all_scored for row in figures(vectors, aligned, types, scored)]
    for scored in all_scored:
        seen = np.setdiff1d(np.arange(len(vectors)), np.concatenate(scored))
        alignment = ucan_dist.fit(vectors[seen], batches[seen], target=batches[scored[0][0]], progress=False)
        aligned = alignment.transform(vectors, batches)
        results.setdefault("auto, without the scored rows", []).extend(figures(vectors, aligned, types, scored))
    return {name: mean_figures(rows) for name, rows in results.items()}


def compare_speed(vectors, batches, types, row_count):
    rng = np.random.default_rng(0)
    picks = rng.integers(len(vectors), size=row_count)
    vectors = vectors[picks] + 0.5 * rng.standard_normal((row_count, vectors.shape[1]), np.float32)
    # A scored row is the only one drawn from its cell, or a probe would learn the cells and not the batches.
    cells, first_draws = np.unique(picks, return_index=True)
    scored, raw, types = held_out(batches[cells], 0), vectors[first_draws], types[cells]
    table, seconds = {"raw": mean_figures(figures(raw, raw, types, scored))}, {}
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "vectors.npy"), vectors)
        np.save(Path(folder, "scored.npy"), first_draws)
        pd.DataFrame({"batch": pd.Categorical(batches)[picks]}).to_parquet(Path(folder, "batches.parquet"))
        del vectors
        for name, method in (("harmonypy", "harmony"), ("auto", "auto")):
            process = timed(sys.executable, batch_methods.__file__, method, folder)
            with np.load(Path(folder, "result.npz")) as result:
                aligned, seconds[name] = result["scored"], float(result["seconds"])
            table[name] = mean_figures(figures(raw, aligned, types, scored)) | {
                "seconds": f"{seconds[name]:.1f}",
                "times": f"{seconds['harmonypy'] / seconds[name]:.1f}",
                "with imports and loading": f"{process.seconds:.1f}",
                "peak GiB": f"{process.private_gib:.2f}",
            }
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cells", help="a Parquet file with the columns vector, domain and cell_type")
    parser.add_argument("--splits", type=int, default=3, help="without --rows")
    parser.add_argument("--rows", type=lambda text: int(float(text)))
    options = parser.parse_args()
    frame = pd.read_parquet(options.cells)
    data = np.stack(frame.vector), frame.domain.to_numpy(str), frame.cell_type.to_numpy(str)
    print(markdown(compare_speed(*data, options.rows) if options.rows else compare_quality(*data, options.splits)))
