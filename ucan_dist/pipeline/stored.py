"""An alignment as files. The driver needs only its description, and so can do without torch when nothing is trained."""

import contextlib
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from ucan_dist.data.lineage import Lineage
from ucan_dist.data.reference_rows import ReferenceRows
from ucan_dist.records import DomainReport, Ranking
from ucan_dist.release.fit_history import HISTORY_FILES, merge_history
from ucan_dist.release.manifest import DESCRIPTION, LINEAGE, PLOT_DATA, SPACE_ID_DIGITS, WEIGHTS, Manifest, Stamp
from ucan_dist.release.reference import read_reference
from ucan_dist.release.saved import SavedAlignment
from ucan_dist.release.workspace import WORK
from ucan_dist.report.plot_data import PlotData, TrialScores
from ucan_dist.storage.damage import Damaged
from ucan_dist.storage.folder import Folder
from ucan_dist.storage.hashing import fingerprint

if TYPE_CHECKING:
    from ucan_dist.align.model import Alignment

CALIBRATION = f"{WORK}/calibration.safetensors"
CALIBRATION_QUERIES = 4_096
"""The aligned rows that the other domains lend to a shard, to measure its recall and to find its hubs."""


@dataclass(frozen=True)
class StoredAlignment:
    """An alignment's files by their names in a release, and what the description among them says."""

    files: dict[str, bytes]
    seed: int
    """The one that split the rows when the maps were fitted."""
    space: str = ""
    """The id of the space that the maps lead into. It is empty until that has been settled."""
    first_names: dict[str, str] = field(default_factory=dict)
    """As in a `Manifest`."""
    reference: dict[str, ReferenceRows] = field(default_factory=dict)
    """Rows that the maps are known to fit, if they come from a release."""

    @classmethod
    def of_release(cls, folder: Folder, manifest: Manifest) -> "StoredAlignment":
        """Read a release's alignment, or raise `Damaged` if the maps themselves are damaged."""
        files = {name: manifest.read(folder, name) for name in (DESCRIPTION, WEIGHTS)}
        for name in manifest.files.keys() & {PLOT_DATA, LINEAGE, *HISTORY_FILES}:
            with contextlib.suppress(Damaged):  # The pictures are drawn again, so only the record of the fit is lost.
                files[name] = manifest.read(folder, name)
        seed, reference = manifest.settings["align"]["seed"], read_reference(folder, manifest)
        return cls(files, seed, manifest.space, manifest.first_names, reference)

    @classmethod
    def of_saved(cls, saved: SavedAlignment) -> "StoredAlignment":
        """Return an alignment that was read on its own. One from `fit` has a space whose id follows from its maps."""
        provenance, files = saved.provenance, dict(zip((DESCRIPTION, WEIGHTS), saved.map_files, strict=True))
        if provenance.lineage:
            files[LINEAGE] = provenance.lineage.to_bytes()
        stored = cls(files, provenance.seed, first_names=dict(provenance.first_names))
        reference = {
            name: replace(rows, map_fingerprint=stored.maps[name]) for name, rows in provenance.reference.items()
        }
        return replace(stored, space=provenance.space or stored.fingerprint[:SPACE_ID_DIGITS], reference=reference)

    @functools.cached_property
    def _described(self) -> dict[str, Any]:
        return json.loads(self.files[DESCRIPTION])

    @property
    def method(self) -> str:
        return self._described["method"]

    @property
    def target(self) -> str:
        return self._described["target"]

    @property
    def is_on_sphere(self) -> bool:
        """Whether the maps work on directions, as all do but those from `fit` with `normalise=False`."""
        return self._described["domains"][self.target]["sphere"]

    @property
    def ranking(self) -> Ranking:
        return self._described["ranking"]

    @functools.cached_property
    def maps(self) -> dict[str, str]:
        """The fingerprint of each domain's map."""
        return {name: domain["fingerprint"] for name, domain in self._described["domains"].items()}

    @functools.cached_property
    def reports(self) -> dict[str, DomainReport]:
        """Each domain's report from when its map was fitted."""
        domains = self._described["domains"]
        return {name: DomainReport.model_validate(domain["report"]) for name, domain in domains.items()}

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.maps)

    @functools.cached_property
    def dimension(self) -> int:
        """The width of the aligned vectors, which is that of any map's bias."""
        header_bytes = int.from_bytes(
            self.files[WEIGHTS][:8], "little"
        )  # A safetensors file begins with a JSON header.
        return json.loads(self.files[WEIGHTS][8 : 8 + header_bytes])["0.1"]["shape"][0]

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        """The width of each domain's raw vectors."""
        return {name: domain.get("width", self.dimension) for name, domain in self._described["domains"].items()}

    @property
    def map_files(self) -> tuple[bytes, bytes]:
        """The arguments of `Alignment.from_files`."""
        return self.files[DESCRIPTION], self.files[WEIGHTS]

    @functools.cached_property
    def lineage(self) -> Lineage | None:
        """What the maps were fitted on. Version 0.1 did not record it."""
        return Lineage.from_bytes(self.files[LINEAGE]) if LINEAGE in self.files else None

    @property
    def fitted_hashes(self) -> dict[str, np.ndarray]:
        """`SampledRows.fitted` for each domain, as far as it is known."""
        return {name: rows.hashes for name, rows in self.lineage.domains.items()} if self.lineage else {}

    def in_space(self, space: str, first_names: Mapping[str, str]) -> "StoredAlignment":
        """Return the same alignment as one of the space with this id."""
        return replace(
            self, space=space, first_names={name: first for name, first in first_names.items() if name != first}
        )

    def with_maps(self, map_files: tuple[bytes, bytes]) -> "StoredAlignment":
        """Return the alignment with another description and other weights, and the same records of its fit."""
        return replace(self, files=self.files | dict(zip((DESCRIPTION, WEIGHTS), map_files, strict=True)))

    def with_records(self, renamed: Mapping[str, str], new: "StoredAlignment | None" = None) -> "StoredAlignment":
        """Return the alignment with the records of its fit brought in line with its maps.

        `renamed` has the earlier name of each renamed domain. `new` is the fit that has given it some of its maps.
        """
        kept = {renamed.get(name, name): name for name in self.maps if not new or name not in new.maps}
        files = self.files | merge_history(self.files, new.files if new else {}, kept)
        if plot_data := self.plot_data() or (new and new.plot_data()):  # The check stage keeps only the trials in it.
            plots = {kept[name]: plot for name, plot in plot_data.domains.items() if name in kept}
            plots |= new_data.domains if new and (new_data := new.plot_data()) else {}
            files[PLOT_DATA] = plot_data.model_copy(update={"domains": plots}).model_dump_json().encode()
        if self.lineage:
            domains = {kept[name]: rows for name, rows in self.lineage.domains.items() if name in kept}
            if new and new.lineage:
                first, added = self.lineage.domains[self.target], new.lineage.domains[self.target]
                domains |= {
                    **new.lineage.domains,
                    self.target: first._replace(hashes=np.union1d(first.hashes, added.hashes)),
                }
            files[LINEAGE] = Lineage(self.lineage.recipe, domains).to_bytes()
        return replace(self, files=files)

    def plot_data(self) -> PlotData | None:
        return PlotData.model_validate_json(self.files[PLOT_DATA]) if PLOT_DATA in self.files else None

    def trials(self) -> dict[str, list[TrialScores]]:
        """Return the settings that the search tried, by domain."""
        plot_data = self.plot_data()
        return {name: plot.tried for name, plot in plot_data.domains.items()} if plot_data else {}

    def place(self, folder: Folder) -> "PlacedAlignment":
        """Write the maps into the folder of the release that is being built."""
        maps = {name: self.files[name] for name in (DESCRIPTION, WEIGHTS)}
        return PlacedAlignment(folder.uri(), self.fingerprint).with_files(maps)


@dataclass(frozen=True)
class PlacedAlignment:
    """Small enough to send with every task. A worker reads each file once."""

    uri: str
    fingerprint: str
    stamps: tuple[tuple[str, Stamp], ...] = ()

    def with_files(self, files: Mapping[str, bytes]) -> "PlacedAlignment":
        for name, data in files.items():
            Folder.at(self.uri).write(name, data)
        stamps = tuple((name, Stamp.of(data)) for name, data in files.items())
        return PlacedAlignment(self.uri, self.fingerprint, self.stamps + stamps)

    def with_calibration_queries(self, queries: Mapping[str, np.ndarray]) -> "PlacedAlignment":
        return self.with_files({CALIBRATION: safetensors.numpy.save({f"of {name}": queries[name] for name in queries})})

    def read(self, name: str) -> bytes:
        return dict(self.stamps)[name].read(Folder.at(self.uri), name)

    def alignment(self) -> "Alignment":
        return _load(self)

    def calibration_queries(self, domain: str) -> np.ndarray:
        """Return aligned rows (rows, d) of the other domains, which stand in for the queries that `domain` will get."""
        lent = _calibration_queries(self)
        rows = np.concatenate([lent[name][: 0 if name == f"of {domain}" else None] for name in sorted(lent)])
        return rows[:: max(1, len(rows) // CALIBRATION_QUERIES)][:CALIBRATION_QUERIES]


@functools.lru_cache(1)
def _load(placed: PlacedAlignment) -> "Alignment":
    from ucan_dist.align.model import Alignment

    return Alignment.from_files(placed.read(DESCRIPTION), placed.read(WEIGHTS))


@functools.lru_cache(1)
def _calibration_queries(placed: PlacedAlignment) -> dict[str, np.ndarray]:
    return safetensors.numpy.load(placed.read(CALIBRATION))
