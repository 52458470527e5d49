"""Taking rows out of a stored FAISS index, so that it is as if they had never been added.

The other rows keep their codes and their order, and are renumbered without gaps. Marking the rows as gone would not do:
their codes would stay in the file, and a search with a mask probes other lists than one without.
"""

from typing import Any

import faiss
import numpy as np

from ucan_dist.errors import UcanError
from ucan_dist.index.library import error_message

CENTROID_DISTANCE = 0.03
"""A centroid this near to a unit row may be that row. An 8-bit code is within about 0.01 of the row that it encodes."""
NEARER_THAN_OTHERS = 4
"""It counts as that row only if the list's other rows are this many times further away. In a list of near-identical
rows, the centroid says no more about the row than the others do."""
_EIGHT_BIT_STEPS = 255


def without_rows(data: Any, rows: np.ndarray) -> np.ndarray:
    """Return the bytes of the index file `data` without the sorted `rows`. At least one row must remain."""
    index = faiss.deserialize_index(np.frombuffer(data, np.uint8))
    is_kept = np.ones(index.ntotal, bool)
    is_kept[rows] = False
    try:
        _remove(index, is_kept)
    except RuntimeError as error:
        raise UcanError(f"FAISS cannot remove a row from this kind of index: {error_message(error)}") from None
    return faiss.serialize_index(index)


def _remove(index: Any, is_kept: np.ndarray) -> None:
    index = faiss.downcast_index(index)
    if isinstance(index, faiss.IndexPreTransform):
        _remove(index.index, is_kept)
    elif isinstance(index, faiss.IndexRefine):
        _remove(index.base_index, is_kept)
        _remove(index.refine_index, is_kept)
    elif isinstance(index, faiss.IndexHNSW):
        _remove(index.storage, is_kept)
        _remove_nodes(index.hnsw, is_kept)
    elif isinstance(index, faiss.IndexIVF):
        _remove_from_lists(index, is_kept)
    elif isinstance(index, faiss.IndexFlatCodes):
        index.remove_ids(np.flatnonzero(~is_kept))
    elif isinstance(index, faiss.IndexFastScan):
        _refill_blocks(index, is_kept)
    else:
        vectors = index.reconstruct_batch(np.flatnonzero(is_kept))
        index.reset()
        index.add(vectors)
    index.ntotal = int(is_kept.sum())


def _remove_from_lists(ivf: Any, is_kept: np.ndarray) -> None:
    """Compact each list. FAISS's own `remove_ids` would reorder the rows, and leave gaps in their numbers."""
    ivf.set_direct_map_type(faiss.DirectMap.NoMap)
    lists, new_numbers = faiss.downcast_InvertedLists(ivf.invlists), np.cumsum(is_kept) - 1
    for number in range(ivf.nlist):
        if not (size := lists.list_size(number)):
            continue
        ids = faiss.rev_swig_ptr(lists.get_ids(number), size)
        stays = is_kept[ids]
        count = int(stays.sum())
        if count < size and isinstance(lists, faiss.BlockInvertedLists):
            blocks = faiss.rev_swig_ptr(lists.get_codes(number), -(-size // lists.n_per_block) * lists.block_size)
            _compact_blocks(lists.packer, blocks, stays)
        elif count < size:
            codes = faiss.rev_swig_ptr(lists.get_codes(number), size * lists.code_size).reshape(size, -1)
            _move_centroid_off_rows(ivf, number, codes, stays)
            codes[:count] = codes[stays]
        ids[:count] = new_numbers[ids[stays]]
        lists.resize(number, count)
    if isinstance(ivf, faiss.IndexIVFPQR):
        refining = faiss.vector_to_array(ivf.refine_codes).reshape(len(is_kept), -1)
        faiss.copy_array_to_vector(refining[is_kept].ravel(), ivf.refine_codes)


def _move_centroid_off_rows(ivf: Any, number: int, codes: np.ndarray, stays: np.ndarray) -> None:
    """If the centroid of a list is one of the rows that leave it, replace it by the mean of those that stay.

    k-means gives such a centroid to a row that is far from all others. Codes that are relative to it are made again.
    """
    quantizer = faiss.downcast_index(ivf.quantizer)
    flat = faiss.downcast_index(quantizer.storage) if isinstance(quantizer, faiss.IndexHNSW) else quantizer
    if not isinstance(flat, faiss.IndexFlat):
        return
    centroids = faiss.rev_swig_ptr(flat.get_xb(), ivf.nlist * ivf.d).reshape(ivf.nlist, ivf.d)
    used = centroids.any(0)  # Centroids leave out the CSLS penalty.

    def distances(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        vectors = np.empty((len(places), ivf.d), np.float32)
        for vector, place in zip(vectors, places.tolist(), strict=True):
            ivf.reconstruct_from_offset(number, place, faiss.swig_ptr(vector))
        return np.linalg.norm((vectors - centroids[number]) * used, axis=1), vectors

    if (nearest := distances(np.flatnonzero(~stays))[0].min()) > CENTROID_DISTANCE:
        return
    others, vectors = distances(np.flatnonzero(stays))
    if not len(vectors):
        centroids[number] = 0
    elif others.min() > NEARER_THAN_OTHERS * nearest:
        shift = vectors.mean(0) * used - centroids[number]
        if isinstance(ivf, faiss.IndexIVFScalarQuantizer) and ivf.by_residual and ivf.sq.qtype == ivf.sq.QT_8bit:
            # A shift by whole steps, with the opposite shift of the codes, leaves each row where it was.
            step, own = faiss.vector_to_array(ivf.sq.trained)[ivf.d :] / _EIGHT_BIT_STEPS, codes[stays].astype(int)
            steps = np.rint(shift / np.maximum(step, 1e-12)).clip(own.max(0) - _EIGHT_BIT_STEPS, own.min(0))
            centroids[number] += steps * step
            codes[stays] = own - steps
        else:
            centroids[number] += shift
            new_codes, own_list = codes[stays], np.full(len(vectors), number)
            ivf.encode_vectors(len(vectors), *map(faiss.swig_ptr, (vectors, own_list, new_codes)))
            codes[stays] = new_codes


def _refill_blocks(index: Any, is_kept: np.ndarray) -> None:
    """Remove rows from a fast-scan index that has no lists."""
    blocks = faiss.rev_swig_ptr(index.codes.get(), index.codes.size())
    _compact_blocks(index.get_CodePacker(), blocks, is_kept)
    index.ntotal2 = -(-int(is_kept.sum()) // index.bbs) * index.bbs
    index.codes.resize(index.ntotal2 * index.M2 // 2)


def _compact_blocks(packer: Any, blocks: np.ndarray, stays: np.ndarray) -> None:
    """Move the codes that stay to the front of the interleaved blocks of a fast-scan index, and zero the rest."""
    by_block = blocks.reshape(-1, packer.block_size)
    codes = np.zeros((len(by_block), packer.nvec, packer.code_size), np.uint8)
    for block, own in zip(by_block, codes, strict=True):
        packer.unpack_all(faiss.swig_ptr(block), faiss.swig_ptr(own))
    rows, count = codes.reshape(-1, packer.code_size), int(stays.sum())
    rows[:count], rows[count:] = rows[: len(stays)][stays], 0
    for block, own in zip(by_block, codes, strict=True):
        packer.pack_all(faiss.swig_ptr(own), faiss.swig_ptr(block))


def _remove_nodes(graph: Any, is_kept: np.ndarray) -> None:
    """Take nodes, and the links to them, out of an HNSW graph. All other links stay."""
    levels, links = faiss.vector_to_array(graph.levels), faiss.vector_to_array(graph.neighbors)
    offsets = faiss.vector_to_array(graph.offsets).astype(np.int64)
    level_starts = faiss.vector_to_array(graph.cum_nneighbor_per_level)
    new_numbers = np.append(np.where(is_kept, np.cumsum(is_kept) - 1, -1), -1).astype(links.dtype)
    is_cut = (links >= 0) & ~is_kept[links]
    links = new_numbers[links]
    # A node's links on one level end at the first -1, so those after a link that was cut move up.
    for node in np.unique(offsets.searchsorted(np.flatnonzero(is_cut), "right") - 1):
        for level in range(levels[node]):
            own = links[offsets[node] + level_starts[level] : offsets[node] + level_starts[level + 1]]
            own[:] = own[np.argsort(own < 0, kind="stable")]
    sizes = np.diff(offsets)
    faiss.copy_array_to_vector(links[np.repeat(is_kept, sizes)], graph.neighbors)
    faiss.copy_array_to_vector(np.append(0, np.cumsum(sizes[is_kept])).astype(np.uint64), graph.offsets)
    faiss.copy_array_to_vector(levels[is_kept], graph.levels)
    entry = new_numbers[graph.entry_point] if is_kept[graph.entry_point] else levels[is_kept].argmax()
    graph.entry_point, graph.max_level = int(entry), int(levels[is_kept][entry]) - 1
