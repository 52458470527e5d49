"""The two methods that batches.py compares. As a script it runs one, in a process that loads nothing of the other."""

import importlib
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd


def harmony(vectors, batches):
    import harmonypy

    corrected = harmonypy.run_harmony(vectors, pd.DataFrame({"batch": batches}), "batch", verbose=False).Z_corr
    return corrected if len(corrected) == len(vectors) else corrected.T


def auto(vectors, batches):
    import ucan_dist

    return ucan_dist.fit(vectors, batches, progress=False).transform(vectors, batches)


def main(name, folder):
    """Align the cells in `folder`, and save the scored rows and the seconds taken, which leave out imports."""
    method, module = {"harmony": (harmony, "harmonypy"), "auto": (auto, "ucan_dist.in_memory")}[name]
    importlib.import_module(module)
    vectors, batches = np.load(folder / "vectors.npy"), pd.read_parquet(folder / "batches.parquet").batch
    began = time.perf_counter()
    aligned = method(vectors, batches)
    seconds = time.perf_counter() - began
    np.savez(folder / "result.npz", scored=aligned[np.load(folder / "scored.npy")], seconds=seconds)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
