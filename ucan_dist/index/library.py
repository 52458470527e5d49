"""What differs between kinds of FAISS index, and between its CPU and GPU builds."""

import functools
from importlib import metadata
from typing import Any

import faiss

from ucan_dist.errors import InputError, UcanError

PADDING = 16
"""CSLS adds one coordinate. FAISS's fast kernels want a multiple of this many."""
REFINE_FACTOR = 8


@functools.cache
def check_install() -> None:
    builds = [name for name in ("faiss-cpu", "faiss-gpu") if any(metadata.distributions(name=name))]
    if len(builds) > 1:
        raise UcanError(
            "faiss-cpu and faiss-gpu are both installed, and overwrite each other's files. Keep one: "
            "pip uninstall -y faiss-cpu faiss-gpu && pip install faiss-gpu"
        )


def new_index(width: int, factory: str) -> Any:
    try:
        return faiss.index_factory(width, factory, faiss.METRIC_INNER_PRODUCT)
    except RuntimeError as error:
        raise InputError(
            f'FAISS cannot make index.factory "{factory}" in {width} dimensions: {reason(error)}'
        ) from None


def reason(error: RuntimeError) -> str:
    """FAISS's message without the C++ signature before it."""
    return str(error).rpartition(": ")[2]


def index_width(dimension: int, csls: bool) -> int:
    return (dimension // PADDING + 1) * PADDING if csls else dimension


def most_effort(index: Any) -> int:
    """All of an IVF index's lists, a wide graph search, or 0 for an index that always scans everything."""
    index = faiss.downcast_index(index)
    if isinstance(index, faiss.IndexRefine):
        return most_effort(index.base_index)
    if isinstance(index, faiss.IndexPreTransform):
        return most_effort(index.index)
    return int(index.nlist) if isinstance(index, faiss.IndexIVF) else 2_048 * isinstance(index, faiss.IndexHNSW)


def parameters(index: Any, effort: int, selector: Any = None) -> Any:
    """Settings for one search. They are not stored on the index, which threads share."""
    index = faiss.downcast_index(index)
    if isinstance(index, faiss.IndexRefine):
        return faiss.IndexRefineSearchParameters(
            k_factor=REFINE_FACTOR, base_index_params=parameters(index.base_index, effort, selector)
        )
    if isinstance(index, faiss.IndexPreTransform):
        return parameters(index.index, effort, selector)
    selecting = {} if selector is None else {"sel": selector}
    if isinstance(index, faiss.IndexIVF):
        return faiss.SearchParametersIVF(nprobe=effort, **selecting)
    if isinstance(index, faiss.IndexHNSW):
        return faiss.SearchParametersHNSW(efSearch=effort, **selecting)
    return faiss.SearchParameters(**selecting) if selecting else None


def on_gpu(index: Any, effort: int) -> Any | None:
    """A copy on the first GPU, if this is faiss-gpu, it sees one, and it has a GPU form of the index."""
    if not faiss.get_num_gpus() or effort > 2_048:
        return None
    try:
        copy = faiss.index_cpu_to_gpu(_gpu_resources(), 0, index)
    except RuntimeError:  # no GPU form, or no room for it: the CPU gives the same answers
        return None
    if effort:
        faiss.GpuParameterSpace().set_index_parameter(copy, "nprobe", effort)
    return copy


@functools.cache
def _gpu_resources() -> Any:
    return faiss.StandardGpuResources()
