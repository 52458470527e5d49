"""One run: find that there is nothing to do, or build a release and publish it."""

import contextlib
import uuid
from typing import Any, Literal, NamedTuple

from ucan_dist.apps.forget.erasure import is_up_to_date
from ucan_dist.cluster.connection import Cluster
from ucan_dist.config import Config
from ucan_dist.errors import InputError, UcanError, explaining, first_line, root_cause
from ucan_dist.pipeline.build import build_release
from ucan_dist.pipeline.forgetting import finish_erasing, mark_work
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.preload import preload_for
from ucan_dist.pipeline.request import Request
from ucan_dist.progress import Progress
from ucan_dist.release.cleanup import remove, remove_work, sweep
from ucan_dist.release.gate.publishing import publish
from ucan_dist.release.lease import HEARTBEAT, lease
from ucan_dist.release.manifest import Manifest
from ucan_dist.release.output import Output
from ucan_dist.release.repair import restore
from ucan_dist.release.workspace import WORK, Workspace
from ucan_dist.storage.damage import Damaged

REBUILDS = 3
"""One rebuild mends all the damage that there is. Storage that goes on damaging new files needs a person."""


class RunResult(NamedTuple):
    """How a run ended, if it raised nothing."""

    release: str
    """The release that was built from this input and these settings, by this run or an earlier one."""
    outcome: Literal["published", "unchanged"]


def run_pipeline(config: Config, address: str | None, fresh: bool, dataset: Any = None) -> RunResult:
    """Build and publish a release, unless one was already built from this input, these settings and this code.

    The input is the Ray Dataset `dataset` if there is one, and otherwise `config.input`.
    """
    with explaining(), contextlib.ExitStack() as exits:
        progress, dataset_plan = Progress(), None
        if dataset is not None:
            from ucan_dist.pipeline.user_dataset import copied_dataset  # It imports Ray.

            config = config.model_copy(update={"input": None})
            dataset_plan = exits.enter_context(copied_dataset(dataset, config, address, progress))
        request = Request.of(config, dataset_plan)
        for note in request.survey.notes:
            progress.note(note)
        _restore(request.output, progress, last_try=False)
        finish_erasing(request.output, progress)
        built = None if fresh else _already_built(request)
        name = built or request.output.new_name()
        try:
            if built:
                return _confirm(request, name, progress)
            _build_and_publish(request, name, address, fresh, progress)
            return RunResult(name, "published")
        finally:
            _tidy(request.output, name, progress)


def _already_built(request: Request) -> str | None:
    """The release that this run would build, if it is current, was so until a person switched, or is the newest."""
    output, names = request.output, []
    for pointer in output.pointers():
        names.append(pointer.release)
        if not pointer.chosen:
            break
    for name in dict.fromkeys(names + _newest_finished(output)):
        if (manifest := output.intact(name)) and manifest.fingerprint == request.fingerprint:
            return None if _has_lost_its_baseline(request, manifest) else name
    return None


def _has_lost_its_baseline(request: Request, built: Manifest) -> bool:
    """Return whether an unpublished release is in another space only because the current release has changed since."""
    if request.current is None or request.current.space == built.space:
        return False
    if request.output.was_published(built.name):
        return False
    change = request.output.report(built.name).space_change
    return change is None or change.since != request.current.name


def _confirm(request: Request, name: str, progress: Progress) -> RunResult:
    """Say that the release `name` is already built, and publish it if it has never been current."""
    output = request.output
    if (current := output.current()) == name:
        progress.note(f"Nothing has changed since release {name}.")
    elif output.was_published(name):
        progress.note(f"Nothing has changed since release {name}. {current} stays current, as chosen with --use.")
        if current and not output.intact(current):
            progress.note(f"Warning: {current} is damaged, and its input is gone. Switch to another with --use.")
    else:  # it was held back, and is again unless the limits have changed; or its run died just before the switch
        with output.folder.refusing_if_unwritable():
            publish(output, name, request.config.limits)
        progress.note(f"Release {name} was already built, and is now current.")
        return RunResult(name, "published")
    return RunResult(name, "unchanged")


def _build_and_publish(request: Request, name: str, address: str | None, fresh: bool, progress: Progress) -> None:
    config, output = request.config, request.output
    folder, cache_sources = output.release(name), [] if fresh else _cache_sources(request)
    suspicious = any(output.is_finished(source) and not output.intact(source) for source in cache_sources)
    if suspicious:
        progress.note("An earlier release is damaged, so its files are checked before they are taken over.")
    try:
        _check_can_publish(output, name)
        with lease(folder, progress.read):
            mark_work(folder, request.tombstones)
            workspace = Workspace(folder, [output.release(source) for source in cache_sources], suspicious)
            with Cluster(address, config.resources, (folder, HEARTBEAT), preload_for(request, fresh)) as cluster:
                _build_despite_damage(request, Job(config, request.survey, workspace, cluster, progress), name, fresh)
            finish_erasing(output, progress, required=name)
            with progress.stage("publish"):
                publish(output, name, config.limits)
                progress.summary = f"release {name}"
    except InputError:
        if "apply" not in progress.seconds:  # else the input was sound, and the next run can take over the work on it
            with contextlib.suppress(OSError):
                remove(output, name)
        raise


def _check_can_publish(output: Output, name: str) -> None:
    """Refuse an output that is read-only or has no exclusive create. The trial's files go with the run's work."""
    trial = f"releases/{name}/{WORK}/{uuid.uuid4().hex}"
    with output.folder.refusing_if_unwritable():
        output.folder.write(f"{trial}.txt", b"")
    output.folder.check_exclusive_create(trial)


def _build_despite_damage(request: Request, job: Job, name: str, fresh: bool) -> None:
    """Build the release. If a stage meets a damaged file, build it again from the tasks that prove sound."""
    for _ in range(REBUILDS):
        try:
            build_release(request, job, name, fresh)
            return
        except Exception as error:
            if not isinstance(cause := root_cause(error), Damaged):
                raise
            job.progress.note(f"{cause.finding}. The work so far is checked, and what is damaged is done again.")
            job.workspace.start_over()
    build_release(request, job, name, fresh)


def _restore(output: Output, progress: Progress, last_try: bool) -> None:
    try:
        for uri in restore(output, last_try):
            progress.note(f"Restored the damaged file {uri} from another release.")
    except OSError as error:  # a damaged current release is then rebuilt, or the run is refused
        progress.note(f"Warning: damaged files could not be restored: {first_line(error)}")


def _cache_sources(request: Request) -> list[str]:
    """The current release, the newest finished one, and those that are unfinished, unless they have forgotten rows."""
    output = request.output
    current = [request.current.name] if request.current else []
    unfinished = sorted(set(output.names()) - set(output.finished()), reverse=True)
    names = dict.fromkeys(current + _newest_finished(output) + unfinished)
    return [name for name in names if is_up_to_date(output, name, request.tombstones)]


def _newest_finished(output: Output) -> list[str]:
    return next(([name] for name in reversed(output.names()) if output.is_finished(name)), [])


def _tidy(output: Output, name: str, progress: Progress) -> None:
    """Once a release is whole, published or not, no unfinished work is needed, and its files may mend older ones."""
    is_finished = False
    try:
        if is_finished := output.is_finished(name):
            _restore(output, progress, last_try=True)
            remove_work(output, name)
            sweep(output)
    except (OSError, UcanError) as error:  # the release stands, and the next run tidies again
        if is_finished:
            progress.note(f"Warning: work files in {output.folder.uri()} could not be removed: {first_line(error)}")
