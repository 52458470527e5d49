"""A fitted alignment: one map for each domain, whichever method made it."""

from __future__ import annotations

import functools
import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, DTypeLike

from ucan_dist.align.maps import ClusterShifts, DomainMap
from ucan_dist.align.provenance import Provenance
from ucan_dist.data.arrays import as_domains, as_matrix, group_rows
from ucan_dist.data.domain_arrays import DomainArrays, ragged_rows
from ucan_dist.errors import InputError, unknown
from ucan_dist.numerics.low_rank import LowRank
from ucan_dist.numerics.sphere import unit
from ucan_dist.records import BetweenSources, DomainReport, Gain, QueryTest, Ranking
from ucan_dist.storage.hashing import checksum, fingerprint

if TYPE_CHECKING:
    import pandas as pd

    from ucan_dist.align.batched import BatchedMaps

Framework = Literal["torch", "numpy"]
NUMPY_BLOCK_ROWS = 4_096
"""NumPy maps this many rows in one call: enough to hide the call's cost, and few enough to keep the copies small."""


@dataclass(frozen=True, repr=False)
class Alignment:
    """Maps every domain into the target's space, where the rows of any two domains can be compared."""

    method: str
    target: str
    maps: Mapping[str, DomainMap]
    domains: Mapping[str, DomainReport]
    """Each domain's verdict and figures, from rows that the fit never saw."""
    ranking: Ranking = "cosine"
    """The ranking that served cross-domain search better."""
    between_sources: BetweenSources | None = None
    queries: QueryTest | None = None
    """With `between_sources`, the further tests of `fit`. A release has its own in its report."""
    provenance: Provenance = field(default_factory=Provenance, compare=False)
    """What the pictures and `align.reuse` need. `to_files` leaves it out, since a release stores it in other files."""

    def __repr__(self) -> str:
        verdicts = "".join(f", {count} {verdict}" for verdict, count in self.verdicts.items())
        text = f"{len(self.maps)} domains into {self.target!r}, {self.dimension} dimensions, method {self.method}"
        if (gain := self.gain) and gain.raw is not None:
            verdicts += f", {gain.measure} {gain.raw:.3f} -> {gain.aligned:.3f}"
        return f"<Alignment of {text}{verdicts}>"

    def _repr_html_(self) -> str:
        """Return the verdicts, figures and pictures that a notebook shows."""
        from ucan_dist.report.inline import draw_inline

        return draw_inline(self)

    def summary(self) -> pd.DataFrame:
        """Return a data frame with a row for each domain: its verdict, and its figures on held-out rows."""
        from ucan_dist.report.domain_table import domain_table

        return domain_table(self.domains)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the alignment as one file, at a local path or any fsspec URI. `load` and `align.reuse` read it.

        If `path` is a folder, the file goes into it. An earlier saved alignment is replaced, and no other file is.
        """
        from ucan_dist.release.saved import SavedAlignment

        SavedAlignment(self.to_files(), self.provenance).write(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Alignment:
        """Return the alignment that was saved at `path`. That may also be a release, or the output of a run."""
        from ucan_dist.release.saved import SavedAlignment

        map_files, provenance = SavedAlignment.read(path)
        return replace(cls.from_files(*map_files), provenance=provenance)

    @property
    def verdicts(self) -> dict[str, int]:
        """How many source domains have each verdict, the worst first."""
        return dict(sorted(Counter(self.domains[name].verdict for name in self.maps if name != self.target).items()))

    @property
    def gain(self) -> Gain | None:
        """How much better the sources' search into the target is than with the raw vectors, on average."""
        return Gain.mean_of(domain.gain for domain in self.domains.values())

    @property
    def dimension(self) -> int:
        """The width of the aligned vectors."""
        return len(self.maps[self.target].bias)

    @property
    def widths(self) -> dict[str, int]:
        """The width of each domain's raw vectors."""
        return {name: len(domain_map.matrix) for name, domain_map in self.maps.items()}

    def transform(self, vectors: ArrayLike, domains: ArrayLike) -> np.ndarray:
        """Return aligned float32 unit rows (n, d). `domains` holds a name for each row, or is one name for all."""
        allow_zero = not self.maps[self.target].sphere
        if ragged := ragged_rows(vectors, domains):  # The rows are of domains with different widths.
            arrays, aligned = DomainArrays(ragged, domains, allow_zero), np.empty((len(ragged), self.dimension), "f4")
            for name, rows in arrays.rows.items():
                aligned[rows] = self.transform(arrays.vectors(name, np.arange(len(rows))), name)
            return aligned
        matrix = as_matrix(vectors, allow_zero)
        return self.apply(matrix, group_rows(as_domains(domains, len(matrix))), grouped=False)

    def apply(
        self, vectors: np.ndarray, groups: Mapping[str, np.ndarray], dtype: DTypeLike = np.float32, grouped: bool = True
    ) -> np.ndarray:
        """Return the aligned rows for `vectors`, which must be finite float32. `groups` has each domain's row numbers.

        The result has the groups one after another, or without `grouped`, the order of `vectors`.
        """
        for domain in groups:
            if domain not in self.maps:
                raise unknown("domain", domain, self.maps)
            if vectors.shape[1] != (width := len(self.maps[domain].matrix)):
                raise InputError(
                    f'The vectors have {vectors.shape[1]} dimensions, and the alignment {width} for "{domain}".'
                )
        out = np.empty((sum(map(len, groups.values())), self.dimension), dtype)
        in_numpy = isinstance(self.maps[self.target].bias, np.ndarray)
        (self._apply_in_numpy if in_numpy else self._batched.apply)(vectors, groups, out, grouped)
        return out

    def _apply_in_numpy(
        self, vectors: np.ndarray, groups: Mapping[str, np.ndarray], out: np.ndarray, grouped: bool
    ) -> None:
        """Do what `BatchedMaps.apply` does, one domain at a time, which is quicker for the few rows of a query."""
        position = 0
        for domain, rows in groups.items():
            domain_map: Any = self.maps[domain]
            for start in range(0, len(rows), NUMPY_BLOCK_ROWS):
                block = rows[start : start + NUMPY_BLOCK_ROWS]
                destinations = slice(position, position + len(block)) if grouped else block
                out[destinations] = domain_map(unit(vectors[block]) if domain_map.sphere else vectors[block])
                position += len(block)

    @functools.cached_property
    def _batched(self) -> BatchedMaps:
        from ucan_dist.align.batched import BatchedMaps

        return BatchedMaps(self.maps)

    def to_files(self) -> tuple[bytes, bytes]:
        """Return the description as JSON, and the weights as safetensors.

        Tensor "3.0" is the matrix of the fourth domain in the description, "3.1" its bias, and the rest its layers.
        If its description says "clusters", the three tensors of its `ClusterShifts` follow those. It says "width" if
        the domain's raw vectors are not as wide as the aligned ones. If it says "rank", the matrix is a `LowRank`,
        and "3.left", "3.right" and any "3.scale" take the place of "3.0".
        """
        domains: dict[str, Any] = {}
        tensors: dict[str, np.ndarray] = {}
        for number, (name, domain_map) in enumerate(self.maps.items()):
            parameters = _parameters(domain_map)
            tensors |= {f"{number}.{key}": tensor for key, tensor in parameters.items()}
            domains[name] = {
                "fingerprint": fingerprint(list(map(checksum, parameters.values())), domain_map.residual),
                "layers": len(domain_map.layers),
                "residual": domain_map.residual,
                "sphere": domain_map.sphere,
                "report": self.domains[name].model_dump(mode="json"),
            } | ({"clusters": len(domain_map.clusters.shifts)} if domain_map.clusters else {})
            if len(domain_map.matrix) != self.dimension:
                domains[name]["width"] = len(domain_map.matrix)
            if isinstance(domain_map.matrix, LowRank):
                domains[name]["rank"] = domain_map.matrix.rank
        description = {"method": self.method, "target": self.target, "ranking": self.ranking, "domains": domains}
        tests = {"between_sources": self.between_sources, "queries": self.queries}
        description |= {name: test.model_dump(mode="json") for name, test in tests.items() if test}
        return json.dumps(description, indent=1).encode(), safetensors.numpy.save(tensors)

    @classmethod
    def from_files(cls, description: bytes, weights: bytes, framework: Framework = "torch") -> Alignment:
        """Return the alignment that `to_files` wrote. In NumPy it can transform vectors without importing torch."""
        stored = json.loads(description)
        tensors: dict[str, Any] = safetensors.numpy.load(weights)
        if framework == "torch":
            import torch

            tensors = {name: torch.from_numpy(array) for name, array in tensors.items()}
        maps, reports = {}, {}
        for number, (name, domain) in enumerate(stored["domains"].items()):
            count = 2 + domain["layers"]
            bias, *layers = (tensors[f"{number}.{index}"] for index in range(1, count))
            if "rank" in domain:
                matrix = LowRank(tensors.get(f"{number}.scale"), tensors[f"{number}.left"], tensors[f"{number}.right"])
            else:
                matrix = tensors[f"{number}.0"]
            clusters = None
            if "clusters" in domain:
                clusters = ClusterShifts(*(tensors[f"{number}.{count + index}"] for index in range(3)))
            maps[name] = DomainMap(matrix, bias, tuple(layers), domain["residual"], domain["sphere"], clusters)
            reports[name] = DomainReport.model_validate(domain["report"])
        between = BetweenSources.model_validate(stored["between_sources"]) if "between_sources" in stored else None
        queries = QueryTest.model_validate(stored["queries"]) if "queries" in stored else None
        return cls(stored["method"], stored["target"], maps, reports, stored["ranking"], between, queries)


def _parameters(domain_map: DomainMap) -> dict[str, np.ndarray]:
    """Return a map's tensors as arrays, under the last part of the names that they are stored by."""
    matrix, clusters = domain_map.matrix, vars(domain_map.clusters).values() if domain_map.clusters else ()
    tensors: dict[str, Any] = dict(vars(matrix)) if isinstance(matrix, LowRank) else {"0": matrix}
    tensors |= {str(index): tensor for index, tensor in enumerate((domain_map.bias, *domain_map.layers, *clusters), 1)}
    return {
        key: np.ascontiguousarray(tensor if isinstance(tensor, np.ndarray) else tensor.cpu().numpy())
        for key, tensor in tensors.items()
        if tensor is not None
    }
