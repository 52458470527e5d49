"""Exact search of a shard's rows for a few hundred queries, against which the shard's recall is measured."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ucan_dist.device import fast_dtype, host_tensor, plain_torch
from ucan_dist.index.products import GPU_SPEEDUP, Offload, blocks_of, on_device
from ucan_dist.numerics.neighbours import block_rows, inner_products, nearest, top_k

GROUP_ROWS = 8
"""The first pass keeps one score for this many rows. Larger groups leave fewer to rank, and more rows to rescore."""
GROUPS_PER_HIT = 2
"""So many groups are rescored for each hit that is asked for. With two, few queries have to be searched again."""
LEAST_ROWS_PER_RESCORED = 100
"""Rescoring a row for one query costs about as much as scoring this many in a matrix product."""
ERROR_MARGIN = 2
"""No rough score is taken to be wrong by more than this many times the largest error among all that were rescored."""


class ExactSearch(NamedTuple):
    """Queries (queries, width), and a mask (rows,) of the rows that they may find, or None for all."""

    queries: np.ndarray
    allowed: np.ndarray | None


def search_exactly(
    rows: np.ndarray, searches: Sequence[ExactSearch], k: int, offload: Offload
) -> list[tuple[Tensor, Tensor]]:
    """Return the scores and the row numbers (queries, k) of each search's best hits, on the CPU and best first."""
    runs = [list(run) for _, run in itertools.groupby(searches, lambda search: id(search.allowed))]
    joined = [ExactSearch(np.concatenate([search.queries for search in run]), run[0].allowed) for run in runs]
    by_block = []
    for block in blocks_of(rows.shape):
        in_block = [ExactSearch(queries, None if mask is None else mask[block]) for queries, mask in joined]
        hits = offload(_search_block, rows[block], in_block, k, speedup=GPU_SPEEDUP)
        by_block.append([(host_tensor(scores), host_tensor(places + block.start)) for scores, places in hits])
    results: list[tuple[Tensor, Tensor]] = []
    for run, run_hits in zip(runs, zip(*by_block, strict=True), strict=True):
        sizes, (scores, best) = [len(search.queries) for search in run], _best(run_hits, k)
        results += zip(scores.split(sizes), best.split(sizes), strict=True)
    return results


@plain_torch()
def _search_block(block: np.ndarray, searches: Sequence[ExactSearch], k: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each search's best k in this block, or as many as it allows, as scores and positions in the block."""
    rows, results = on_device(block), []
    for queries, allowed in searches:
        positions = None if allowed is None else on_device(np.flatnonzero(allowed))
        candidates = rows if positions is None else rows.index_select(0, positions)
        is_large = len(candidates) >= LEAST_ROWS_PER_RESCORED * GROUPS_PER_HIT * GROUP_ROWS * k
        scores, best = (_in_two_passes if is_large else _in_one_pass)(on_device(queries), candidates, k)
        results.append((scores.cpu().numpy(), (best if positions is None else positions[best]).cpu().numpy()))
    return results


def _in_one_pass(queries: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `nearest(queries, rows, k)`. The rows are divided and not the queries, so each row is read once."""
    step = block_rows(min(len(queries), 128), rows.device)  # With fewer rows, merging their hits would cost too much.
    hits = (nearest(queries, some, k) for some in rows.split(step))
    return _best([(scores, places + number * step) for number, (scores, places) in enumerate(hits)], k)


def _in_two_passes(queries: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the same as `_in_one_pass`, in half the time.

    The first pass finds each query's best groups of rows by rough scores, in bfloat16 if that is faster, and the second
    scores their rows exactly. A query for which another group might still hold a hit is searched again in one pass.
    """
    device, dtype, width = rows.device, fast_dtype(rows.device), rows.shape[1]
    grouped_rows = len(rows) - len(rows) % GROUP_ROWS
    groups, rough_queries = rows[:grouped_rows].view(-1, GROUP_ROWS, width), queries.to(dtype)
    maxima = [
        inner_products(some.flatten(0, 1).to(dtype), rough_queries).float().unflatten(0, some.shape[:2]).amax(1).T
        for some in groups.split(block_rows(4 * GROUP_ROWS * len(queries), device))
    ]
    rough, best_groups = top_k(torch.cat(maxima, 1), GROUPS_PER_HIT * k)

    step, rescored = max(1, block_rows(width, device) // (4 * GROUP_ROWS * rough.shape[1])), []
    for some_queries, their_groups in zip(queries.split(step), best_groups.split(step), strict=True):
        candidates = groups.index_select(0, their_groups.flatten()).view(len(some_queries), -1, width)
        rescored.append(torch.linalg.vecdot(candidates, some_queries[:, None]))
    exact = torch.cat(rescored)
    positions = (best_groups[:, :, None] * GROUP_ROWS + torch.arange(GROUP_ROWS, device=device)).flatten(1)
    left_over = torch.arange(grouped_rows, len(rows), device=device).expand(len(queries), -1)
    scores, best = _best([(exact, positions), (queries @ rows[grouped_rows:].T, left_over)], k)

    largest_error = (exact.unflatten(1, (-1, GROUP_ROWS)).amax(2) - rough).abs().max()
    if (unsure := rough[:, -1] + ERROR_MARGIN * largest_error > scores[:, -1]).any():
        scores[unsure], best[unsure] = _in_one_pass(queries[unsure], rows, k)
    return scores, best


def _best(hits: Sequence[tuple[Tensor, Tensor]], k: int) -> tuple[Tensor, Tensor]:
    """Return the best k of several (scores, rows) for the same queries."""
    scores, rows = (torch.cat(parts, 1) for parts in zip(*hits, strict=True))
    top_scores, places = top_k(scores, min(k, scores.shape[1]))
    return top_scores, rows.gather(1, places)
