"""The check stage: measure the run's own rows for the publishing gate, and see that a reused alignment fits them."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ucan_dist.cluster.spread import map_with_tasks
from ucan_dist.data.reference_rows import ReferenceRows
from ucan_dist.errors import InputError
from ucan_dist.evaluate.drift import Familiarity, sign_of_another_model
from ucan_dist.pipeline.apply import Applied
from ucan_dist.pipeline.between import between_sources, held_out_of_sources
from ucan_dist.pipeline.check_records import CheckedDomain, CheckPlan, EarlierRows
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.part_sample import TARGET_BUCKET, SampleBucket, SamplePlan, read_samples
from ucan_dist.pipeline.request import Request
from ucan_dist.pipeline.space import ChosenMaps
from ucan_dist.pipeline.stored import PlacedAlignment
from ucan_dist.records import BetweenSources, DomainChecks, DomainReport
from ucan_dist.release.anchors import AnchorFile
from ucan_dist.release.manifest import ANCHORS, PLOT_DATA, REFERENCE
from ucan_dist.release.reference import read_reference, reference_file
from ucan_dist.report.plot_data import TrialScores
from ucan_dist.storage.folder import Folder

TASK_BYTES = 256 << 20
"""About the most sample that one task reads. It holds a few copies of it."""
RETESTED = {"verdict", "reason", "test_rows", "before", "after", "gain"}
"""The fields of an earlier map's report that describe rows, and not how the map was fitted."""


@dataclass(frozen=True)
class Checked:
    """What the check stage has measured."""

    reports: dict[str, DomainReport]
    """The report of each domain in the input, with its checks."""
    files: dict[str, bytes]
    """The release's reference and anchor rows and, if it has earlier maps, the plots of its own rows."""
    calibration_queries: dict[str, np.ndarray]
    between_sources: BetweenSources | None


class References(NamedTuple):
    """Reference rows by domain: of the current release, and of the release whose alignment is reused."""

    current: dict[str, ReferenceRows]
    reused: dict[str, ReferenceRows]

    @classmethod
    def of(cls, request: Request) -> "References":
        """Read the reference rows of the releases that a request names. Damaged ones are left out."""
        manifest = request.current
        current = read_reference(request.output.release(manifest.name), manifest) if manifest else {}
        return cls(current, request.reused.reference if request.reused else {})

    def sorted_keys(self) -> np.ndarray:
        """Return the keys of all reference rows, which the apply stage then keeps in its samples."""
        keys = [rows.keys for reference in self for rows in reference.values()]
        return np.unique(np.concatenate([np.empty(0, np.uint64), *keys]))


def check(
    job: Job,
    plan: SamplePlan,
    applied: Applied,
    chosen: ChosenMaps,
    placed: PlacedAlignment,
    references: References,
) -> Checked:
    """Measure every domain's sample. Raise an `InputError` if a reused alignment is of another embedding model."""
    alignment, reused = chosen.alignment, bool(job.config.align.reuse)
    earlier = {name: _earlier_rows(references, chosen, reused, name) for name in applied.groups}
    if reused and not any(rows.reused for rows in earlier.values()):
        job.progress.note("Warning: no earlier rows could be read, so a change of embedding model may go unnoticed.")
    tasks = _divide(applied.samples, earlier, plan, job.cluster.capacity.cpus)
    check_plan = CheckPlan(
        plan, earlier.get(plan.target), chosen.needs_test, bool(chosen.change and chosen.change.kept)
    )
    work = functools.partial(_check_buckets, job.folder, placed, check_plan)
    found: dict[str, CheckedDomain] = {}
    plot_samples = []
    job.progress.count(0, len(tasks))
    results = map_with_tasks(job.cluster, work, tasks, device=True, name="ucan-check")
    for count, (_, (domains, packed)) in enumerate(results, 1):
        found |= domains
        plot_samples.append(packed)
        job.progress.count(count, len(tasks))
    found = {name: found[name] for name in alignment.reports if name in found}
    if job.config.align.reuse:
        _refuse_another_model(found, applied.piece_files, job.config.align.reuse)

    reports = {}
    for name in (name for name in alignment.reports if name in applied.groups):
        measured = found[name].measured(applied.labelled[name]) if name in found else DomainChecks()
        retested = found[name].retested if name in found else None
        figures = {field: getattr(retested, field) for field in RETESTED if retested}
        reports[name] = alignment.reports[name].model_copy(
            update={**chosen.updates.get(name, {}), **figures, "checks": measured}
        )
    files = {REFERENCE: reference_file({name: domain.vectors.reference for name, domain in found.items()})}
    anchors = {name: domain.anchors for name, domain in found.items()}
    files[ANCHORS] = AnchorFile(anchors, [part.key for part in job.survey.parts], chosen.pairs).to_bytes()
    calls: dict[str, Callable[[], Any]] = {}  # Each needs all the domains, and they run side by side.
    if chosen.needs_test and plan.target in found:
        calls[PLOT_DATA] = functools.partial(_draw, plot_samples, alignment.trials(), reports)
    if len(held_out := held_out_of_sources(plan, found)) >= 2:
        calls["between"] = functools.partial(between_sources, held_out, len(found) - 1)
    finished = map_with_tasks(job.cluster, operator.call, list(calls.values()), name="ucan-compare")
    outcomes = {list(calls)[position]: outcome for position, outcome in finished}
    between = outcomes.pop("between", None)
    compared = sum(domain.vectors.change is not None for domain in found.values())
    job.progress.summary = f"{len(found):,} domains" + bool(compared) * f", {compared:,} against the current release"
    calibration_queries = {name: domain.calibration_queries for name, domain in found.items()}
    return Checked(reports, files | outcomes, calibration_queries, between)


def _earlier_rows(references: References, chosen: ChosenMaps, reused: bool, name: str) -> EarlierRows:
    """Return what earlier releases know of one domain.

    A reused map is compared with the newest rows that it is known to fit, so that small changes never add up.
    """
    alignment = chosen.alignment
    known = (rows for reference in references if reused and (rows := reference.get(name)))
    fitting = next((rows for rows in known if rows.map_fingerprint == alignment.maps[name]), None)
    fitted = alignment.lineage.domains.get(name) if alignment.lineage else None
    return EarlierRows(
        alignment.maps[name], references.current.get(name), fitting, chosen.anchors.get(name), fitted and fitted.hashes
    )


@dataclass(frozen=True)
class _CheckTask:
    """The samples that one task reads, and the domains that it checks."""

    buckets: list[SampleBucket]
    """The target's bucket, and each bucket to check."""
    domains: dict[str, EarlierRows]


def _divide(
    samples: Mapping[int, SampleBucket], earlier: Mapping[str, EarlierRows], plan: SamplePlan, cpus: int
) -> list[_CheckTask]:
    """Share the buckets evenly among tasks. Each prepares the target, so there are no more than CPUs or memory need."""
    sizes = {bucket: sum(stop - start for _, start, stop in own.spans) for bucket, own in samples.items()}
    count = min(len(sizes), max(cpus, math.ceil(sum(sizes.values()) / TASK_BYTES)))
    shares: list[list[int]] = [[] for _ in range(count)]
    for bucket in sorted(sizes, key=lambda bucket: -sizes[bucket]):
        min(shares, key=lambda share: sum(map(sizes.__getitem__, share))).append(bucket)
    bucket_of = plan.buckets(list(earlier))
    return [
        _CheckTask(
            [samples[bucket] for bucket in sorted({TARGET_BUCKET, *buckets}) if bucket in samples],
            {name: earlier[name] for name, bucket in zip(earlier, bucket_of, strict=True) if bucket in buckets},
        )
        for buckets in shares
    ]


def _check_buckets(
    folder: Folder, placed: PlacedAlignment, plan: CheckPlan, task: _CheckTask
) -> tuple[dict[str, CheckedDomain], bytes]:
    """Check some domains. Their plot samples return as bytes, since they hold tensors and the driver has no torch."""
    from ucan_dist.pipeline.artifacts import pack
    from ucan_dist.pipeline.check_task import check_domains

    samples = {
        name: rows for bucket in task.buckets for name, rows in read_samples(folder, bucket, plan.sampling).items()
    }
    domains, plot_samples = check_domains(samples, task.domains, placed.alignment(), plan)
    return domains, bytes(pack(plot_samples))


def _draw(
    packed: Sequence[bytes], trials: Mapping[str, list[TrialScores]], reports: Mapping[str, DomainReport]
) -> bytes:
    """Return the report page's plot data as JSON, from the packed plot samples of all tasks."""
    from ucan_dist.pipeline.artifacts import unpack
    from ucan_dist.report.projection import build_plot_data

    plot_samples = {name: sample for data in packed for name, sample in unpack(data).items()}
    ordered = {name: plot_samples[name] for name in reports if name in plot_samples}
    return build_plot_data(ordered, trials, reports).model_dump_json().encode()


def _refuse_another_model(found: Mapping[str, CheckedDomain], piece_files: Sequence[str], reused: str) -> None:
    """Raise an `InputError` if any domain or input file is unlike the rows that the reused maps were fitted on."""
    by_file: dict[str, Familiarity] = defaultdict(Familiarity)
    for domain in found.values():
        for piece, familiarity in domain.vectors.familiarity.items():
            by_file[piece_files[piece]] += familiarity
    by_domain = {name: sum(domain.vectors.familiarity.values(), Familiarity()) for name, domain in found.items()}
    changes = {name: change for name, domain in found.items() if (change := domain.vectors.change_since_reused)}
    if sign := sign_of_another_model(changes, by_domain, dict(sorted(by_file.items()))):
        raise InputError(
            f"The vectors seem to come from another embedding model than the one that the alignment in {reused} "
            f"was fitted on. {sign} Nothing was published. Run without align.reuse."
        )
