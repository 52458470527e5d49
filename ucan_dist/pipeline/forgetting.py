"""How a run keeps forgotten rows out of its release.

Its reader leaves out the rows that have a tombstone when the run begins, and it takes work over only from releases that
have been erased. Rows that are forgotten while it runs are erased from the finished release before that is published.
"""

from ucan_dist.apps.forget.erasure import RUN_MARK, erase, has_work
from ucan_dist.config import Config
from ucan_dist.data.plan import InputPlan
from ucan_dist.data.tombstones import Tombstones
from ucan_dist.errors import UcanError
from ucan_dist.progress import Progress
from ucan_dist.release.manifest import Manifest
from ucan_dist.release.output import Output
from ucan_dist.release.saved import is_output
from ucan_dist.release.tombstone_log import TombstoneLog
from ucan_dist.storage.folder import Folder


def without_forgotten(plan: InputPlan, log: TombstoneLog, config: Config, current: Manifest | None) -> InputPlan:
    """Return the plan that leaves out the rows that the output has forgotten, or the one that `align.reuse` names.

    Finished work is of no use after a tombstone has been taken back, or if the other output has tombstones that this
    one lacks, since nobody has erased it for those.
    """
    own, foreign, reuse = log.after(), Tombstones(), config.align.reuse
    if reuse and Folder.at(reuse).uri() != log.output.uri() and is_output(reuse):
        foreign = TombstoneLog.read(Folder.at(reuse)).after() - own
    revision = [log.last_restore, foreign.as_json()] if log.last_restore or foreign else None
    return plan.without((own | foreign).under_names(current.first_names if current else {}), revision)


def mark_work(folder: Folder, log: TombstoneLog) -> None:
    """Record in an unfinished release which tombstones its run obeys, so that a later run may take its work over."""
    if log.mark:
        folder.write(RUN_MARK, log.mark.encode())


def erased_mark(log: TombstoneLog, first_names: dict[str, str], current: Manifest | None) -> str | None:
    """Return `Manifest.erased` for a new release. The reader could not know of a domain that was renamed tonight."""
    tombstones, known_names = log.after(), current.first_names if current else {}
    return None if tombstones.under_names(first_names) - tombstones.under_names(known_names) else log.mark


def finish_erasing(output: Output, progress: Progress, required: str | None = None) -> None:
    """Erase whatever has a tombstone and is still in some release. Only a failure in the `required` one is raised."""
    if not has_work(output, TombstoneLog.read(output.folder)):
        return
    with output.folder.refusing_if_unwritable():
        failed = erase(output, progress).failed
    if required in failed:
        raise UcanError(
            f"Rows were forgotten during the run, and cannot be erased from its release. {failed[required]}"
        )
    for name, cause in failed.items():
        progress.note(f"Warning: release {name} still has forgotten rows, which readers hide. {cause}")
