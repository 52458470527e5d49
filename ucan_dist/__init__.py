"""Remove a nuisance feature, such as city or language, from embeddings, and search across it.

`fit` aligns arrays in memory, `run` takes input files through the whole pipeline on Ray, and `load` opens a release
for search. `forget`, `measure`, `audit` and `embed` are the Python forms of the commands with those names. `Aligner`
is `fit` as a scikit-learn transformer, and `integrate` is `fit` for an AnnData.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ucan_dist.api import fit, load, run
from ucan_dist.config import Config
from ucan_dist.errors import InputError, NotPublished, ReleaseConflict, UcanError

if TYPE_CHECKING:
    from ucan_dist.align.model import Alignment
    from ucan_dist.apps.audit import audit
    from ucan_dist.apps.embed import embed
    from ucan_dist.apps.forget import forget, unforget
    from ucan_dist.apps.measure import measure
    from ucan_dist.estimator import Aligner
    from ucan_dist.release.query.answer import FailedAlignmentWarning, Hit
    from ucan_dist.release.query.opened import Release
    from ucan_dist.single_cell import integrate

__all__ = [
    "Aligner",
    "Alignment",
    "Config",
    "FailedAlignmentWarning",
    "Hit",
    "InputError",
    "NotPublished",
    "Release",
    "ReleaseConflict",
    "UcanError",
    "audit",
    "embed",
    "fit",
    "forget",
    "integrate",
    "load",
    "measure",
    "run",
    "unforget",
]

_MODULE_OF_LAZY_NAME = {
    "Aligner": "estimator",
    "Alignment": "align.model",
    "FailedAlignmentWarning": "release.query.answer",
    "Hit": "release.query.answer",
    "Release": "release.query.opened",
    "audit": "apps.audit",
    "embed": "apps.embed",
    "integrate": "single_cell",
    "forget": "apps.forget",
    "measure": "apps.measure",
    "unforget": "apps.forget",
}


def __dir__() -> list[str]:
    """List the public names that are not imported yet too, so that a notebook can complete them."""
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    """Import a public name on its first use if it needs torch, FAISS or gensim, which are slow to load."""
    if name not in _MODULE_OF_LAZY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF_LAZY_NAME[name]}"), name)
