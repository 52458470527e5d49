"""Requests as calls on a release. Each function takes requests that are alike, and gives the JSON for each."""

from collections.abc import Hashable, Sequence
from typing import Any

import pyarrow as pa
from pydantic_core import to_json

from ucan_dist.release import Release
from ucan_dist.serve.bodies import Blended, Body, Recommend, RecommendBatch, Search, SearchBatch, Transform

SMALL = 256
"""A query with a larger k or history is not batched, so that it holds up no other."""


def likeness(body: Body) -> Hashable | None:
    """Equal for requests that one call can answer. None for one that is a large job by itself."""
    if isinstance(body, Search) and body.k <= SMALL:
        return body.id is None, body.k, repr(body.where), body.domain
    if isinstance(body, Recommend) and max(body.k, len(body.ids)) <= SMALL:
        return body.k, repr(body.where), body.domain, body.taste, body.skip_unknown, body.weights is None
    return None


def search(release: Release, bodies: Sequence[Search]) -> list[bytes]:
    first, within = bodies[0], [body.within for body in bodies]
    queries = [body.vector if first.id is None else body.id for body in bodies]
    table = _searched(release, first, first.id is None, queries, within)
    return [_json(release, hits=hits) for hits in _hits(table, within)]


def search_batch(release: Release, bodies: Sequence[SearchBatch]) -> list[bytes]:
    (body,) = bodies
    queries: list[Any] = body.ids or body.vectors or []
    within = [body.within] * len(queries)
    return [_json(release, hits=_hits(_searched(release, body, body.ids is None, queries, within), within))]


def recommend(release: Release, bodies: Sequence[Recommend]) -> list[bytes]:
    within = [body.within for body in bodies]
    weights = None if bodies[0].weights is None else [body.weights for body in bodies]
    table = _recommended(release, bodies[0], [body.ids for body in bodies], weights, within)
    return [_json(release, hits=hits) for hits in _hits(table, within)]


def recommend_batch(release: Release, bodies: Sequence[RecommendBatch]) -> list[bytes]:
    (body,) = bodies
    within = [body.within] * len(body.histories)
    return [_json(release, hits=_hits(_recommended(release, body, body.histories, body.weights, within), within))]


def transform(release: Release, bodies: Sequence[Transform]) -> list[bytes]:
    (body,) = bodies
    return [_json(release, vectors=release.alignment.transform(body.vectors, body.domains).tolist())]


def _searched(release: Release, body: Any, by_vector: bool, queries: list[Any], within: list[str]) -> pa.Table:
    if by_vector:
        return release.search_vectors(queries, body.domain, within, body.k, body.where)
    return release.search_many(queries, within, body.k, body.where, body.domain)


def _recommended(release: Release, body: Blended, histories: list[Any], weights: Any, within: list[str]) -> pa.Table:
    return release.recommend_many(
        histories,
        within,
        body.k,
        body.where,
        body.domain,
        weights=weights,
        taste=body.taste,
        skip_unknown=body.skip_unknown,
    )


def _hits(table: pa.Table, within: Sequence[str]) -> list[list[dict[str, Any]]]:
    hits: list[list[dict[str, Any]]] = [[] for _ in within]
    for query, id, score in zip(*(table[name].to_numpy().tolist() for name in ("query", "id", "score")), strict=True):
        hits[query].append({"id": id, "domain": within[query], "score": score})
    return hits


def _json(release: Release, **fields: Any) -> bytes:
    return to_json({**fields, "release": release.name})
