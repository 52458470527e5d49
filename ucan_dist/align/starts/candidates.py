"""Listing the starts that a source may have, and holding what is learnt about it while they are compared."""

from dataclasses import dataclass

from ucan_dist.align.starts.closed_form import IDENTITY_WEIGHT, count_anchors
from ucan_dist.align.starts.cross_validation import Candidate
from ucan_dist.align.starts.label_free import LEAST_REFINING_ROWS, REFINING_STARTS, LabelFreeChooser
from ucan_dist.align.starts.matching import COUNTERPART_QUERIES, have_counterparts
from ucan_dist.align.starts.rotation_search import LEAST_ROWS
from ucan_dist.align.starts.target_geometry import TargetGeometry, centred_rows
from ucan_dist.data.split import Sample
from ucan_dist.evaluate.judging import ANCHORED_STARTS
from ucan_dist.evaluate.overlap import Overlap, overlap_by_geometry, overlap_by_labels
from ucan_dist.numerics.low_rank import Matrix

ROTATING_STARTS = (*ANCHORED_STARTS, "searched")
"""The starts that may rotate a source any distance. Labels choose one only if it retrieves them better than chance."""
PULLS = (0.3, IDENTITY_WEIGHT, 1.5)
"""How strongly an anchored rotation may be pulled toward the identity, in order of preference. A few label centroids
fix few directions, and only roughly, so real venues do best near 0.3. Domains that really are rotated need less."""
LEAST_TRANSPORT_ROWS = 30
"""Transport needs the source's covariance, which fewer rows cannot estimate."""
SELF_LEARNING_ANCHORS = 200
"""This many shared labels suggest names or spellings, and so rows with counterparts for self-learning to match."""


@dataclass
class SourceState:
    """What is known about one source while its start is being chosen. Fields named as in `Start` mean the same."""

    sample: Sample
    label_free: LabelFreeChooser
    overlap: Overlap
    candidates: list[str]
    """The names of the starts to compare, in order of preference."""
    winner: str
    paired: bool
    forced: bool
    """Whether the user named the start, and it can be fitted."""
    note: str
    rotation: Matrix | None = None
    """(d, d), from the rotation search."""
    searched_in_vain: bool = False
    labels_are_informative: bool = False
    """Whether any candidate retrieves the labels of held-out rows better than chance."""
    pull: float = PULLS[0]
    label_weight: float = 0
    compared: Candidate | None = None
    """The winner as it was cross-validated, if labels chose it."""


def list_candidates(source: Sample, geometry: TargetGeometry, requested: str) -> SourceState:
    """Return a source's first state. The starts that change least come first, and a later one must do better."""
    target = geometry.sample
    anchor_count = count_anchors(source, target)
    paired = len(source.rows) >= LEAST_ROWS and have_counterparts(
        centred_rows(source, COUNTERPART_QUERIES), geometry.counterpart_rows
    )
    geometric_overlap = overlap_by_geometry(source, target, geometry.cells) if requested == "overlap" else None

    label_free, unmet_need = LabelFreeChooser(source, geometry), ""
    if requested in ANCHORED_STARTS and anchor_count < 2:
        unmet_need = "two or more labels that the domain shares with the target"
    elif requested == "searched" and not can_search(source, target):
        unmet_need = f"{LEAST_ROWS} fitting rows in both the domain and the target"
    elif requested in REFINING_STARTS and not label_free.can_refine:
        unmet_need = f"{LEAST_REFINING_ROWS} fitting rows in both the domain and the target"
    elif requested == "overlap" and not geometric_overlap:
        unmet_need = "more rows in both the domain and the target"
    forced = requested != "auto" and not unmet_need

    candidates: list[str] = [requested] if forced else ["centre", "none"]
    if not forced and len(source.rows) >= LEAST_TRANSPORT_ROWS and not paired:
        candidates.append("transport")
    if not forced and anchor_count >= 2:
        candidates += ["self-learned", "anchored"] if anchor_count >= SELF_LEARNING_ANCHORS else ["anchored"]
    return SourceState(
        sample=source,
        label_free=label_free,
        overlap=geometric_overlap or overlap_by_labels(source, target) or Overlap.uniform(source, target),
        candidates=candidates,
        winner=candidates[0],
        paired=paired,
        forced=forced,
        note=f"The start {requested} was not used, because it needs {unmet_need}." if unmet_need else "",
    )


def can_search(source: Sample, target: Sample) -> bool:
    """Return whether both domains have the rows for the rotation search."""
    return min(len(sample.rows) - sample.test_rows for sample in (source, target)) >= LEAST_ROWS
