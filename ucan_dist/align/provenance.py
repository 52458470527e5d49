"""What an alignment carries beside its maps, so that it can be pictured, and reused safely by a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ucan_dist.data.lineage import Lineage
from ucan_dist.data.reference_rows import ReferenceRows


@dataclass(frozen=True)
class Provenance:
    """How an alignment was fitted, and on what. None of it is needed to apply the maps."""

    seed: int = 0
    """The one that split the rows when the maps were fitted."""
    freeze_target: bool = False
    space: str = ""
    """The id of the space that the maps lead into. It is empty unless they come from a release."""
    first_names: Mapping[str, str] = field(default_factory=dict)
    """The name with which each renamed domain entered that space, by its present name."""
    lineage: Lineage | None = None
    """Which rows the fit has used, so that a run which reuses the maps tests them on others."""
    reference: Mapping[str, ReferenceRows] = field(default_factory=dict)
    """A few raw rows of each domain, by which such a run notices vectors from another embedding model."""
    plot_data: bytes | None = None
    """The report's `PlotData` as JSON. Its first frame has the raw rows, and its last the aligned ones."""
