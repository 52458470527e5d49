"""One run: find that there is nothing to do, or build a release and publish it."""

import contextlib

from ucan_dist.config import Config
from ucan_dist.errors import InputError, UcanError, explaining
from ucan_dist.pipeline.build import build_release
from ucan_dist.pipeline.cluster import Cluster
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.progress import Progress
from ucan_dist.pipeline.request import Request
from ucan_dist.store.cleanup import remove, remove_work, sweep
from ucan_dist.store.folder import Folder
from ucan_dist.store.lease import HEARTBEAT, lease
from ucan_dist.store.output import Output
from ucan_dist.store.publishing import publish
from ucan_dist.store.workspace import Workspace


def run_pipeline(config: Config, address: str | None, fresh: bool) -> str:
    """The name of the release that answers to this input and these settings."""
    with explaining():
        progress, request = Progress(), Request.of(config)
        for note in request.survey.notes:
            progress.note(note)
        built = None if fresh else _already_built(request)
        name = built or request.output.new_name()
        try:
            if built:
                _confirm(request, name, progress)
            else:
                _build_and_publish(request, name, address, fresh, progress)
        finally:
            _tidy(request.output, name)
        return name


def _already_built(request: Request) -> str | None:
    """The release that this run would build, if it is current, was so until a person switched, or is the newest."""
    output, names = request.output, []
    for pointer in output.pointers():
        names.append(pointer.release)
        if not pointer.chosen:
            break
    for name in dict.fromkeys(names + _newest_finished(output)):
        if (manifest := output.intact(name)) and manifest.fingerprint == request.fingerprint:
            return name
    return None


def _confirm(request: Request, name: str, progress: Progress) -> None:
    output = request.output
    if (current := output.current()) == name:
        progress.note(f"Nothing has changed since release {name}.")
    elif any(pointer.release == name for pointer in output.pointers()):
        progress.note(f"Nothing has changed since release {name}. {current} stays current, as chosen with --use.")
    else:  # it was held back, and is again unless the limits have changed; or its run died just before the switch
        publish(output, name, request.config.limits)
        progress.note(f"Release {name} was already built, and is now current.")


def _build_and_publish(request: Request, name: str, address: str | None, fresh: bool, progress: Progress) -> None:
    config, output = request.config, request.output
    folder, donors = output.release(name), [] if fresh else _donors(request)
    try:
        with lease(folder):
            with Cluster(address, config.resources, marker=(folder, HEARTBEAT)) as cluster:
                build_release(request, Job(config, request.survey, Workspace(folder, donors), cluster, progress), name)
            with progress.stage("publish"):
                publish(output, name, config.limits)
                progress.summary = f"release {name}"
    except InputError:
        if "apply" not in progress.seconds:  # else the input was sound, and the next run can take over the work on it
            with contextlib.suppress(OSError):
                remove(output, name)
        raise


def _donors(request: Request) -> list[Folder]:
    """The current release, the newest finished one, and those that are unfinished."""
    output = request.output
    current = [request.current.name] if request.current else []
    unfinished = sorted(set(output.names()) - set(output.finished()), reverse=True)
    return [output.release(name) for name in dict.fromkeys(current + _newest_finished(output) + unfinished)]


def _newest_finished(output: Output) -> list[str]:
    return next(([name] for name in reversed(output.names()) if output.is_finished(name)), [])


def _tidy(output: Output, name: str) -> None:
    """Once a release is whole, published or not, no earlier run's unfinished work is needed."""
    with contextlib.suppress(OSError, UcanError):  # the release stands, and the next run tidies again
        if output.is_finished(name):
            remove_work(output, name)
            sweep(output)
