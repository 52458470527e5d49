"""Turns parsed requests into calls on a release, and the results into JSON.

Every handler takes a release and a list of requests, and returns one response body for each request. `search` and
`recommend` get requests with the same `batch_key`, and answer them in one call. The others always get a single request.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from pydantic_core import to_json

from ucan_dist.release.query.answer import Answer, FailedAlignmentWarning
from ucan_dist.release.query.fields import json_table
from ucan_dist.release.query.opened import Release
from ucan_dist.release.query.spec import BatchExclude, BatchWithin, QuerySpec
from ucan_dist.serve.schemas import (
    GetRequest,
    QueryOptions,
    RecommendBatchRequest,
    RecommendRequest,
    RequestBody,
    SearchBatchRequest,
    SearchRequest,
    TransformRequest,
)

MAX_BATCHED_SIZE = 256
"""A query with a larger k, or with a longer history or list of excluded ids, is answered alone, since it would delay
every other in its batch."""
MAX_BATCHED_DOMAINS = 32
"""The same holds for a query that names more domains than this. One that searches them all shares a batch only with
others that do."""


def batch_key(request: RequestBody) -> Hashable | None:
    """Return a key that is equal for requests that one call can answer, or None for a large request, which runs alone.

    The key holds every field that a call on the release takes once for all of its queries.
    """
    if not isinstance(request, SearchRequest | RecommendRequest):
        return None
    if isinstance(request.within, frozenset) and len(request.within) > MAX_BATCHED_DOMAINS:
        return None
    size = max(request.k, len(request.exclude or ()))
    key = request.k, repr(request.where), request.domain, repr(request.fields), request.within is None
    if isinstance(request, SearchRequest):
        return (key, request.id is None, request.vector_release) if size <= MAX_BATCHED_SIZE else None
    is_small = max(size, len(request.ids)) <= MAX_BATCHED_SIZE
    return (key, request.taste, request.skip_unknown, request.weights is None) if is_small else None


def search(release: Release, requests: Sequence[SearchRequest]) -> list[bytes]:
    """Answer single searches, which are either all by id or all by vector."""
    spec, first = _spec_of_singles(requests), requests[0]
    queries: list[Any] = [request.vector if first.id is None else request.id for request in requests]
    if first.id is None:
        return _response_per_query(release, release.answer_vectors(queries, spec, first.vector_release))
    return _response_per_query(release, release.answer_ids(queries, spec))


def search_batch(release: Release, requests: Sequence[SearchBatchRequest]) -> list[bytes]:
    """Answer one request that holds many ids or vectors."""
    (request,) = requests
    spec = _spec(request, request.within, request.exclude)
    if request.ids is None:
        return [_batch_response(release, release.answer_vectors(request.vectors or [], spec, request.vector_release))]
    return [_batch_response(release, release.answer_ids(request.ids, spec))]


def recommend(release: Release, requests: Sequence[RecommendRequest]) -> list[bytes]:
    """Answer requests that each hold one history."""
    histories, first = [request.ids for request in requests], requests[0]
    weights = None if first.weights is None else [request.weights or [] for request in requests]
    return _response_per_query(
        release, release.answer_histories(histories, _spec_of_singles(requests), weights, first.taste)
    )


def recommend_batch(release: Release, requests: Sequence[RecommendBatchRequest]) -> list[bytes]:
    """Answer one request that holds many histories."""
    (request,) = requests
    spec = _spec(request, request.within, request.exclude)
    answer = release.answer_histories(request.histories, spec, request.weights, request.taste, request.skip_unknown)
    return [_batch_response(release, answer)]


def get(release: Release, requests: Sequence[GetRequest]) -> list[bytes]:
    """Answer one request for rows by their ids."""
    (request,) = requests
    rows = json_table(release.answer_get(request.ids, request.domain, request.fields, request.skip_unknown))
    return [_response(release, release.warnings_for(row["domain"] for row in rows), rows=rows)]


def transform(release: Release, requests: Sequence[TransformRequest]) -> list[bytes]:
    """Answer one request to align raw vectors."""
    (request,) = requests
    vectors = release.align_vectors(request.vectors, request.domains, request.vector_release).tolist()
    domains = [request.domains] if isinstance(request.domains, str) else request.domains
    return [_response(release, release.warnings_for(domains), vectors=vectors)]


def _spec(request: QueryOptions, within: BatchWithin, exclude: BatchExclude) -> QuerySpec:
    skip_unknown = getattr(request, "skip_unknown", False)
    return QuerySpec(within, request.k, request.where, request.domain, request.fields, exclude, skip_unknown)


def _spec_of_singles(requests: Sequence[SearchRequest | RecommendRequest]) -> QuerySpec:
    """Return the arguments of one call that answers all these requests, which have the same `batch_key`."""
    exclude = [request.exclude or () for request in requests] if any(request.exclude for request in requests) else None
    return _spec(requests[0], [request.within for request in requests], exclude)


def _response_per_query(release: Release, answer: Answer) -> list[bytes]:
    """Return a response for each query, with the warnings of that query alone."""
    return [_response(release, answer.warnings(query), hits=hits) for query, hits in enumerate(answer.json_hits())]


def _batch_response(release: Release, answer: Answer) -> bytes:
    skipped = {"skipped": answer.skipped.tolist()} if len(answer.skipped) else {}
    return _response(release, answer.warnings(), hits=answer.json_hits(), **skipped)


def _response(release: Release, warnings: Sequence[FailedAlignmentWarning], **fields: Any) -> bytes:
    """Return a response's JSON: `fields`, the warnings if there are any, and the release's name and space."""
    if warnings:
        fields["warnings"] = [{"domain": warning.domain, "message": str(warning)} for warning in warnings]
    return to_json({**fields, "space": release.space, "release": release.name})
