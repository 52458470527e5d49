"""Searching one FAISS index as widely as each query needs.

An IVF index groups its rows into lists, one for each k-means centroid, and a search scans the lists nearest to the
query. The effort is the number of lists that it scans (nprobe), or for an HNSW graph the breadth of the search.

No fixed effort suits every query. The neighbours of a row lie in the lists near it, and a plain search scans those that
are within the shard's measured `reach`. The best rows that pass a filter, or the neighbours of a customer's mixed
history, may be spread over many lists. Such a search is widened: its effort doubles until at most the share `tolerance`
of its best hits came from the last doubling. Each query stops on its own evidence, so its hits do not depend on its
batch.

Where many rows pass, as in a shard with a few deleted rows, a query's own neighbours usually hold enough that do. Such
a query is searched plainly for some more hits, and is widened only if too few of them pass.
"""

import functools
import math
import threading
from typing import Any

import faiss
import numpy as np

from ucan_dist.errors import UcanError
from ucan_dist.index import gpu
from ucan_dist.index.library import inner_products, max_effort, search_parameters, without_padding, zero_padded
from ucan_dist.index.reach import further_lists, near_lists
from ucan_dist.index.scans import (
    ListScan,
    RepeatedSearch,
    RowHits,
    Scan,
    best_first,
    fetch_depth,
    first_kept,
    first_passing,
    merge_row_hits,
    scan_lists,
    widen_until_settled,
)

MEASURED_K = 10
"""Recall is measured for this many hits."""
PLAIN_K = MEASURED_K + 2
"""A plain search finds this many: one more may be the query's own row, and another shows whether the last is a tie."""
MIN_EFFORT = 4
"""A smaller fixed effort would save little, and its recall would vary too much between queries to be measured."""
NEAR_EFFORTS = 2
"""A plain search first looks among this many times `effort` lists. The few that reach further take two steps."""
MIN_WIDENED_EFFORT = 8
"""With fewer lists, all may belong to one cluster, and a widened search would stop before it had seen another."""
PLAIN_SHARE = 0.4
"""A plain search is tried first if this share of the rows pass. With fewer, it would cost as much as a widened one."""
TOLERATED_HITS = 3
"""A search ranks enough hits that the tolerance is this many of them. Fewer make the decision to stop too noisy."""
UNUSUAL_TOLERANCE = 2 / 3
"""A query that a plain search cannot answer is far from every candidate. With the full tolerance, which was not
measured on such queries, their recall is about at the target, with no margin."""
MAX_EVIDENCE = 300
"""No more hits than this are ranked for that purpose alone, since a longer ranking slows the scan."""
FEW_ROWS = 2_048
"""A filter that leaves at most this many rows is answered by scoring them all, which is quicker than any probing."""
BLOCK_VALUES = 1 << 20
"""Queries and rows are taken in blocks of about this many values, which keeps a search within tens of megabytes."""
CACHED_FILTERS = 32
"""For this many recent filters, the lists that hold a passing row are remembered. Each costs a bit for each row."""


class Candidates:
    """The rows that a search may return: those that `mask` passes, or all `num_rows` if there is no mask."""

    def __init__(self, num_rows: int, mask: np.ndarray | None = None) -> None:
        self.mask, self.size = mask, num_rows if mask is None else int(np.count_nonzero(mask))
        self.share = self.size / num_rows

    @functools.cached_property
    def bits(self) -> np.ndarray | None:
        """The mask with one bit for each row."""
        return None if self.mask is None else np.packbits(self.mask, bitorder="little")

    @functools.cached_property
    def selector(self) -> Any:
        """The mask as FAISS takes it. Given the array and not its address, the selector keeps the array alive."""
        return None if self.bits is None else faiss.IDSelectorBitmap(self.bits)


class Searcher:
    """Searches one FAISS index. Threads may share a searcher.

    `effort`, `tolerance`, `usual_score` and `reach` are as in `Shard`.
    """

    def __init__(
        self, index: Any, effort: int, tolerance: float, usual_score: float | None, reach: float | None = None
    ) -> None:
        self.index, self.effort, self.tolerance = index, effort, tolerance
        self.usual_score, self.reach = usual_score, reach
        # Queries are padded here, since FAISS would hide the lists of a padded index.
        self._inner = without_padding(index)
        self._width, self._inner_width = index.d, self._inner.d
        self._max_effort, self._gpu = max_effort(index), gpu.GpuCopy(self._inner)
        self._ivf = faiss.try_extract_index_ivf(index)
        self._all_rows, self._lock, self._is_mapped = Candidates(index.ntotal), threading.Lock(), False
        self._occupied: dict[bytes, np.ndarray] = {}

    def prepare(self) -> None:
        """Do now the work that the first search would otherwise do."""
        self.search(self.vectors(np.zeros(1, np.int64)), 1)

    def vectors(self, rows: np.ndarray) -> np.ndarray:
        """Return rows as the index holds them: exact in a small shard, and to 8 or 16 bits a coordinate in others."""
        self._map_rows()
        return self.index.reconstruct_batch(rows)

    def search(
        self, queries: np.ndarray, k: int, candidates: Candidates | None = None, *, widen: bool = False
    ) -> RowHits:
        """Return each query's best k of the `candidates`, or all of them if there are fewer.

        `queries` is (queries, index width), and without `candidates` any row may be a hit.
        `widen` says that the queries are not rows of some domain, so that the measured effort may be too little.
        """
        if queries.shape[1] != self._width:
            raise UcanError(f"The queries have {queries.shape[1]} coordinates, and the index takes {self._width}.")
        candidates = candidates or self._all_rows
        k, queries = min(k, candidates.size), zero_padded(queries, self._inner_width)
        if not k or not len(queries):
            return np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int64)
        if candidates.mask is not None and candidates.size <= FEW_ROWS:
            return self._score_all(queries, k, candidates)
        if max(self.effort, MIN_EFFORT) >= self._max_effort:
            scores, rows = self._search_once(queries, k, self._max_effort, candidates)
        elif candidates.share >= PLAIN_SHARE and k <= PLAIN_K and not widen and self.usual_score is not None:
            scores, rows = self._search_plain(queries, k, candidates)
        else:
            scores, rows = self._search_widening(queries, k, self.tolerance, candidates)
        short = rows[:, -1] < 0
        if short.any():  # A graph search cannot reach every row.
            scores[short], rows[short] = self._score_all(queries[short], k, candidates)
        return scores, rows

    def _search_once(self, queries: np.ndarray, k: int, effort: int, candidates: Candidates) -> RowHits:
        """Search at a fixed effort, on the GPU if the batch suits it."""
        on_gpu = self._suits_gpu(len(queries), k, effort, candidates)
        hits = self._search_gpu(queries, k, effort, candidates) if on_gpu else None
        return hits or self._search_cpu(queries, k, effort, candidates)

    def _suits_gpu(self, num_queries: int, k: int, effort: int, candidates: Candidates) -> bool:
        share = candidates.share
        return share >= PLAIN_SHARE and self._gpu.suits(num_queries, fetch_depth(k, share), effort)

    def _search_gpu(self, queries: np.ndarray, k: int, effort: int, candidates: Candidates) -> RowHits | None:
        """Search on the GPU, or return None if it fails. A GPU index takes no mask, so spare hits are fetched."""
        hits = self._gpu.search(queries, fetch_depth(k, candidates.share), effort)
        if hits is None or candidates.mask is None:
            return hits
        (scores, rows), short = first_passing(hits, candidates.mask, k)
        if short.any():
            scores[short], rows[short] = self._search_cpu(queries[short], k, effort, candidates)
        return scores, rows

    def _search_cpu(self, queries: np.ndarray, k: int, effort: int, candidates: Candidates) -> RowHits:
        if candidates.mask is not None and self._ivf is None and effort == self._max_effort > 0:
            return self._score_all(queries, k, candidates)  # Even the widest graph search stays near the query.
        if self.centroids is not None:
            lists = self._quantizer.search(queries, effort)[1]
            return scan_lists(self._inner, self.centroids, queries, k, lists, candidates.selector)
        scores, rows = self._inner.search(
            queries, k, params=search_parameters(self._inner, effort, candidates.selector)
        )
        if self._flat_rows is None:
            return scores, rows
        return best_first(inner_products(queries, self._flat_rows, rows), rows)

    def _search_plain(self, queries: np.ndarray, k: int, candidates: Candidates) -> RowHits:
        """Search as was measured for the shard, and widen only the queries for which that is not enough.

        A mask is applied to the hits, since FAISS scans much more slowly with one.
        """
        assert self.usual_score is not None
        if self.centroids is None or self.reach is None:
            effort = min(self._max_effort, round(max(self.effort, MIN_EFFORT) / candidates.share))
            hits = self._search_once(queries, fetch_depth(PLAIN_K, candidates.share), effort, self._all_rows)
            (scores, rows), unusual = first_passing(hits, candidates.mask, PLAIN_K)
            unusual |= hits[0][:, MEASURED_K - 1] < self.usual_score
        else:
            (scores, rows), unusual = self._search_within_reach(
                queries, candidates, self.centroids, self.reach, self.usual_score
            )
        if unusual.any():
            tolerance = UNUSUAL_TOLERANCE * self.tolerance
            scores[unusual], rows[unusual] = self._search_widening(queries[unusual], PLAIN_K, tolerance, candidates)
        return scores[:, :k], rows[:, :k]

    def _search_within_reach(
        self, queries: np.ndarray, candidates: Candidates, centroids: np.ndarray, reach: float, usual_score: float
    ) -> tuple[RowHits, np.ndarray]:
        """Return `PLAIN_K` hits for each query from the lists within its reach, and whether it has too few.

        A query whose tenth hit scores less than is usual, or less than it would without the mask, has its hits that
        much further out. Its reach grows by the difference.
        """
        fetched = fetch_depth(PLAIN_K, candidates.share)
        near = near_lists(self._quantizer, queries, min(NEAR_EFFORTS * self.effort, self._max_effort), reach)
        hits = self._scan_near(centroids, queries, fetched, near.lists)
        (scores, rows), short = first_passing(hits, candidates.mask, PLAIN_K)
        floors = near.floors - (np.maximum(hits[0][:, MEASURED_K - 1], usual_score) - scores[:, MEASURED_K - 1])
        pending, step = np.flatnonzero((near.next_scores >= floors) & ~short), max(1, BLOCK_VALUES // self._max_effort)
        for start in range(0, len(pending), step):
            block = pending[start : start + step]
            lists = further_lists(centroids, queries[block], floors[block], near.lists[block])
            more = scan_lists(self._inner, centroids, queries[block], PLAIN_K, lists, candidates.selector)
            scores[block], rows[block] = merge_row_hits((scores[block], rows[block]), more)
        return (scores, rows), short

    def _scan_near(self, centroids: np.ndarray, queries: np.ndarray, k: int, lists: np.ndarray) -> RowHits:
        """Return each query's best k in its own `lists`, which are among its nearest.

        A GPU scans equally many lists for every query. It fetches spare hits, and those of other lists are dropped.
        """
        spare_k, effort = k + k // 3, lists.shape[1]
        on_gpu = self._gpu.search(queries, spare_k, effort) if self._gpu.suits(len(queries), spare_k, effort) else None
        if on_gpu is None:
            return scan_lists(self._inner, centroids, queries, k, lists)
        is_near = (self.list_of_row[on_gpu[1]][:, :, None] == lists[:, None]).any(2)
        (scores, rows), short = first_kept(on_gpu, is_near, k)
        if short.any():
            scores[short], rows[short] = scan_lists(self._inner, centroids, queries[short], k, lists[short])
        return scores, rows

    def _wide_effort(self, k: int, candidates: Candidates) -> int:
        """Return the least effort of a widened search. More hits, or fewer rows to choose from, lie further out."""
        factor = math.sqrt(max(1, k / PLAIN_K) / candidates.share)
        return math.ceil(max(self.effort, MIN_WIDENED_EFFORT) * factor)

    def _search_widening(self, queries: np.ndarray, k: int, tolerance: float, candidates: Candidates) -> RowHits:
        """Search with as much effort as each query needs."""
        effort = self._wide_effort(k, candidates)
        if not tolerance:
            return self._search_once(queries, k, self._max_effort, candidates)
        depth = min(candidates.size, max(k, min(MAX_EVIDENCE, math.ceil(TOLERATED_HITS / tolerance))))
        scores, rows = np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int64)
        step = max(gpu.MIN_BATCH, BLOCK_VALUES // max(self._max_effort, depth))
        for start in range(0, len(queries), step):
            block = queries[start : start + step]
            hits = widen_until_settled(self._scan(block, depth, candidates), len(block), effort, tolerance)
            scores[start : start + step], rows[start : start + step] = hits[0][:, :k], hits[1][:, :k]
        return scores, rows

    def _scan(self, queries: np.ndarray, k: int, candidates: Candidates) -> Scan:
        if self.centroids is not None:
            lists = self._occupied_lists(candidates)
            # A GPU probes the nearest lists, whether they hold a candidate or not.
            if len(lists) < self._max_effort or not self._suits_gpu(len(queries), k, 0, candidates):
                return ListScan(self._inner, self.centroids, lists, queries, k, candidates.selector)
        return RepeatedSearch(
            lambda selected, effort: self._search_once(queries[selected], k, effort, candidates), self._max_effort
        )

    def _score_all(self, queries: np.ndarray, k: int, candidates: Candidates) -> RowHits:
        """Search exactly, by scoring every candidate as the index holds it."""
        every_row = np.arange(candidates.size) if candidates.mask is None else np.flatnonzero(candidates.mask)
        step, hits = max(k, FEW_ROWS, BLOCK_VALUES // self._width), None
        queries = np.ascontiguousarray(queries[:, : self._width])
        for start in range(0, len(every_row), step):
            rows = every_row[start : start + step]
            vectors = self.vectors(rows)
            places = faiss.knn(queries, vectors, k, faiss.METRIC_INNER_PRODUCT)[1]
            scores, places = best_first(inner_products(queries, vectors, places), places)
            hits = merge_row_hits(hits, (scores, np.where(places < 0, -1, rows[places])))
        assert hits is not None
        return hits

    def _map_rows(self) -> None:
        """Have an IVF index note the list and place of each row, which its file does not hold."""
        if self._is_mapped:
            return
        with self._lock:
            if self._ivf is not None and self._ivf.direct_map.no():
                self._ivf.make_direct_map()
            self._is_mapped = True

    @functools.cached_property
    def centroids(self) -> np.ndarray | None:
        """The centroids (lists, d), if the index is of a kind whose lists can be scanned a few at a time."""
        if not isinstance(self._inner, faiss.IndexIVFFlat | faiss.IndexIVFScalarQuantizer):
            return None
        return self._quantizer.reconstruct_n() if isinstance(self._quantizer, faiss.IndexFlat) else None

    @functools.cached_property
    def _flat_rows(self) -> np.ndarray | None:
        """A view of the rows (rows, d), if the index holds them as they are."""
        if not isinstance(self._inner, faiss.IndexFlat):
            return None
        return faiss.rev_swig_ptr(self._inner.get_xb(), self._inner.ntotal * self._inner.d).reshape(-1, self._inner.d)

    @functools.cached_property
    def _quantizer(self) -> Any:
        return faiss.downcast_index(self._inner.quantizer)

    @functools.cached_property
    def list_of_row(self) -> np.ndarray:
        """The list that each row is in. FAISS keeps it in the high 32 bits of the row's entry in the direct map."""
        self._map_rows()
        return (faiss.vector_to_array(self._ivf.direct_map.array) >> 32).astype(np.int32)

    def _occupied_lists(self, candidates: Candidates) -> np.ndarray:
        """Return the lists that hold a candidate. Only those may count as evidence that a search has seen enough."""
        if candidates.mask is None or candidates.bits is None:
            return np.arange(self._max_effort)
        key = candidates.bits.tobytes()
        lists = self._occupied.get(key)
        if lists is None:
            lists = np.flatnonzero(np.bincount(self.list_of_row.take(np.flatnonzero(candidates.mask))))
            if len(self._occupied) >= CACHED_FILTERS:
                self._occupied.clear()
            self._occupied[key] = lists
        return lists
