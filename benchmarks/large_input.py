"""Made-up input of any size. Domains are mixed within every file, which is the harder case.

python benchmarks/large_input.py FOLDER --rows 2e6 [--dimension 128] [--domains 20] [--files N] [--skew 0]
    [--space rotated|shared]
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

CATEGORIES = 50
TOPICS = 2_000
CLUSTERS = 300
DIRECTIONS = 24
FILE_ROWS = 100_000


def rotated_space(dimension, domains):
    """A row is its category's point, plus a topic's, plus noise, with variance falling off as in word2vec.

    Each domain permutes and flips the axes, which is a rotation, and adds its own offset.
    """
    world = np.random.default_rng(0)
    scale = (np.arange(1, dimension + 1) ** -0.5).astype(np.float32)
    topics = world.normal(size=(CATEGORIES, dimension))[np.arange(TOPICS) % CATEGORIES]
    topics = (topics + 0.8 * world.normal(size=topics.shape)).astype(np.float32)
    axes = np.argsort(world.random((domains, dimension)))
    signs = world.choice(np.float32([-1, 1]), (domains, dimension))
    offsets = (world.normal(size=(domains, dimension)) * 1.5 * np.sqrt(np.mean(scale**2))).astype(np.float32)

    def draw(rng, homes):
        topic = rng.integers(TOPICS, size=len(homes))
        vectors = (topics[topic] + 0.6 * rng.standard_normal((len(homes), dimension), np.float32)) * scale
        for home in np.unique(homes):
            some = np.flatnonzero(homes == home)
            vectors[some] = vectors[some][:, axes[home]] * signs[home] + offsets[home]
        return vectors, topic % CATEGORIES

    return draw


def shared_space(dimension, domains):
    """All domains have the same 300 overlapping clusters, which lie in 24 directions. Noise lies in every direction.

    A domain only adds its own offset, as the cities of one embedding model do.
    """
    world = np.random.default_rng(0)
    directions = np.linalg.qr(world.normal(size=(dimension, min(DIRECTIONS, dimension))))[0].T.astype(np.float32)
    centres = world.normal(size=(CLUSTERS, len(directions))).astype(np.float32)
    offsets = (0.3 * world.normal(size=(domains, dimension))).astype(np.float32)

    def draw(rng, homes):
        cluster = rng.integers(CLUSTERS, size=len(homes))
        points = centres[cluster] + 0.8 * rng.standard_normal((len(homes), len(directions)), np.float32)
        noise = 0.15 * rng.standard_normal((len(homes), dimension), np.float32)
        return points @ directions + noise + offsets[homes], cluster % CATEGORIES

    return draw


SPACES = {"rotated": rotated_space, "shared": shared_space}


def write_input(
    folder, rows, dimension=128, domains=20, files=None, skew=0.0, space="rotated", only=None, seed=0, dtype="float32"
):
    """Write rows of one of the `SPACES`, with domain sizes that fall off as rank^-skew.

    `only` names the files to write, and `seed` changes their rows and not the domains.
    """
    draw = SPACES[space](dimension, domains)
    shares = np.arange(1.0, domains + 1) ** -skew
    names = pa.array([f"city-{number}" for number in range(domains)])
    cuts = np.linspace(0, rows, (files or -(-rows // FILE_ROWS)) + 1).astype(int)

    def block(rng, first, last):
        homes = rng.choice(domains, last - first, p=shares / shares.sum())
        vectors, categories = draw(rng, homes)
        ids = pc.binary_join_element_wise("merchant", pa.array(np.arange(first, last)).cast(pa.string()), "-")
        vector = pa.FixedSizeListArray.from_arrays(vectors.ravel().astype(dtype, copy=False), dimension)
        return pa.table({"id": ids, "domain": names.take(homes), "vector": vector, "category": categories})

    def write(number):
        rng, end = np.random.default_rng([seed, number]), cuts[number + 1]
        blocks = (block(rng, first, min(first + FILE_ROWS, end)) for first in range(cuts[number], end, FILE_ROWS))
        table = next(blocks)
        path = Path(folder) / f"part-{number:05d}.parquet"
        with pq.ParquetWriter(path, table.schema, use_dictionary=["domain"], compression="none") as writer:
            writer.write_table(table)
            for table in blocks:
                writer.write_table(table)

    Path(folder).mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write, range(len(cuts) - 1) if only is None else only))


def add_shape_options(parser):
    parser.add_argument("--rows", type=lambda text: int(float(text)), default=2_000_000)
    parser.add_argument("--dimension", type=int, default=128)
    parser.add_argument("--domains", type=int, default=20)
    parser.add_argument("--files", type=int)
    parser.add_argument("--skew", type=float, default=0)
    parser.add_argument("--space", choices=SPACES, default="rotated")


def shape(options):
    return {name: getattr(options, name) for name in ("rows", "dimension", "domains", "files", "skew", "space")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    add_shape_options(parser)
    options = parser.parse_args()
    write_input(options.folder, **shape(options))
