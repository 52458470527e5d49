"""The CSLS penalty of a shard's rows, which is half of a row's mean cosine to its nearest calibration queries.

Scoring every row against every query would be the largest cost of a shard. A row's nearest queries are nearly always
among those nearest to the centroid of its IVF list, so it is scored against a shortlist of those. How long the
shortlists have to be is measured on each shard, and where rows do not cluster, they hold every query.
"""

import numpy as np
import torch

from ucan_dist.device import best_device, fast_dtype, host_tensor, plain_torch
from ucan_dist.index.products import GPU_SPEEDUP, Offload, Partition, blocks_of, on_device
from ucan_dist.numerics.neighbours import CSLS_NEIGHBOURS, block_rows, hub_penalty, inner_products, mean_of_top
from ucan_dist.numerics.ordering import highest_columns

SHORTLISTS = (128, 256, 512, 1_024)
"""The lengths that are tried. A longer one would save too little to pay for sorting the rows."""
TRIAL_ROWS = 384
"""Each length is tried on this many rows, which gives its error to about a tenth."""
ERROR_SHARE = 1 / 3
"""The penalties are estimates, since the queries are a sample. A shortlist's error may be this share of that sampling
error, which makes the total about 5% larger."""
TILE_ROWS = 64
"""A list's rows are scored in tiles of this many, so that one call serves many lists. Its last tile is padded."""


def hub_penalties(rows: np.ndarray, queries: np.ndarray, partition: Partition | None, offload: Offload) -> np.ndarray:
    """Return the penalty (rows,) of each row, given the `queries` that other domains will ask."""
    shortlists = None
    if partition:
        tried = slice(None, None, max(1, len(rows) // TRIAL_ROWS))
        trial = rows[tried], partition.lists[tried], partition.centroids, queries
        shortlists = offload(_shortlists, *trial, speedup=GPU_SPEEDUP)
    if partition is None or shortlists is None:
        blocks = (offload(_against_all, rows[block], queries, speedup=GPU_SPEEDUP) for block in blocks_of(rows.shape))
        return np.concatenate(list(blocks)).clip(min=0)
    tiles, tile_lists = _tiles(partition.lists)
    penalties = np.empty(len(rows), np.float32)
    # These blocks are copies, so they are a quarter of the usual size, at which the allocator reuses their memory.
    for block in blocks_of((len(tiles), 4 * TILE_ROWS * rows.shape[1])):
        arguments = rows.take(tiles[block], 0), queries, shortlists[tile_lists[block]]
        penalties[tiles[block]] = offload(_against_shortlists, *arguments, speedup=GPU_SPEEDUP)
    return penalties.clip(min=0)


def _tiles(lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return row numbers (tiles, TILE_ROWS) that cover every row, and the one list that each tile's rows are in."""
    order, sizes = lists.astype(np.min_scalar_type(lists.max())).argsort(kind="stable"), np.bincount(lists)
    tile_lists = np.repeat(np.arange(len(sizes)), -(-sizes // TILE_ROWS))
    place_in_list, stops = np.arange(len(tile_lists)) - tile_lists.searchsorted(tile_lists), sizes.cumsum()
    starts = (stops - sizes)[tile_lists] + TILE_ROWS * place_in_list
    return order[np.minimum(starts[:, None] + np.arange(TILE_ROWS), stops[tile_lists, None] - 1)], tile_lists


@plain_torch()
def _shortlists(rows: np.ndarray, lists: np.ndarray, centroids: np.ndarray, queries: np.ndarray) -> np.ndarray | None:
    """Return each list's nearest queries (lists, length), as few as serve these rows, or None if all are needed."""
    lengths = [length for length in SHORTLISTS if 2 * length <= len(queries)]
    if not lengths:
        return None
    asked = on_device(queries)
    scores, list_scores = (inner_products(on_device(part), asked).cpu() for part in (rows, centroids))
    # Each half of the queries gives an estimate of its own, and half of their difference is the error of the whole.
    even, odd = (mean_of_top(half.contiguous(), CSLS_NEIGHBOURS // 2) for half in (scores[:, ::2], scores[:, 1::2]))
    exact, allowed_error = mean_of_top(scores, CSLS_NEIGHBOURS), ERROR_SHARE * (even - odd).std() / 2
    nearest_first = highest_columns(list_scores.add_(2), lengths[-1])
    listed_scores = scores.gather(1, nearest_first[host_tensor(lists)])
    for length in lengths:
        errors = mean_of_top(listed_scores[:, :length].contiguous(), CSLS_NEIGHBOURS) - exact
        if errors.square().mean().sqrt() <= allowed_error:
            return nearest_first[:, :length].int().numpy()
    return None


@plain_torch()
def _against_all(rows: np.ndarray, queries: np.ndarray) -> np.ndarray:
    dtype = fast_dtype(best_device())
    return hub_penalty(on_device(rows).to(dtype), on_device(queries).to(dtype)).cpu().numpy()


@plain_torch()
def _against_shortlists(tiles: np.ndarray, queries: np.ndarray, shortlists: np.ndarray) -> np.ndarray:
    """Return the penalties (tiles, rows) of `tiles` (tiles, rows, d), each against its shortlist (tiles, length)."""
    device, dtype = best_device(), fast_dtype(best_device())
    asked, length, penalties = on_device(queries).to(dtype), shortlists.shape[1], []
    step = max(1, block_rows(length + tiles.shape[2], device) // TILE_ROWS)
    for rows, listed in zip(on_device(tiles).split(step), on_device(shortlists).split(step), strict=True):
        scores = rows.to(dtype) @ asked.index_select(0, listed.flatten()).unflatten(0, listed.shape).mT
        penalties.append(mean_of_top(scores.flatten(0, 1), CSLS_NEIGHBOURS) / 2)
    return torch.cat(penalties).view(tiles.shape[:2]).cpu().numpy()
