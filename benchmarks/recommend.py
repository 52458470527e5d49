"""Recommendations on held-out trips, by alpha and against muse (the paper's Table IX), and their speed.

python benchmarks/recommend.py quality DATA    about 10 minutes
python benchmarks/recommend.py speed FOLDER    about 2 minutes
"""

import argparse
import math
from itertools import cycle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import UCAN, best_of, markdown, timed

import ucan_dist
from ucan_dist.apps.recommend.back_test import fit_and_test
from ucan_dist.apps.recommend.catalogue import MAX_CANDIDATES, gather_catalogue
from ucan_dist.apps.recommend.trips import find_trips, rows_visited
from ucan_dist.apps.recommend.visits import VisitsTable
from ucan_dist.config import VisitColumns
from ucan_dist.data.arrays import as_matrix, unit_rows
from ucan_dist.data.arrow_vectors import vector_matrix
from ucan_dist.data.keys import row_keys
from ucan_dist.demo import made_up_cities

MAPS = {
    "raw": None,
    "muse": {"method": "muse"},
    "default": {},
    **{f"alpha {alpha:g}": {"alpha": alpha} for alpha in (0.3, 3, 30, math.inf)},
    "no labels": {"use_labels": False},
}


def quality(data):
    """Print hit@15 on the held-out trips of each data set, for each map."""
    for name in ("venues_yelp", "venues_foursquare_us"):
        venues = pq.read_table(data / f"{name}.parquet").combine_chunks()
        raw, homes = as_matrix(venues["vector"].to_numpy()), venues["domain"].chunk(0).cast(pa.string())
        ids, domains = venues["id"].chunk(0).cast(pa.string()), sorted(set(homes.to_pylist()))
        visits = VisitsTable(str(data / f"{name}_visits.parquet"), VisitColumns()).read()
        weighed = pa.table({"id": ids, "domain": homes, "weight": venues["n_users"]})
        rows = gather_catalogue([weighed], visits.id, domains, MAX_CANDIDATES)
        trips = find_trips(visits, rows_visited(visits, rows, domains), rows, domains, raw.shape[1])
        keys, table = row_keys(ids, homes), {}
        order = keys.argsort()[np.searchsorted(np.sort(keys), trips.rows.key)]
        for label, settings in MAPS.items():
            vectors = unit_rows(raw)
            if settings is not None:
                alignment = ucan_dist.fit(raw, homes, {"category": venues["category"]}, venues["n_users"], **settings)
                vectors = alignment.transform(raw, homes)
            rates = fit_and_test(trips, unit_rows(raw)[order], vectors[order], domains)[1]["hit_rates"]
            figures = {"taste alone": rates.aligned, "default blend": rates.default, "fitted blend": rates.fitted}
            table[label] = {column: f"{value:.3f}" for column, value in figures.items()}
        print(f"{name}: {trips.test.sum():,} trips, popularity {rates.popularity:.3f}, error {rates.gain_error:.3f}")
        print(markdown(table), end="\n\n", flush=True)


def speed(folder, rows):
    """Time `recommend` against NumPy, which scores every row of the domain with all vectors already in memory."""
    rng, source, output = np.random.default_rng(0), folder / f"recommend-{rows}.parquet", folder / f"recommend-{rows}"
    if not source.exists():
        folder.mkdir(parents=True, exist_ok=True)
        cities = made_up_cities({"away": rows, "home": 5_000}, 128)
        cities = cities.append_column("n", pa.array(np.ceil(5 * rng.pareto(1.2, len(cities)))))
        pq.write_table(cities.append_column("zip", pa.array(rng.integers(100, size=len(cities)))), source)
    settings = {"columns": {"weight": "n"}, "keep": "category", "filters": "zip", "align": {"steps": 0}}
    release = ucan_dist.run(ucan_dist.Config(input=source, output=output, **settings))
    away, home = (pq.read_table(release.report.aligned, filters=[("domain", "=", name)]) for name in ("away", "home"))
    vectors, priors = vector_matrix(away["vector"]), np.log(away["n"].to_numpy()).astype(np.float32)
    picks, zips = rng.integers(len(home), size=(200, 20)), away["zip"].to_numpy()
    histories = [home["id"].take(rows).to_pylist() for rows in picks]
    tastes, table = unit_rows(vector_matrix(home["vector"])[picks].sum(1)), {}

    def plain(queries, taste, zip_code):
        among = slice(None) if zip_code is None else np.flatnonzero(zips == zip_code)
        best = np.argpartition(-(taste * queries @ vectors[among].T + priors[among]), 15, axis=1)[:, :15]
        return best if zip_code is None else among[best]

    cases = {
        "default": (0.5, [None]),
        "taste 3": (3, [None]),
        "one zip code": (0.5, [7]),
        "any zip": (0.5, range(1, 100)),
    }
    for label, (taste, zip_codes) in cases.items():  # A batch has one filter, and single queries take turns with them.
        calls = [{"within": "away", "taste": taste, "where": code and {"zip": code}} for code in zip_codes]
        hits = np.reshape(release.recommend_many(histories, **calls[0])["id"].to_pylist(), (-1, 15, 1))
        truth = np.reshape(away["id"].take(plain(tastes, taste, zip_codes[0]).ravel()).to_pylist(), (-1, 1, 15))
        ways = {
            "NumPy, one": lambda t=taste, z=zip_codes: [plain(q[None], t, code) for q, code in zip(tastes, cycle(z))],
            "ours, one": lambda calls=calls: [release.recommend(h, **call) for h, call in zip(histories, cycle(calls))],
            "NumPy, batch": lambda t=taste, z=zip_codes: plain(tastes, t, z[0]),
            "ours, batch": lambda calls=calls: release.recommend_many(histories, **calls[0]),
        }
        seconds = [best_of(2 if zip_codes[0] is None else 7, run) / len(picks) for run in ways.values()]
        table[label] = {way: f"{1e3 * time:.3f} ms" for way, time in zip(ways, seconds, strict=True)}
        table[label]["ours over NumPy"] = f"{seconds[1] / seconds[0]:.2f}, {seconds[3] / seconds[2]:.2f}"
        table[label]["recall"] = f"{(hits == truth).any(2).mean():.3f}"
    print(markdown(table))
    print(f"ucan recommend: {timed(*UCAN, 'recommend', output, *histories[0], '--within', 'away').seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["quality", "speed"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=float, default=1e6)
    options = parser.parse_args()
    if options.part == "quality":
        quality(options.folder)
    else:
        speed(options.folder, int(options.rows))
