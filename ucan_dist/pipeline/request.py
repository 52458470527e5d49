"""Everything that can be known and checked about a run before Ray starts."""

import contextlib
from dataclasses import dataclass

from ucan_dist.config import Config
from ucan_dist.errors import InputError, unknown
from ucan_dist.pipeline.stored import StoredAlignment
from ucan_dist.store.hashing import fingerprint
from ucan_dist.store.input.survey import Survey, survey
from ucan_dist.store.manifest import ALIGNMENT_FILES, Damaged, Manifest
from ucan_dist.store.output import Output


@dataclass(frozen=True)
class Request:
    config: Config
    output: Output
    survey: Survey
    current: Manifest | None
    reused: StoredAlignment | None
    fingerprint: str
    """Equal for two runs that would build the same release."""

    @classmethod
    def of(cls, config: Config) -> "Request":
        output = Output(config.output)
        found = survey(config.input, config.columns, config.carried, output.folder)
        current = None
        if output.pointer():
            with contextlib.suppress(Damaged):
                current = output.open()[1]
        if config.index.factory:
            from ucan_dist.index.library import index_width, new_index

            new_index(index_width(found.reader.dimension, config.index.ranking == "csls"), config.index.factory)
        reused, foreign = None, None
        if config.align.reuse:
            source = Output(config.align.reuse)
            reused = _read_reused(source, config, found.reader.dimension)
            # An output's own alignment grows by the very run that reuses it, and that is no change of settings.
            foreign = source.folder.uri() != output.folder.uri() and reused.fingerprint
        settings = config.model_dump_json(
            exclude={"input": True, "output": True, "resources": True, "limits": True, "align": {"reuse"}}
        )
        return cls(config, output, found, current, reused, fingerprint(found.fingerprint, settings, foreign))

    def target(self, rows: dict[str, int]) -> str | None:
        """It stays pinned from release to release, so that stored aligned vectors keep roughly their meaning."""
        if self.config.align.target is not None and self.config.align.target not in rows and not self.reused:
            raise unknown("target domain", self.config.align.target, rows)
        if self.config.align.target is not None or self.current is None or self.reused:
            return self.config.align.target
        if self.current.target not in rows and not rows.keys().isdisjoint(self.current.shards):
            raise InputError(
                f'The target of the current release, "{self.current.target}", is not in the input. If that is meant, name another in align.target.'
            )
        return self.current.target if self.current.target in rows else None


def _read_reused(source: Output, config: Config, dimension: int) -> StoredAlignment:
    try:
        folder, manifest = source.open()
    except InputError as error:
        raise InputError(f"align.reuse has nothing to reuse. {error}") from None
    if manifest.dimension != dimension:
        raise InputError(
            f"The vectors have {dimension} dimensions, and the alignment in {config.align.reuse} has {manifest.dimension}."
        )
    if config.align.target not in (None, manifest.target):
        raise InputError(
            f'align.target is "{config.align.target}", and the reused alignment maps into "{manifest.target}". Drop one of the two settings.'
        )
    return StoredAlignment({name: manifest.read(folder, name) for name in ALIGNMENT_FILES})
