"""Turns parsed requests into calls on a release, and the results into JSON.

Every handler takes a release and a list of requests, and returns one response body for each request. `search` and
`recommend` get requests with the same `batch_key`, and answer them in one call. The others always get a single request.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from pydantic_core import to_json

from ucan_dist.release.query.answer import Answer, FailedAlignmentWarning
from ucan_dist.release.query.opened import Release
from ucan_dist.serve.schemas import (
    RecommendBatchRequest,
    RecommendOptions,
    RecommendRequest,
    RequestBody,
    SearchBatchRequest,
    SearchRequest,
    TransformRequest,
)

MAX_BATCHED_SIZE = 256
"""A query with a larger k or a longer history is answered alone, since it would delay every other in its batch."""


def batch_key(request: RequestBody) -> Hashable | None:
    """Return a key that is equal for requests that one call can answer, or None for a large request, which runs alone.

    The key holds every field that a call on the release takes once for all of its queries.
    """
    if isinstance(request, SearchRequest) and request.k <= MAX_BATCHED_SIZE:
        return request.id is None, request.k, repr(request.where), request.domain, request.vector_release
    if isinstance(request, RecommendRequest) and max(request.k, len(request.ids)) <= MAX_BATCHED_SIZE:
        is_unweighted = request.weights is None
        return request.k, repr(request.where), request.domain, request.taste, request.skip_unknown, is_unweighted
    return None


def search(release: Release, requests: Sequence[SearchRequest]) -> list[bytes]:
    """Answer single searches, which are either all by id or all by vector."""
    options, within = requests[0], [request.within for request in requests]
    by_vector = options.id is None
    queries = [request.vector if by_vector else request.id for request in requests]
    return _response_per_query(release, _run_search(release, options, by_vector, queries, within), within)


def search_batch(release: Release, requests: Sequence[SearchBatchRequest]) -> list[bytes]:
    """Answer one request that holds many ids or vectors."""
    (request,) = requests
    queries: list[Any] = request.ids or request.vectors or []
    within = [request.within] * len(queries)
    answer = _run_search(release, request, request.ids is None, queries, within)
    return [_response(release, answer.warnings(), hits=_hits_per_query(answer, within))]


def recommend(release: Release, requests: Sequence[RecommendRequest]) -> list[bytes]:
    """Answer requests that each hold one history."""
    options, within = requests[0], [request.within for request in requests]
    weights = None if options.weights is None else [request.weights for request in requests]
    answer = _run_recommend(release, options, [request.ids for request in requests], weights, within)
    return _response_per_query(release, answer, within)


def recommend_batch(release: Release, requests: Sequence[RecommendBatchRequest]) -> list[bytes]:
    """Answer one request that holds many histories."""
    (request,) = requests
    within = [request.within] * len(request.histories)
    answer = _run_recommend(release, request, request.histories, request.weights, within)
    return [_response(release, answer.warnings(), hits=_hits_per_query(answer, within))]


def transform(release: Release, requests: Sequence[TransformRequest]) -> list[bytes]:
    """Answer one request to align raw vectors."""
    (request,) = requests
    vectors = release.align_vectors(request.vectors, request.domains, request.vector_release).tolist()
    domains = [request.domains] if isinstance(request.domains, str) else request.domains
    return [_response(release, release.warnings_for(domains), vectors=vectors)]


def _run_search(release: Release, options: Any, by_vector: bool, queries: list[Any], within: list[str]) -> Answer:
    """Search for `queries[i]` in the domain `within[i]`, with the k, filters and domain of the request `options`."""
    if by_vector:
        return release.answer_vectors(queries, options.domain, within, options.k, options.where, options.vector_release)
    return release.answer_ids(queries, within, options.k, options.where, options.domain)


def _run_recommend(
    release: Release, options: RecommendOptions, histories: list[Any], weights: Any, within: list[str]
) -> Answer:
    return release.answer_histories(
        histories, within, options.k, options.where, options.domain, weights, options.taste, options.skip_unknown
    )


def _response_per_query(release: Release, answer: Answer, within: Sequence[str]) -> list[bytes]:
    """Return a response for each query, with the warnings of that query alone."""
    hits_per_query = _hits_per_query(answer, within)
    return [_response(release, answer.warnings(query), hits=hits) for query, hits in enumerate(hits_per_query)]


def _hits_per_query(answer: Answer, within: Sequence[str]) -> list[list[dict[str, Any]]]:
    """Regroup an answer, which has one row for each hit, into a list of hits for each query."""
    hits: list[list[dict[str, Any]]] = [[] for _ in within]
    ids = answer.id.to_numpy(zero_copy_only=False).tolist()
    for query, id, score in zip(answer.query.tolist(), ids, answer.score.tolist(), strict=True):
        hits[query].append({"id": id, "domain": within[query], "score": score})
    return hits


def _response(release: Release, warnings: Sequence[FailedAlignmentWarning], **fields: Any) -> bytes:
    """Return a response's JSON: `fields`, the warnings if there are any, and the release's name and space."""
    if warnings:
        fields["warnings"] = [{"domain": warning.domain, "message": str(warning)} for warning in warnings]
    return to_json({**fields, "space": release.space, "release": release.name})
