"""Made-up customers, who have a taste for some categories and take it with them when they travel."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ucan_dist.demo.cities import CATEGORIES, write_new

CITIES = {"northport": 900, "lakeside": 700, "oldtown": 500}
HOME_VISITS, TRIP_VISITS = 25, 4
MISREPORTED = 0.02


def made_up_events(customers: int = 6_000, seed: int = 0) -> dict[str, pa.Table]:
    """Three tables. `venues` has id, domain, zip and category, which a few misreport. `events` has a year of user,
    item and time. `visits` has those and the next month's trips, whose `split` is test.
    """
    rng = np.random.default_rng(seed)
    cities = np.repeat(np.arange(len(CITIES)), list(CITIES.values()))
    kinds, zips = rng.integers(len(CATEGORIES), size=len(cities)), rng.integers(4, size=len(cities))
    appeal = rng.lognormal(0, 1, len(cities))
    ids = np.array([f"{city}-{number}" for city, rows in CITIES.items() for number in range(rows)])
    reported = np.where(rng.random(len(ids)) < MISREPORTED, rng.permutation(kinds), kinds)
    venues = {
        "id": ids,
        "domain": np.array(list(CITIES))[cities],
        "zip": 10_001 + 10_000 * cities + zips,
        "category": np.array(CATEGORIES)[reported],
    }

    stays = []
    for customer in range(customers):
        taste, home = rng.dirichlet(np.full(len(CATEGORIES), 0.3)) + 0.01, rng.choice(cities)
        away = (home + rng.integers(1, len(CITIES))) % len(CITIES)
        trip = [(away, TRIP_VISITS, rng.random() < 0.5)] if rng.random() < 0.2 else []
        for city, count, later in [(home, HOME_VISITS, False), *trip]:
            chances = (cities == city) * appeal * taste[kinds]
            places = rng.choice(len(ids), count, p=chances / chances.sum())
            days = 365 + rng.integers(31) if later else rng.integers(365, size=count if city == home else 1)
            stays.append(np.stack(np.broadcast_arrays(customer, places, days), 1))
    users, places, days = np.concatenate(stays).T
    visits = pa.table(
        {
            "user": np.char.add("u", users.astype(str)),
            "item": ids[places],
            "time": np.datetime64("2025-01-01") + days,
            "split": np.where(days < 365, "train", "test"),
        }
    ).sort_by("time")
    events = visits.filter(pc.equal(visits["split"], "train")).drop_columns("split")
    return {"events": events, "venues": pa.table(venues), "visits": visits}


def write_events(folder: Path) -> list[Path]:
    paths = []
    for name, table in made_up_events().items():
        pyarrow.csv.write_csv(table, sink := pa.BufferOutputStream())
        paths.append(write_new(folder / f"{name}.csv", sink.getvalue()))
    return paths
