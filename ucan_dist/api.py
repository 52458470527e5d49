"""The functions `fit`, `run` and `load`. Each imports what it needs, so that `load` never pays for torch or Ray."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ucan_dist.config import BASELINES, Align, Baseline, Config
from ucan_dist.errors import InputError, unknown

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ucan_dist.align.model import Alignment
    from ucan_dist.release.query.opened import Release

    Column = ArrayLike | Mapping[str, ArrayLike]


def fit(
    vectors: ArrayLike | Mapping[str, ArrayLike],
    domains: ArrayLike | None = None,
    keep: Mapping[str, Any] | None = None,
    weights: Column | None = None,
    *,
    match: Column | None = None,
    pairs: Any = None,
    queries: Any = None,
    ids: Column | None = None,
    baselines: Sequence[Baseline] = (),
    progress: bool = True,
    **settings: Any,
) -> Alignment:
    """Fit an alignment to arrays in memory, without Ray.

    `vectors` has the shape (rows, dimensions), and `domains` names each row's domain, such as its city. `keep` maps a
    name to one label for each row, with None where it is unknown: the fit preserves what these labels mean. `weights`
    says how well each row is estimated, as a count of events does. `baselines` names other methods to score on the
    same test rows. `settings` are those of a run's `align` section, such as `alpha=3`.

    >>> alignment = fit(vectors, cities, keep={"category": categories})
    >>> aligned = alignment.transform(vectors, cities)

    `match` has a value for each row, or None: rows of two domains with equal values are the same thing. `pairs` says
    so in a table, or the path of one, with the columns source_id, source_domain, target_id and target_domain. It names
    rows by `ids`, or else by their numbers. `vectors` may also be a dict with an array for each domain, of any widths.
    Each of the other columns is then such a dict too.

    >>> alignment = fit({"old": old, "new": new}, match={"old": old_ids, "new": new_ids}, target="old")
    >>> queries = alignment.transform(new_queries, "new")

    `queries` is a table like `pairs`, of queries and their right answers. It only tests the result, and never
    influences the fit. `alignment.queries.gain` then says how much better they do than with the raw vectors.

    Each stage shows its progress, in a notebook or on stderr, unless `progress` is false.
    """
    from ucan_dist.data.arrays import as_name
    from ucan_dist.in_memory import fit_arrays
    from ucan_dist.progress import Progress

    if settings.get("target") is not None:
        settings["target"] = as_name(settings["target"])
    align = Align.checked(settings)
    if align.reuse:
        raise InputError("fit() always trains. To apply a stored alignment, use Alignment.load(path).transform().")
    if keep is not None and not (isinstance(keep, Mapping) or (hasattr(keep, "items") and hasattr(keep, "columns"))):
        raise InputError(
            f'keep should map names to labels, as in keep={{"category": labels}}. Found a {type(keep).__name__}.'
        )
    for method in baselines:
        if method not in BASELINES:
            raise unknown("baseline", method, BASELINES)
    keep = {} if keep is None else keep
    return fit_arrays(
        vectors,
        domains,
        keep,
        weights,
        align,
        baselines,
        Progress(progress),
        match=match,
        pairs=pairs,
        queries=queries,
        ids=ids,
    )


def warn_of_failures(alignment: Alignment, summary: str) -> None:
    """Warn of each failed domain, for callers that return only vectors. `summary` says where the verdicts are."""
    from ucan_dist.release.query.answer import FailedAlignmentWarning

    for name, report in alignment.domains.items():
        if report.verdict == "failed":
            warnings.warn(FailedAlignmentWarning(name, summary), stacklevel=3)


def run(
    config: Config | str | Path, *, dataset: Any = None, address: str | None = None, fresh: bool = False
) -> Release:
    """Run the pipeline, and return the release that was built from this input and these settings.

    `dataset` is any `ray.data.Dataset`, which takes the place of `config.input`. It is executed once, and is the same
    input as an earlier one if it has the same rows.

    Ray is the cluster at `address` or `RAY_ADDRESS`, or the one that the caller has started, or else embedded for
    the length of the call. `fresh` redoes work that earlier runs have finished. Raises `NotPublished` if the
    publishing gate holds the release back.
    """
    from ucan_dist.pipeline.run import run_pipeline

    if isinstance(config, Mapping):
        raise InputError("run() takes a Config or the path of a settings file. Make one with Config(**settings).")
    config = config if isinstance(config, Config) else Config.read(config)
    return load(config.output, run_pipeline(config, address, fresh, dataset).release)


def load(
    output: str | Path,
    release: str | None = None,
    *,
    expect_release: str | None = None,
    expect_space: str | None = None,
) -> Release:
    """Open the current release under `output`, or the one named, for searching. It needs no Ray.

    Raises `ReleaseConflict` if that release is not `expect_release`, or is not in the space `expect_space`.
    """
    from ucan_dist.release.query.opened import Release
    from ucan_dist.storage.folder import check_reachable

    check_reachable(str(output))
    opened = Release(str(output), release)
    opened.expect(expect_release, expect_space)
    return opened
