"""The two releases that the running services follow. They are built without Ray, whose runs have tests of their own."""

import numpy as np
import pyarrow as pa
from built_release import built_release

from ucan_dist.align.model import Alignment, DomainMap
from ucan_dist.data.arrow_vectors import vector_matrix
from ucan_dist.demo import made_up_cities
from ucan_dist.records import DomainReport

SIZES = {"big": 6000, "chicago": 900, "tiny": 3}
WIDTH = 24


def cities(seed):
    table = made_up_cities(SIZES, WIDTH, seed)
    visits = np.random.default_rng(seed).integers(1, 50, len(table))
    table = table.append_column("note", pa.array([f"note {row}" for row in range(len(table))]))
    return table.append_column("zip", pa.array(np.arange(len(table)) % 50)).append_column("visits", pa.array(visits))


def publish_cities(folder, seed):
    """Publish a release in a space of its own, with several shards in one domain, and return its name."""
    table, rng = cities(seed), np.random.default_rng(seed)

    def draw(*shape):
        return rng.normal(size=shape).astype(np.float32) / WIDTH**0.5

    maps = {
        domain: DomainMap(draw(WIDTH, WIDTH), draw(WIDTH), (draw(WIDTH, 8), draw(1, 8), draw(8, WIDTH), draw(1, WIDTH)))
        for domain in SIZES
    }
    reports = dict.fromkeys(SIZES, DomainReport(rows=1, verdict="verified", reason="", start=""))
    alignment = Alignment("auto", "big", maps, reports)
    vectors = alignment.transform(vector_matrix(table["vector"]), table["domain"])
    stored = table.select(["id", "domain", "note", "zip", "visits"])
    options = {"display": ["note"], "weight": "visits", "shard_rows": 2500, "exact_rows": 1000}
    return built_release(folder, stored, vectors, alignment=alignment, **options).name
