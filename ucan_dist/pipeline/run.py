"""One run, stage by stage."""

import contextlib
from collections.abc import Mapping

from ucan_dist.config import Config
from ucan_dist.errors import InputError, UcanError
from ucan_dist.pipeline.apply import Applied, apply
from ucan_dist.pipeline.cluster import Cluster
from ucan_dist.pipeline.index import build_shards
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.progress import Progress
from ucan_dist.pipeline.request import Request
from ucan_dist.pipeline.scan import scan
from ucan_dist.pipeline.stored import StoredAlignment
from ucan_dist.records import Ranking, Report, RowCounts
from ucan_dist.store.domains import order_domains
from ucan_dist.store.manifest import ALIGNED, MANIFEST, REPORT, Manifest, Shard
from ucan_dist.store.publishing import objections, publish
from ucan_dist.store.workspace import WORK, Workspace

MARKER = f"{WORK}/started"
UNFINISHED_DONORS = 5


def run_pipeline(config: Config, address: str | None, fresh: bool) -> str:
    """The name of the release that answers to this input and these settings."""
    progress = Progress()
    with Cluster(address, config.resources) as cluster:
        request = Request.of(config)
        output = request.output
        for note in request.survey.notes:
            progress.note(note)
        if not fresh and (name := _already_built(request, progress)):
            return name
        name = output.new_name()
        folder = output.release(name)
        try:
            folder.write(MARKER, name.encode())
        except (PermissionError, FileNotFoundError, NotADirectoryError, FileExistsError) as error:
            raise InputError(f"Cannot write to {output.folder.uri()}: {error.strerror or error}.") from None
        cluster.marker = folder, MARKER
        workspace = Workspace(folder, [] if fresh else [output.release(donor) for donor in _donors(request, name)])
        try:
            _build(request, Job(config, request.survey, workspace, cluster, progress), name)
        except InputError:
            with contextlib.suppress(OSError):  # the input or the settings must change, so this work leads nowhere
                output.remove(name)
            raise
    with progress.stage("publish"):
        publish(output, name, config.limits)
        progress.summary = f"release {name}"
    return name


def _already_built(request: Request, progress: Progress) -> str | None:
    """The current release or the newest one, if it is what this run would build."""
    output, current = request.output, request.current
    newest = next((name for name in reversed(output.names()) if output.is_finished(name)), None)
    for name in dict.fromkeys(filter(None, [current.name if current else None, newest])):
        manifest = output.intact(name)
        if manifest is None or manifest.fingerprint != request.fingerprint:
            continue
        if current and name == current.name:
            progress.note(f"Nothing has changed since release {name}.")
        elif current and output.was_ever_current(name):
            progress.note(
                f"Nothing has changed since release {name}. {current.name} stays current, as it was chosen with --use."
            )
        else:  # it was held back, and is again unless the limits have changed; or its run died just before the switch
            publish(output, name, request.config.limits)
            progress.note(f"Release {name} was already built, and is now current.")
        return name
    return None


def _donors(request: Request, own: str) -> list[str]:
    """The current release, and those begun since the newest finished one, that one included."""
    names = []
    for name in reversed([name for name in request.output.names() if name != own][-UNFINISHED_DONORS:]):
        names.append(name)
        if request.output.is_finished(name):
            break
    return list(dict.fromkeys([request.current.name, *names] if request.current else names))


def _build(request: Request, job: Job, name: str) -> None:
    config, progress, alignment = job.config, job.progress, request.reused
    with progress.stage("scan"):
        census = scan(job)
    target = request.target(census.rows)
    if alignment is None:
        order_domains(census.rows, target, f'column "{config.columns.domain}"')
    if alignment is None or not census.rows.keys() <= alignment.maps.keys():
        from ucan_dist.pipeline.fit import fit_alignment

        alignment = fit_alignment(job, census, target, alignment)
    with progress.stage("apply"):
        placed = alignment.place(job.folder)
        applied = apply(job, census, alignment, placed)
    ranking = alignment.ranking if config.index.ranking == "auto" else config.index.ranking
    with progress.stage("index"):
        shards = build_shards(job, applied.groups, alignment, placed, ranking, request.current)

    report = _report(request, job, name, alignment, applied, shards, ranking)
    manifest = Manifest(
        name=name,
        settings=config.model_dump(mode="json"),
        input_fingerprint=job.survey.fingerprint,
        fingerprint=request.fingerprint,
        target=alignment.target,
        dimension=report.dimension,
        ranking=ranking,
        filters=list(config.carried),
        shards=shards,
        lookup=census.lookup,
        files=job.workspace.seal({**alignment.files, REPORT: report.model_dump_json(indent=1).encode()}),
    )
    manifest.check_sizes(job.folder)
    job.folder.write(MANIFEST, manifest.model_dump_json().encode())
    job.workspace.tidy()


def _report(
    request: Request,
    job: Job,
    name: str,
    alignment: StoredAlignment,
    applied: Applied,
    shards: Mapping[str, list[Shard]],
    ranking: Ranking,
) -> Report:
    rows = {domain: sum(shard.live_rows for shard in some) for domain, some in shards.items()}
    counts = RowCounts(
        read=applied.rejections.read, indexed=sum(rows.values()), rejected=applied.rejections.reasons.total()
    )
    if counts.read != counts.indexed + counts.rejected:
        raise UcanError(f"The rows do not add up ({counts}), so nothing was published. Run again with --fresh.")
    report = Report(
        release=name,
        aligned=ALIGNED,
        target=alignment.target,
        dimension=job.survey.reader.dimension,
        ranking=ranking,
        rows=counts,
        rejected=dict(applied.rejections.reasons.most_common()),
        domains={
            domain: one.model_copy(
                update={"rows": rows[domain], "recall": min(shard.recall for shard in shards[domain])}
            )
            for domain, one in alignment.reports.items()
            if domain in shards
        },
        reused=job.config.align.reuse,
        seconds=job.progress.seconds,
        traffic=job.progress.traffic,
    )
    current = request.output.intact(request.current.name) if request.current else None
    held_back = objections(report, request.output.report(current.name), job.config.limits) if current else []
    return report.model_copy(update={"held_back": held_back})
