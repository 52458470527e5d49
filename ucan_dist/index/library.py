"""The calls to FAISS that make and open indexes, and that differ from one kind of index to another."""

import functools
from importlib import metadata
from typing import Any

import faiss
import numpy as np

from ucan_dist.errors import UcanError

PADDING = 16
"""CSLS adds one coordinate. The width is then padded to a multiple of this, which FAISS's fast kernels need."""
REFINE_FACTOR = 8
"""An index with a refining stage rescores this many times k candidates. More raise both its recall and its time."""
MAX_GRAPH_EFFORT = 2_048
"""The widest search (efSearch) of an HNSW graph. A graph has no natural limit, so this one bounds a query's time."""
PARALLEL_QUERIES = 3
"""The `parallel_mode` in which FAISS shares out a batch's queries among threads even if their lists are given. In its
default mode, `search_preassigned` runs on one thread."""
EIGHT_BIT_STEP = 8
"""FAISS scans 8-bit codes about 20 times more slowly if their width is not a multiple of this."""


@functools.cache
def check_install() -> None:
    """Raise a `UcanError` if both builds of FAISS are installed."""
    builds = [name for name in ("faiss-cpu", "faiss-gpu") if any(metadata.distributions(name=name))]
    if len(builds) > 1:
        raise UcanError(
            "faiss-cpu and faiss-gpu are both installed, and overwrite each other's files. Keep one: "
            "pip uninstall -y faiss-cpu faiss-gpu && pip install faiss-gpu"
        )


def new_index(width: int, factory: str) -> Any:
    """Return an empty inner-product index for a FAISS factory string, such as "IVF256,SQ8"."""
    return faiss.index_factory(width, factory, faiss.METRIC_INNER_PRODUCT)


def read_index(path: str) -> Any:
    """Return the index in a file, memory-mapped."""
    # IO_FLAG_MMAP maps inverted lists too, but then starts a pool of prefetching threads for every search.
    index = faiss.read_index(path, faiss.IO_FLAG_MMAP_IFC)
    ivf = faiss.try_extract_index_ivf(index)
    if ivf is not None:
        ivf = faiss.downcast_index(ivf)
        if isinstance(ivf, faiss.IndexIVFFlat | faiss.IndexIVFScalarQuantizer):
            ivf.parallel_mode = PARALLEL_QUERIES
        # FAISS 1.16 leaves this pointer null in a fast-scan index that it reads, and crashes in fetching a row.
        if isinstance(ivf, faiss.IndexIVFPQFastScan):
            ivf.fine_quantizer = ivf.pq
        elif isinstance(ivf, faiss.IndexIVFAdditiveQuantizerFastScan):
            ivf.fine_quantizer = ivf.aq
    return index


def error_message(error: RuntimeError) -> str:
    """Return FAISS's message without the C++ signature that comes before it."""
    return str(error).rpartition(": ")[2]


def index_width(dimension: int, csls: bool) -> int:
    """Return the number of coordinates in an index's rows, which with CSLS includes the hubness penalty."""
    return (dimension // PADDING + 1) * PADDING if csls else dimension


def with_padding(index: Any, width: int) -> Any:
    """Return an index that takes vectors of `width` coordinates, and fills them up with zeros for the wider `index`."""
    if width == index.d:
        return index
    return faiss.IndexPreTransform(faiss.RemapDimensionsTransform(width, index.d, False), index)


def without_padding(index: Any) -> Any:
    """Undo `with_padding`, and return any other index as it is. The result lives only as long as `index` does."""
    if not isinstance(index, faiss.IndexPreTransform) or index.chain.size() != 1:
        return index
    transform = faiss.downcast_VectorTransform(index.chain.at(0))
    if not isinstance(transform, faiss.RemapDimensionsTransform):
        return index
    only_pads = np.array_equal(faiss.vector_to_array(transform.map)[: index.d], np.arange(index.d))
    return faiss.downcast_index(index.index) if only_pads else index


def zero_padded(vectors: np.ndarray, width: int) -> np.ndarray:
    """Return the vectors as FAISS takes them, contiguous and in float32, with zeros up to `width` coordinates."""
    if vectors.shape[1] == width:
        return np.ascontiguousarray(vectors, np.float32)
    padded = np.zeros((len(vectors), width), np.float32)
    padded[:, : vectors.shape[1]] = vectors
    return padded


def inner_products(queries: np.ndarray, vectors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return each query's inner products with its own `rows` (queries, n) of `vectors`, and minus infinity for row -1.

    A matrix product rounds an entry differently with its place and with the size of the batch. These do not, so copies
    of one vector always tie. `queries` and `vectors` are equally wide, contiguous and in float32.
    """
    products, rows = np.empty(rows.shape, np.float32), np.ascontiguousarray(rows, np.int64)
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(max(1, min(threads, len(queries))))  # For one query, FAISS would wake them all in vain.
    try:
        addresses = map(faiss.swig_ptr, (products, queries, vectors, rows))
        faiss.fvec_inner_products_by_idx(*addresses, queries.shape[1], *rows.shape)
    finally:
        faiss.omp_set_num_threads(threads)
    return products


def max_effort(index: Any) -> int:
    """Return the effort of the widest search: all lists of an IVF index, or a wide search of a graph.

    It is 0 for an index that always scans every row.
    """
    index = faiss.downcast_index(index)
    if isinstance(index, faiss.IndexRefine):
        return max_effort(index.base_index)
    if isinstance(index, faiss.IndexPreTransform):
        return max_effort(index.index)
    if isinstance(index, faiss.IndexIVF):
        return int(index.nlist)
    return MAX_GRAPH_EFFORT if isinstance(index, faiss.IndexHNSW) else 0


def search_parameters(index: Any, effort: int, selector: Any = None) -> Any:
    """Return FAISS's parameters for one search with this effort, among the rows that `selector` passes.

    They are passed with each search and never set on the index, because threads share the index.
    """
    index = faiss.downcast_index(index)
    if isinstance(index, faiss.IndexRefine):
        return faiss.IndexRefineSearchParameters(
            k_factor=REFINE_FACTOR, base_index_params=search_parameters(index.base_index, effort, selector)
        )
    if isinstance(index, faiss.IndexPreTransform):
        return search_parameters(index.index, effort, selector)
    selecting = {} if selector is None else {"sel": selector}
    if isinstance(index, faiss.IndexIVF):
        return faiss.SearchParametersIVF(nprobe=effort, **selecting)
    if isinstance(index, faiss.IndexHNSW):
        return faiss.SearchParametersHNSW(efSearch=effort, **selecting)
    return faiss.SearchParameters(**selecting) if selecting else None
