"""Everything that can be known and checked about a run before Ray starts."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from ucan_dist.apps.recommend.visits import VisitsTable, open_visits
from ucan_dist.config import Align, Config
from ucan_dist.data.pairs import PairsTable
from ucan_dist.data.plan import InputPlan, plan_input
from ucan_dist.errors import InputError, first_line, unknown
from ucan_dist.pipeline.forgetting import without_forgotten
from ucan_dist.pipeline.plugins import check_plugins
from ucan_dist.pipeline.stored import StoredAlignment
from ucan_dist.release.manifest import DESCRIPTION, WEIGHTS, Manifest, read_manifest
from ucan_dist.release.output import Output
from ucan_dist.release.repair import readable_manifests
from ucan_dist.release.saved import SavedAlignment, is_output
from ucan_dist.release.tombstone_log import TombstoneLog
from ucan_dist.release.version import code_version
from ucan_dist.storage.damage import Damaged
from ucan_dist.storage.folder import Folder, check_reachable
from ucan_dist.storage.hashing import fingerprint


@dataclass(frozen=True)
class Request:
    """A run's settings, with the input, the tables and the earlier releases that they name."""

    config: Config
    output: Output
    survey: InputPlan
    visits: VisitsTable | None
    queries: PairsTable | None
    pairs: PairsTable | None
    current: Manifest | None
    """The manifest of the output's current release, if it has one."""
    reused: StoredAlignment | None
    """The alignment that `align.reuse` names."""
    fingerprint: str
    """It is equal for two runs that would build the same release."""
    tombstones: TombstoneLog
    """The output's log of forgotten rows, as the run found it."""

    @classmethod
    def of(cls, config: Config, dataset_plan: InputPlan | None = None) -> "Request":
        """List and check all that the settings name. `dataset_plan` takes the place of `config.input`."""
        for uri in filter(None, (config.output, config.input, config.align.reuse)):
            check_reachable(uri)
        output, user_code = Output(config.output), check_plugins(config)
        plan = dataset_plan or plan_input(config, output.folder)
        visits = open_visits(config)
        queries, pairs = (
            PairsTable(uri, config.reading(header=()), output.folder) if uri else None
            for uri in (config.queries, config.pairs)
        )
        current = _current(output)
        reused, origin = None, None
        if config.align.reuse:
            reused = _read_reused(config.align.reuse, config.align)
            # An output's own alignment grows by the very run that reuses it, and that is no change of settings.
            origin = "own" if Folder.at(config.align.reuse).uri() == output.folder.uri() else reused.fingerprint
        tombstones = TombstoneLog.read(output.folder)
        plan = without_forgotten(plan, tombstones, config, current)
        ignored = dict.fromkeys(("input", "output", "resources", "limits", "loggers"), True)
        settings = config.model_dump_json(exclude={**ignored, "align": {"reuse"}}), user_code
        tables = [table and table.fingerprint for table in (visits, queries, pairs)]
        whole = fingerprint(code_version(), plan.fingerprint, settings, origin, tables)
        request = cls(config, output, plan, visits, queries, pairs, current, reused, whole, tombstones)
        if not request.widths_may_differ:  # Otherwise the scan has to measure them first.
            request._check_width(plan.reader.dimension)
        return request

    @property
    def widths_may_differ(self) -> bool:
        """Whether each domain has its own width. In other runs, a domain of another width is taken for a fault."""
        reused_widths = set(self.reused.widths.values()) if self.reused else set()
        return bool(self.config.match or self.pairs) or len(reused_widths) > 1

    def _check_width(self, width: int) -> None:
        reused = self.reused
        if reused and reused.widths[reused.target] != width:
            raise InputError(
                f"The vectors have {width} dimensions, "
                f"and the alignment in {self.config.align.reuse} has {reused.widths[reused.target]}."
            )
        check_index_factory(self.config, reused.dimension if reused else width)

    @property
    def pairs_fingerprint(self) -> str | None:
        """Identifies the table of pairs, if the run has one."""
        return self.pairs.fingerprint if self.pairs else None

    def target(self, rows: dict[str, int], renamed: Mapping[str, str] | None = None) -> str | None:
        """Return the target, or None to leave it to the largest domain. It stays the same from release to release.

        `renamed` gives the earlier name of each renamed domain, once the ids have shown which those are. Until then,
        a target that is missing may be any of the new domains.
        """
        if self.reused:
            return self.reused.target
        if (named := self.config.align.target) is not None:
            if named not in rows:
                raise unknown("target domain", named, rows)
            return named
        if self.current is None:
            return None
        for name, earlier_name in (renamed or {}).items():
            if earlier_name == self.current.target:
                return name
        if rows.keys().isdisjoint(self.current.shards):
            return None
        if self.current.target not in rows:
            if renamed is None and rows.keys() - self.current.shards.keys():
                return None
            raise InputError(
                f'The target of the current release, "{self.current.target}", is not in the input. '
                "If that is meant, name another in align.target."
            )
        return self.current.target


def check_index_factory(config: Config, dimension: int) -> None:
    """Raise an `InputError` if FAISS cannot make the index that the user names, for aligned vectors of this width."""
    if config.index.factory:
        from ucan_dist.index.factory import check_factory
        from ucan_dist.index.library import index_width

        check_factory(config.index.factory, index_width(dimension, config.index.ranking == "csls"))


def check_without_input(config: Config) -> None:
    """Refuse settings that are at fault whatever the input is, before a Ray Dataset is computed for nothing."""
    for uri in filter(None, (config.output, config.align.reuse)):
        check_reachable(uri)
    check_plugins(config)
    open_visits(config)
    for uri in filter(None, (config.queries, config.pairs)):
        PairsTable(uri, config.reading(header=()))
    if config.align.reuse:
        _read_reused(config.align.reuse, config.align)


def _current(output: Output) -> Manifest | None:
    """Return the current release's manifest or, if that is damaged, the last sound one, so that the target stays."""
    try:
        for pointer in output.pointers():
            with contextlib.suppress(Damaged):
                if manifest := read_manifest(output.release(pointer.release)):
                    return manifest
    except PermissionError as error:
        raise InputError(f"Not allowed to read {output.folder.uri()}: {first_line(error)}") from None
    return None


def _read_reused(uri: str, align: Align) -> StoredAlignment:
    """Return the alignment at `uri`, which `align.reuse` names, after checking that it suits the other settings."""
    try:
        if is_output(uri):
            manifest, alignment = _current_alignment(Output(uri))
            freeze_target = manifest.settings["align"].get("freeze_target")
        else:
            saved = SavedAlignment.read(uri)
            alignment, freeze_target = StoredAlignment.of_saved(saved), saved.provenance.freeze_target
    except InputError as error:
        raise InputError(f"align.reuse has nothing to reuse. {error}") from None
    if not alignment.is_on_sphere:
        raise InputError(
            f"A release is searched by direction, and the alignment in {uri} was fitted with normalise=False. "
            "Fit it again without that setting."
        )
    if align.freeze_target and not freeze_target:
        raise InputError(
            f"align.freeze_target is set, and the alignment in {uri} was built without it, so its map "
            "may change the target's vectors. Drop one of the two settings."
        )
    if align.target not in (None, alignment.target):
        raise InputError(
            f'align.target is "{align.target}", and the reused alignment maps into "{alignment.target}". '
            "Drop one of the two settings."
        )
    return alignment


def _current_alignment(source: Output) -> tuple[Manifest, StoredAlignment]:
    try:
        folder, manifest = source.open()
        return manifest, StoredAlignment.of_release(folder, manifest)
    except Damaged as error:
        return _same_alignment_elsewhere(source, error)


def _same_alignment_elsewhere(source: Output, damage: Damaged) -> tuple[Manifest, StoredAlignment]:
    """Return a sound release that has the same maps as the damaged current one, and its alignment."""
    manifests, current = dict(readable_manifests(source)), source.current() or ""
    for name, manifest in manifests.items():
        stamps = {file: manifest.files[file] for file in (DESCRIPTION, WEIGHTS)}
        if current in manifests:
            is_same = all(manifests[current].files[file] == stamp for file, stamp in stamps.items())
        else:  # its manifest is what is damaged, so the files have to speak for themselves
            is_same = not any(stamp.fault(source.release(current), file) for file, stamp in stamps.items())
        if is_same:
            with contextlib.suppress(Damaged):
                return manifest, StoredAlignment.of_release(source.release(name), manifest)
    # Fitting again would move every aligned vector, which is what align.reuse is there to prevent.
    raise InputError(
        f"align.reuse cannot be used: {damage.finding}, and no other release there has the same alignment. "
        "Restore the file from a backup, switch to another release with `ucan releases --use`, or run once "
        "without align.reuse, which fits a new alignment and so changes the aligned vectors."
    ) from None
