"""The maps of other releases, for raw vectors that come from the embedding model of their time."""

import dataclasses
import functools
from typing import NamedTuple

from ucan_dist.align.model import Alignment, Framework
from ucan_dist.errors import InputError, ReleaseConflict, shortened
from ucan_dist.release.manifest import DESCRIPTION, WEIGHTS, Manifest
from ucan_dist.release.output import Output

OPEN_ALIGNMENTS = 4
"""This many stay in memory. Callers seldom lag behind by more than a few models."""


class EarlierMaps(NamedTuple):
    """Another release's alignment, and what its domains were first called in the space, if they have been renamed."""

    alignment: Alignment
    first_names: dict[str, str]


class OtherReleases:
    """Opens the alignments of an output's other releases, if they map into the space of the release `manifest`."""

    def __init__(self, output: Output, manifest: Manifest) -> None:
        self._manifest = manifest
        self._maps = functools.lru_cache(OPEN_ALIGNMENTS)(functools.partial(_open, output, manifest))

    def renamed(self, domain: str, release: str) -> str:
        """Return what a domain of `release` is called in this one."""
        if domain in self._manifest.shards:
            return domain
        return _renamed(domain, self._maps(release, "numpy").first_names, self._manifest.first_names)

    def alignment(self, release: str, framework: Framework) -> Alignment:
        """Return the alignment of `release`. It also knows a renamed domain by the name that it has now."""
        return self._maps(release, framework).alignment


def _renamed(domain: str, first_names: dict[str, str], other_first_names: dict[str, str]) -> str:
    first_name = first_names.get(domain, domain)
    return next((name for name, first in other_first_names.items() if first == first_name), first_name)


def _open(output: Output, manifest: Manifest, name: str, framework: Framework) -> EarlierMaps:
    try:
        folder, other = output.open(name)
    except InputError:
        raise InputError(
            f'The vector is said to belong to release "{shortened(name)}", which the output does not have. If it has '
            f"been removed, send a vector from the embedding model of release {manifest.name}."
        ) from None
    if other.space != manifest.space:
        raise ReleaseConflict(
            f"The vector belongs to release {name}, which is in space {other.space}, and release {manifest.name} is in "
            f"space {manifest.space}. Send a vector from the embedding model of release {manifest.name}.",
            manifest.name,
            manifest.space,
        )
    alignment = Alignment.from_files(other.read(folder, DESCRIPTION), other.read(folder, WEIGHTS), framework)
    former = {domain: _renamed(domain, manifest.first_names, other.first_names) for domain in manifest.shards}
    maps = {domain: alignment.maps[then] for domain, then in former.items() if then in alignment.maps}
    return EarlierMaps(dataclasses.replace(alignment, maps={**maps, **alignment.maps}), other.first_names)
