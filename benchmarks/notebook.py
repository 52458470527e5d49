"""What the notebook's tools cost on top of `fit` and `transform`, and what saving and showing an alignment cost.

    python benchmarks/notebook.py [--sizes 2000x32x3 1000000x50x20 20000x768x5]

A size is rows x dimensions x domains, of made-up vectors with labels. The fit only centres the domains, which is its
least cost, so that any time that a wrapper adds stands out. Times are CPU seconds, the best of the repeats.
"""

import argparse
import tempfile
import time
import warnings

import anndata
import numpy as np
import pandas as pd
from measuring import markdown

import ucan_dist

SETTINGS = {"method": "centre", "sample_rows": 1_000, "progress": False}


def cpu_seconds(action, repeats):
    times = []
    for _ in range(repeats):
        began = time.process_time()
        action()
        times.append(time.process_time() - began)
    return min(times)


def measure(rows, dimension, domain_count, repeats):
    rng = np.random.default_rng(0)
    codes, labels = rng.integers(domain_count, size=rows), rng.integers(12, size=rows)
    vectors = rng.standard_normal((rows, dimension), np.float32)
    vectors += rng.standard_normal((domain_count, dimension), np.float32)[codes]
    vectors += rng.standard_normal((12, dimension), np.float32)[labels]
    domains = pd.Categorical.from_codes(codes, [f"batch {number}" for number in range(domain_count)])
    obs = pd.DataFrame({"batch": domains, "label": labels}, np.arange(rows).astype(str))
    adata = anndata.AnnData(obs=obs, obsm={"X_pca": vectors})

    def fit():
        return ucan_dist.fit(vectors, domains, {"label": labels}, **SETTINGS)

    alignment = fit()
    with tempfile.TemporaryDirectory() as folder:
        actions = {
            "`fit` and `transform`": lambda: fit().transform(vectors, domains),
            "`Aligner`": lambda: ucan_dist.Aligner(**SETTINGS).fit_transform(vectors, labels, domains),
            "`integrate`": lambda: ucan_dist.integrate(adata, keep="label", **SETTINGS),
            "`save`": lambda: alignment.save(folder),
            "`load`": lambda: ucan_dist.Alignment.load(folder),
            "`summary`": alignment.summary,
            "Showing it": alignment._repr_html_,
        }
        figures = {name: f"{cpu_seconds(action, repeats):.3f}" for name, action in actions.items()}
    return figures | {"HTML, kB": f"{len(alignment._repr_html_()) / 1e3:.0f}"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", default=["2000x32x3", "1000000x50x20", "20000x768x5"])
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ucan_dist.FailedAlignmentWarning)
    print(markdown({size: measure(*map(int, size.split("x")), options.repeats) for size in options.sizes}))
