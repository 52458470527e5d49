"""Looks for a row in every byte that an output or a cache stores, whatever the files are."""

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

from ucan_dist.data.keys import row_keys
from ucan_dist.index.library import without_padding
from ucan_dist.storage.folder import Folder


def decoded(data):
    """The file's bytes with whatever is compressed unpacked, and the matrices that it holds in any encoding."""
    if data[:4] == b"PAR1":
        table = pq.read_table(pa.BufferReader(data)).combine_chunks()
        return data + b"".join(batch.serialize().to_pybytes() for batch in table.to_batches()), []
    if data[8:10] == b'{"':
        return data, [array for array in safetensors.numpy.load(data).values() if array.ndim == 2]
    if data[:2] in (b"Ix", b"Iw", b"IH"):
        whole = faiss.deserialize_index(np.frombuffer(data, np.uint8))
        index = without_padding(whole)
        if ivf := faiss.try_extract_index_ivf(index):
            ivf.make_direct_map()
        return data, [index.reconstruct_n(), *([ivf.quantizer.reconstruct_n()] if ivf else [])]
    return data, []


def traces(places, id, domain, vectors):
    """The files that have the row's id, its key, or one of `vectors` in any precision, each with what it has."""
    vectors = [np.asarray(vector, np.float32) for vector in vectors]
    units = [vector / np.linalg.norm(vector) for vector in vectors]
    needles = {id.encode(): "id", row_keys(pa.array([id]), pa.array([domain])).tobytes(): "key"}
    needles |= {vector[:8].astype(kind).tobytes(): "vector" for vector in vectors + units for kind in ("f4", "f2")}
    found = {}
    for folder in map(Folder.at, map(str, places)):
        for name in folder.files():
            data, matrices = decoded(folder.read(name))
            kinds = {kind for needle, kind in needles.items() if needle in data}
            for matrix, unit in ((m, u) for m in matrices for u in units if len(u) <= m.shape[1] <= len(u) + 16):
                if (np.linalg.norm(matrix[:, : len(unit)] - unit, axis=1) < 0.02).any():
                    kinds.add("vector")
            if kinds:
                found[folder.uri(name)] = sorted(kinds)
    return found
