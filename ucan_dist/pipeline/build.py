"""Builds one release, stage by stage."""

from collections.abc import Mapping
from dataclasses import replace

from ucan_dist.apps.forget.text import without_ids
from ucan_dist.errors import UcanError
from ucan_dist.index.shard import Shard
from ucan_dist.pipeline.apply import Applied, apply
from ucan_dist.pipeline.check import References, check
from ucan_dist.pipeline.forgetting import erased_mark
from ucan_dist.pipeline.index import build_shards
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.match import match_rows
from ucan_dist.pipeline.page import with_page
from ucan_dist.pipeline.part_sample import SamplePlan
from ucan_dist.pipeline.queries import read_queries, score_queries
from ucan_dist.pipeline.request import Request
from ucan_dist.pipeline.scan import scan
from ucan_dist.pipeline.space import ChosenMaps, choose_maps
from ucan_dist.pipeline.widths import settle_widths
from ucan_dist.records import BackTest, DomainReport, Ranking, Report, RowCounts
from ucan_dist.release.gate.baselines import read_baselines, recent_file
from ucan_dist.release.gate.rules import judge_release
from ucan_dist.release.manifest import ALIGNED, DESCRIPTION, PLOT_DATA, RECENT, REPORT, Manifest, format_for
from ucan_dist.report.space import caller_warnings, measured_change
from ucan_dist.storage.folder import Folder


def build_release(request: Request, job: Job, name: str, fresh: bool) -> None:
    """Run every stage, and then write the report and, last of all, the manifest that makes the release whole."""
    if request.reused:  # with the fit's own seed, the rows that it held out are held out again
        align = job.config.align.model_copy(update={"seed": request.reused.seed})
        job = replace(job, config=job.config.model_copy(update={"align": align}))
    config, progress = job.config, job.progress
    with progress.stage("scan"):
        job.cluster.gpu_pool.start()  # The workers are then ready by the time that there is work for them.
        scan_stats = scan(job)
        settle_widths(request, job, scan_stats)
    scan_stats = match_rows(request, job, scan_stats)
    queries = read_queries(request, scan_stats)
    chosen = choose_maps(request, job, scan_stats, fresh)
    alignment, align = chosen.alignment, config.align
    plan = SamplePlan(
        alignment.target,
        config.keep,
        scan_stats.tallies,
        align.sample_rows,
        align.seed,
        job.survey.reader.widest,
        job.survey.reader.dimensions,
        scan_stats.links,
    )
    with progress.stage("apply"):
        placed, references = alignment.place(job.folder), References.of(request)
        if request.current and not references.current:
            progress.note(
                "Warning: the current release's reference rows are damaged, so a broken join may go unnoticed."
            )
        applied = apply(job, scan_stats, alignment, placed, plan, references.sorted_keys())
    with progress.stage("check"):
        checked = check(job, plan, applied, chosen, placed, references)
        placed = placed.with_calibration_queries(checked.calibration_queries)
    ranking = alignment.ranking if config.index.ranking == "auto" else config.index.ranking
    with progress.stage("index"):
        shards = build_shards(job, applied, alignment, placed, ranking, request.current)
    back_test = None
    if request.visits:
        from ucan_dist.pipeline.visits import learn_from_visits  # it brings in SciPy

        with progress.stage("visits"):
            back_test = learn_from_visits(job, request.visits, applied.groups, placed)

    # The plots of earlier maps show the rows of an earlier night, and the check stage has drawn them again.
    files = {name: data for name, data in alignment.files.items() if not (chosen.needs_test and name == PLOT_DATA)}
    files |= checked.files
    baselines = read_baselines(request.output, request.output.pointer(), config.limits)
    report = _report(job, name, chosen, checked.reports, applied, shards, ranking, back_test)
    report = report.model_copy(update={"between_sources": checked.between_sources})
    if queries:
        with progress.stage("queries"):
            report = score_queries(job, queries, scan_stats, placed, report)
        report = Report.model_validate(without_ids(report.model_dump(), job.survey.reader.tombstones))
        report = report.model_copy(update={"seconds": progress.seconds, "traffic": progress.traffic})
    findings = judge_release(report, baselines, config.limits)
    warnings = findings.warnings + caller_warnings(report)
    report = report.model_copy(update={"held_back": findings.objections, "warnings": warnings})
    for warning in warnings:
        progress.note(f"Warning: {warning}")
    report, page = with_page(request, job, report, shards, files)
    files |= {**page, RECENT: recent_file(report, baselines), REPORT: report.model_dump_json(indent=1).encode()}
    manifest = Manifest(
        format=format_for(alignment.files[DESCRIPTION]),
        name=name,
        settings=config.as_json(),
        input=Folder.at(config.input).uri() if config.input else None,
        input_fingerprint=job.survey.fingerprint,
        fingerprint=request.fingerprint,
        target=alignment.target,
        space=alignment.space,
        first_names=alignment.first_names,
        dimension=report.dimension,
        ranking=ranking,
        filters=list(config.filterable),
        display=list(config.display_only),
        shards=shards,
        lookup=scan_stats.lookup,
        files=job.workspace.seal(files),
        erased=erased_mark(request.tombstones, alignment.first_names, request.current),
    )
    manifest.write(job.folder)


def _report(
    job: Job,
    name: str,
    chosen: ChosenMaps,
    domains: Mapping[str, DomainReport],
    applied: Applied,
    shards: Mapping[str, list[Shard]],
    ranking: Ranking,
    back_test: BackTest | None,
) -> Report:
    """Return the release's report, after checking that every row that was read is indexed, rejected or forgotten."""
    rows = {domain: sum(shard.live_rows for shard in domain_shards) for domain, domain_shards in shards.items()}
    counts = RowCounts(
        read=applied.rejections.read,
        indexed=sum(rows.values()),
        rejected=applied.rejections.reasons.total(),
        forgotten=applied.rejections.forgotten,
    )
    if counts.read != counts.indexed + counts.rejected + counts.forgotten:
        raise UcanError(f"The rows do not add up ({counts}), so nothing was published. Run again with --fresh.")
    dimension, widths = chosen.alignment.dimension, chosen.alignment.widths
    return Report(
        release=name,
        aligned=ALIGNED,
        target=chosen.alignment.target,
        space=chosen.alignment.space,
        space_change=chosen.change and measured_change(chosen.change, domains, rows),
        dimension=dimension,
        widths={domain: widths[domain] for domain in domains if widths[domain] != dimension},
        ranking=ranking,
        rows=counts,
        rejected=dict(applied.rejections.reasons.most_common()),
        rejected_examples=applied.rejections.examples,
        domains={
            domain: report.model_copy(
                update={"rows": rows[domain], "recall": min(shard.recall for shard in shards[domain])}
            )
            for domain, report in domains.items()
        },
        reused=job.config.align.reuse,
        back_test=back_test,
        seconds=job.progress.seconds,
        traffic=job.progress.traffic,
    )
