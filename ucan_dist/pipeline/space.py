"""Where a release's maps come from: they are kept, carried over, reused or fitted, and stay in one space if they can.

docs/space.md describes the rules.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from ucan_dist.data.anchor_rows import Anchors
from ucan_dist.data.lineage import recipe_of
from ucan_dist.errors import InputError, counted, listing
from ucan_dist.evaluate.continuity import REVIEW_TURNOVER
from ucan_dist.pipeline.earlier import EarlierRelease
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.map_stages import MapStages
from ucan_dist.pipeline.request import Request
from ucan_dist.pipeline.sample import Samples
from ucan_dist.pipeline.scan import ScanStats
from ucan_dist.pipeline.space_tasks import Comparison
from ucan_dist.pipeline.stored import StoredAlignment
from ucan_dist.records import SpaceChange
from ucan_dist.release.manifest import SPACE_ID_DIGITS
from ucan_dist.storage.hashing import fingerprint


@dataclass(frozen=True)
class ChosenMaps:
    """The maps that a release will apply, and how they relate to the release before it."""

    alignment: StoredAlignment
    """It knows its space."""
    change: SpaceChange | None = None
    """What has been measured is filled in once the rows are aligned."""
    anchors: Mapping[str, Anchors] = field(default_factory=dict)
    """Those of the release before, under tonight's names for the domains."""
    updates: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The fields of each domain's report that are newer than those stored with its map."""
    needs_test: bool = False
    """Whether the figures that are stored with the maps may not hold for this run's rows."""
    pairs: str | None = None
    """Identifies the table of pairs that the maps were last fitted or reviewed on."""


def choose_maps(request: Request, job: Job, scan_stats: ScanStats, fresh: bool) -> ChosenMaps:
    """Run those of the stages between scan and apply that this input needs. With `fresh`, no earlier map is kept."""
    stages = MapStages(job, scan_stats)
    if not request.reused:  # A wrong target or too few domains are refused before any vector is read.
        stages.order(scan_stats.rows, request.target(scan_stats.rows))
    earlier = EarlierRelease.read(request, job)
    if request.reused:
        return _reuse(request.reused, earlier, stages)
    if earlier:
        chosen = _Refresh(request, stages, earlier).choose(fresh)
    else:
        samples = stages.sample(scan_stats.rows)
        target, *sources = stages.order(samples.sizes, job.config.align.target)
        chosen = ChosenMaps(_in_new_space(stages.fit(samples, target, sources), request))
    return replace(chosen, pairs=request.pairs_fingerprint)


class _Refresh:
    """Chooses the maps of a run whose output has a current release."""

    def __init__(self, request: Request, stages: MapStages, earlier: EarlierRelease) -> None:
        self._request, self._stages, self._earlier = request, stages, earlier
        self._config, self._progress, self._scan_stats = stages.job.config, stages.job.progress, stages.scan_stats
        self._pairs_changed = earlier.anchors.pairs != request.pairs_fingerprint

    def choose(self, fresh: bool) -> ChosenMaps:
        earlier, old, align = self._earlier, self._earlier.alignment, self._config.align
        same_recipe = bool(old and old.lineage and old.lineage.recipe == recipe_of(self._config))
        may_keep = same_recipe and align.space == "keep" and not fresh
        if old and may_keep and self._has_hardly_changed(old):
            change = SpaceChange(since=earlier.manifest.name, kept=True)
            return ChosenMaps(old, change, earlier.anchors.domains, _origins(old.maps, []), needs_test=True)

        samples, rows = self._stages.sample(self._scan_stats.rows), self._scan_stats.rows
        with self._progress.stage("compare"):
            comparison = self._stages.compare(samples, earlier, may_keep)
            target, *sources = self._stages.order(samples.sizes, self._request.target(rows, comparison.renamed))
            self._progress.summary = _describe(comparison, earlier)
            kept = self._kept_maps(comparison, target)
            to_fit, reviewed = self._review(kept, comparison, samples, sources) if kept else ({target}, set())
        if kept and target not in to_fit:
            return self._keep(kept, comparison, samples, [name for name in sources if name in to_fit], reviewed)
        return self._fit_all(comparison, samples, target, sources)

    def _has_hardly_changed(self, old: StoredAlignment) -> bool:
        """Return whether the parts that are new hold too few rows to bring any map to a review.

        The maps are then kept without reading a vector. The other methods' figures need a sample, though.
        """
        anchors, counts = self._earlier.anchors.domains, self._scan_stats.counts()
        same_domains = counts.keys() == anchors.keys() == old.maps.keys() and self._config.align.target in (
            None,
            old.target,
        )
        if not same_domains or self._pairs_changed or self._config.baselines:
            return False
        unchanged = self._scan_stats.counts(set(self._earlier.anchors.parts))
        return all(
            anchors[name].turnover + 1 - same / max(now, before) < REVIEW_TURNOVER
            for name in counts
            for same, now, before in zip(unchanged[name], counts[name], anchors[name].rows, strict=True)
            if now or before
        )

    def _kept_maps(self, comparison: Comparison, target: str) -> StoredAlignment | None:
        """Return the earlier maps that fit tonight's vectors, unless there are none or they have another target."""
        old = self._earlier.alignment
        if not (old and comparison.maps) or (kept := old.with_maps(comparison.maps)).target != target:
            return None
        kept = kept if kept.maps.keys() == old.maps.keys() else kept.with_records(comparison.renamed)
        return self._in_kept_space(kept, comparison)

    def _review(
        self, kept: StoredAlignment, comparison: Comparison, samples: Samples, sources: Sequence[str]
    ) -> tuple[set[str], set[str]]:
        """Return the domains that need a new map, and those whose kept map has been reviewed.

        If the target is among the first, all domains need one.
        """
        due = {name for name in kept.maps if comparison.turnover[name] >= REVIEW_TURNOVER}
        due = set(kept.maps) if kept.target in due or self._pairs_changed else due
        to_fit = {name for name in sources if name not in kept.maps}
        if due_sources := [name for name in sources if name in due]:
            from ucan_dist.pipeline.review import review  # It brings in torch.

            to_fit |= review(self._stages.job, kept, samples, due_sources, self._scan_stats.rows)
            staying = 0 if kept.target in to_fit else len(set(due_sources) - to_fit)
            self._progress.summary += f"; {staying:,} of {counted(len(due_sources), 'map')} passed the review"
        return to_fit | ({kept.target} if to_fit and _is_joint(kept.method) else set()), due

    def _keep(
        self, kept: StoredAlignment, comparison: Comparison, samples: Samples, to_fit: Sequence[str], reviewed: Set[str]
    ) -> ChosenMaps:
        """Keep the target's map, and those of all sources but the ones `to_fit`."""
        staying = {name: map_fingerprint for name, map_fingerprint in kept.maps.items() if name not in to_fit}
        alignment, updates = (
            self._stages.add(kept, samples, to_fit) if to_fit else kept,
            _origins(staying, comparison.carried),
        )
        if self._config.baselines and (unscored := [name for name in staying if name != kept.target]):
            for name, figures in self._stages.baselines(kept, samples, unscored).items():
                updates[name]["baselines"] = figures
        anchors = {
            name: replace(rows, map_fingerprint=staying.get(name), digests=None if name in reviewed else rows.digests)
            for name, rows in comparison.anchors.items()
        }
        return ChosenMaps(alignment, self._change(comparison, True), anchors, updates, needs_test=True)

    def _fit_all(self, comparison: Comparison, samples: Samples, target: str, sources: Sequence[str]) -> ChosenMaps:
        """Fit every map from scratch, and rotate them into the earlier space if that is wanted and does no harm."""
        anchors = {name: replace(rows, raw=None) for name, rows in comparison.anchors.items()}
        new, problem = self._stages.fit(samples, target, sources), None
        if self._config.align.space == "keep":
            rotated, problem = self._stages.rotate(new, samples, self._earlier, replace(comparison, anchors=anchors))
            if not problem:  # A rotation changes no figure, but a projection into fewer dimensions does.
                alignment, change = self._in_kept_space(rotated, comparison), self._change(comparison, True)
                return ChosenMaps(alignment, change, anchors, needs_test=rotated.dimension < new.dimension)
        return ChosenMaps(_in_new_space(new, self._request), self._change(comparison, False, problem), anchors)

    def _in_kept_space(self, alignment: StoredAlignment, comparison: Comparison) -> StoredAlignment:
        manifest = self._earlier.manifest
        earlier_names = {name: comparison.renamed.get(name, name) for name in comparison.anchors}
        first_names = {name: manifest.first_names.get(then, then) for name, then in earlier_names.items()}
        return alignment.in_space(manifest.space, first_names)

    def _change(self, comparison: Comparison, kept: bool, problem: str | None = None) -> SpaceChange:
        return SpaceChange(since=self._earlier.manifest.name, kept=kept, problem=problem, renamed=comparison.renamed)


def _reuse(reused: StoredAlignment, earlier: EarlierRelease | None, stages: MapStages) -> ChosenMaps:
    """Apply the reused maps as they are, in their own space, and fit maps for the domains that they lack."""
    alignment, align, rows = reused, stages.job.config.align, stages.scan_stats.rows
    if missing := [name for name in rows if name not in reused.maps]:
        _check_extension(reused, missing, align.method, rows)
        samples = stages.sample([reused.target, *missing])
        if set(samples.sizes) - {reused.target}:
            alignment = stages.add(reused, samples, stages.order(samples.sizes, reused.target)[1:])
    chosen = ChosenMaps(alignment, updates=_origins(reused.maps, []), needs_test=True)
    if earlier is None:
        return chosen
    is_kept, problem = reused.space == earlier.manifest.space, None
    if not is_kept and align.space == "keep":
        problem = f"The maps that align.reuse names are in space {reused.space}."
    change = SpaceChange(since=earlier.manifest.name, kept=is_kept, problem=problem)
    return replace(chosen, change=change, anchors=earlier.anchors.domains, pairs=earlier.anchors.pairs)


def _in_new_space(alignment: StoredAlignment, request: Request) -> StoredAlignment:
    """Give the maps a space id. It follows from the run's inputs, so that a resumed run finds its finished files."""
    space = fingerprint(alignment.fingerprint, request.survey.fingerprint, request.current and request.current.name)
    return alignment.in_space(space[:SPACE_ID_DIGITS], {})


def _is_joint(method: str) -> bool:
    from ucan_dist.align.baselines import JOINT_METHODS  # It brings in torch, as the fit that follows will.

    return method in JOINT_METHODS


def _origins(kept: Iterable[str], carried: Sequence[str]) -> dict[str, dict[str, Any]]:
    return {name: {"origin": "carried" if name in carried else "kept"} for name in kept}


def _describe(comparison: Comparison, earlier: EarlierRelease) -> str:
    """Return the start of the compare stage's line."""
    counts = {"renamed": len(comparison.renamed), "retrained": len(comparison.carried)}
    found = "".join(f", {count:,} {word}" for word, count in counts.items() if count)
    return f"{counted(len(comparison.anchors), 'domain')} with release {earlier.manifest.name}{found}"


def _check_extension(reused: StoredAlignment, new: Sequence[str], method: str, rows: Mapping[str, int]) -> None:
    """Raise an `InputError` unless maps for the `new` domains can be added to the reused alignment."""
    why = None
    if _is_joint(reused.method):
        why = f"method {reused.method} fits all domains together"
    elif method != reused.method:
        why = f"it was made by method {reused.method}, and align.method is {method}"
    elif reused.target not in rows:
        why = f'its target "{reused.target}" is no longer in the input'
    if why:
        raise InputError(
            f"The reused alignment has no map for {listing(new)}, and cannot be given one: {why}. "
            "Run without align.reuse."
        )
