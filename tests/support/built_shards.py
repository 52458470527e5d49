"""Builds and searches shards without Ray."""

import numpy as np
import pyarrow as pa
import torch

from ucan_dist.config import Index
from ucan_dist.index.build import build_shard
from ucan_dist.index.search import OpenShard
from ucan_dist.index.shard_set import RankRequest, rank_rows


def clustered(rng, rows, dimension=16, spread=0.5):
    centres = np.random.default_rng(0).normal(size=(30, dimension))
    vectors = centres[rng.integers(30, size=rows)] + spread * rng.normal(size=(rows, dimension))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def open_shard(folder, name, vectors, calibration_queries, columns, gone=(), csls=False, **settings):
    (folder / "shards").mkdir(parents=True, exist_ok=True)
    table = pa.table({"id": np.arange(len(vectors)).astype(str), "domain": ["d"] * len(vectors)} | columns)
    shard, files = build_shard(name, table, vectors, calibration_queries, Index(**settings), csls)
    for file, data in files.items():
        (folder / file).write_bytes(data)
    return OpenShard(shard.model_copy(update={"gone": list(gone)}), lambda file: str(folder / file))


def open_shards(folder, vectors, calibration_queries, cuts=(), gone=(), **settings):
    """Row i has the id "i" and the zip i % 1000. `gone` applies to the first shard."""
    shards = []
    for number, rows in enumerate(np.split(np.arange(len(vectors)), cuts)):
        columns, masked = {"id": rows.astype(str), "zip": rows % 1000, "odd": rows % 2}, () if number else gone
        shards.append(open_shard(folder, str(number), vectors[rows], calibration_queries, columns, masked, **settings))
    return shards


def search(shards, queries, k, where=None):
    scores, ids, *_ = rank_rows({"d": shards}, RankRequest(["d"], queries, k, where or {}))
    return scores, np.array(ids.to_pylist(), int).reshape(scores.shape)


def recall(found, scores):
    truth = torch.from_numpy(scores).topk(found.shape[1]).indices.numpy()
    return np.mean([len(np.intersect1d(hits, best)) for hits, best in zip(found, truth, strict=True)]) / found.shape[1]
