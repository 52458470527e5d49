"""Makes up venue embeddings for `ucan demo`: the cities have the same categories, but each has its own space."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ucan_dist.data.arrow_vectors import vector_column, vector_matrix
from ucan_dist.errors import InputError
from ucan_dist.progress import Progress
from ucan_dist.release.query.opened import Release
from ucan_dist.storage.folder import Folder
from ucan_dist.terminal import table

CITIES = {"northport": 3_000, "lakeside": 2_400, "oldtown": 1_800, "sunvale": 1_200}
"""The number of venues in each city."""
CATEGORIES = (
    "bakery",
    "bar",
    "bookshop",
    "cafe",
    "cinema",
    "florist",
    "gym",
    "museum",
    "pharmacy",
    "pizzeria",
    "sushi",
    "tailor",
)
HIDING = ("align.max_domain_auc=0.7", "align.steps=400")
"""A rotation is enough to search across these cities, but only training hides their warp from a non-linear classifier.
In 32 dimensions, 400 steps meet the bound in every city, and 200 do not."""


def demo_settings(assignments: Sequence[str]) -> list[str]:
    """Return the user's `KEY=VALUE` assignments, after those of `HIDING` unless any of them is for `align`."""
    if any(assignment.strip().startswith("align") for assignment in assignments):
        return list(assignments)
    Progress().note(f"The demo also hides each venue's city, which takes training: {', '.join(HIDING)}")
    return [*HIDING, *assignments]


def made_up_cities(sizes: dict[str, int] = CITIES, dimension: int = 32, seed: int = 0) -> pa.Table:
    """Return a table with the columns `id`, `domain`, `vector` and `category`, and `sizes[city]` rows for each city.

    A venue is its category's centre plus noise. Each city has its own mix of categories, and applies its own
    non-linear warp, rotation and offset, much as separately trained embeddings do. The scales of these are arbitrary,
    but the figures in the docs depend on them.
    """
    rng, tables = np.random.default_rng(seed), []
    centres = rng.normal(size=(len(CATEGORIES), dimension))
    for city, rows in sizes.items():
        categories = rng.choice(len(CATEGORIES), rows, p=rng.dirichlet(np.full(len(CATEGORIES), 8)))
        points = centres[categories] + 0.7 * rng.normal(size=(rows, dimension))
        warp_in, warp_out = rng.normal(size=(2, dimension, dimension)) / dimension**0.5
        points += 0.9 * np.tanh(1.5 * points @ warp_in) @ warp_out
        rotation = np.linalg.qr(rng.normal(size=(dimension, dimension)))[0]
        vectors = (points @ rotation + 1.2 * rng.normal(size=dimension)).astype(np.float32)
        ids = [f"{city}-{number}" for number in range(rows)]
        tables.append(
            pa.table(
                {
                    "id": ids,
                    "domain": [city] * rows,
                    "vector": vector_column(vectors),
                    "category": np.array(CATEGORIES)[categories],
                }
            )
        )
    return pa.concat_tables(tables)


def write_cities(folder: Path) -> Path:
    """Write the default cities as a Parquet file in `folder`, and return its path."""
    sink = pa.BufferOutputStream()
    pq.write_table(made_up_cities(), sink)
    return write_new(folder / "made-up-cities.parquet", sink.getvalue())


def write_new(path: Path, data: pa.Buffer) -> Path:
    """Write `data` to `path` and return the path, or raise `InputError` if a different file is there.

    An identical file is left untouched, so that a second demo sees unchanged input and has nothing to do.
    """
    if not path.exists():
        Folder.at(str(path.parent)).write(path.name, data)
    elif path.read_bytes() != data.to_pybytes():
        raise InputError(f"{path} exists, and is not what the demo writes. Give the demo another folder.")
    return path


def show_search(release: Release, output: str, query: str = "lakeside-0", within: str = "oldtown", k: int = 5) -> str:
    """Return text that compares the `k` nearest venues to `query` in another city, before and after alignment."""
    cities = made_up_cities()
    ids, vectors = cities["id"].to_pylist(), vector_matrix(cities["vector"])
    category = dict(zip(ids, cities["category"].to_pylist(), strict=True))
    cosines = vectors @ vectors[ids.index(query)] / np.linalg.norm(vectors, axis=1)
    raw_ids = [ids[row] for row in np.argsort(-cosines) if ids[row].startswith(within)][:k]
    rows = [
        [raw_id, category[raw_id], hit.id, category[hit.id]]
        for raw_id, hit in zip(raw_ids, release.search(query, within, k), strict=True)
    ]
    return (
        f"Like {query} ({category[query]}), but in {within}:\n\n{table(['raw', '', 'aligned', ''], rows)}\n\n"
        f"Try another: ucan search {shlex.quote(output)} sunvale-7 --within northport"
    )
