"""A release's report, and its record of each domain."""

from typing import Literal

from pydantic import Field, computed_field

from ucan_dist.records.base import Record
from ucan_dist.records.checks import Comparison, DomainChecks, SpaceChange
from ucan_dist.records.scores import BackTest, BetweenSources, Figures, Gain, QueryTest
from ucan_dist.records.stages import Traffic

Verdict = Literal["target", "verified", "unverified", "failed"]
Ranking = Literal["cosine", "csls"]
MapOrigin = Literal["fitted", "kept", "carried"]

PAGE = "report.html"
"""The name of the HTML report in a release's folder."""

SNAPSHOTS = (0.03, 0.1, 0.3, 0.6)
"""The shares of the training steps at which the report's sample rows are recorded, to plot training over time.

Each is two or three times the last, so that the plots show the early steps as well as the late ones. Stored plot data
has one frame for each, so the values are part of the stored format.
"""


class DomainBound(Record):
    """A bound on how well the non-linear probe may find a domain, and what the domain scores without it."""

    max_domain_auc: float
    without: Figures
    """The scores, on the same test rows, of the start that is best for retrieval."""


class DomainReport(Record):
    """How one domain was mapped into the target, and how well that worked."""

    rows: int
    verdict: Verdict
    reason: str
    """Why the domain has its verdict and, unless it is verified, what to do."""
    start: str
    """The name of the initial map, from which training begins."""
    pull: float | None = None
    """How strongly the start's rotation was pulled toward the identity, if the start is "anchored"."""
    label_weight: float | None = None
    """The weight of the domain's own label directions, or None if it has only the target's weighting."""
    alpha: float | None = None
    """The chosen weight of the loss that keeps rows near their start (the cosine term), or None if not trained."""
    setting: dict[str, float] = {}
    """The other hyperparameters that the search chose."""
    origin: MapOrigin = "fitted"
    """Whether this run fitted the map, kept an earlier one as it was, or carried one over to retrained vectors."""
    paired: bool = False
    """Whether rows were found to have counterparts in the target, as translations do."""
    pairs: int | None = None
    """How many known pairs the sample had, held-out ones included, or None without `match` and `pairs`."""
    test_rows: int = 0
    before: Figures = Figures()
    """The scores of the raw vectors."""
    after: Figures = Figures()
    """The scores of the aligned vectors."""
    gain: Gain | None = None
    """The gain of a search from the test rows into the target. It is None without labels or known pairs to test on."""
    query_gain: Gain | None = None
    """The gain on those of the user's own queries that lead from this domain to the target, or back."""
    bound: DomainBound | None = None
    """This is None unless `align.max_domain_auc` was set."""
    baselines: dict[str, Figures] = {}
    """The scores of other methods on the same test rows, by method."""
    csls_gain: tuple[float, float] | None = None
    """How much ranking by CSLS instead of cosine adds to precision on validation rows, and its standard error."""
    recall: float | None = None
    """The recall@10 of the domain's worst shard against exact search."""
    checks: DomainChecks | None = None
    """This is None in a result of `fit`, and in a release of version 0.1."""


class RowCounts(Record):
    """How many input rows a run read, and how many of those are indexed, rejected and forgotten."""

    read: int
    indexed: int
    rejected: int
    forgotten: int = Field(0, exclude_if=lambda count: not count)
    """The rows that `ucan forget` has kept out of the release, or has erased from it since. JSON omits a zero."""


class Report(Record):
    """What a release holds, how well each domain was aligned, and what the run cost."""

    release: str
    """The release's name."""
    aligned: str
    """The path or URI of the folder of Parquet files that holds the aligned vectors."""
    target: str
    """The domain into whose space the others are mapped."""
    space: str = ""
    """The id of the space that the aligned vectors are in. Vectors with the same id can be compared across releases."""
    space_change: SpaceChange | None = None
    """This is None for an output's first release."""
    dimension: int
    """The width of the aligned vectors."""
    widths: dict[str, int] = {}
    """The width of the raw vectors of each domain where that is another."""
    ranking: Ranking
    rows: RowCounts
    rejected: dict[str, int]
    """How many rows were rejected, by reason."""
    rejected_examples: dict[str, str] = {}
    """Where in the input one rejected row is, by reason."""
    domains: dict[str, DomainReport]
    between_sources: BetweenSources | None = None
    queries: QueryTest | None = None
    reused: str | None = None
    """The output whose alignment was applied, or None if this run fitted its own."""
    back_test: BackTest | None = None
    held_back: list[str] = []
    """Why the release was not made current when it was built."""
    warnings: list[str] = []
    """Faults in domains that are too small, or too thinly labelled, to hold the release back."""
    comparison: Comparison | None = None
    """What got worse since the release that was current. This is None if there was none, and in version 0.1."""
    seconds: dict[str, float]
    """The wall-clock time of each stage."""
    traffic: dict[str, Traffic]
    """The bytes that each stage read and wrote."""
    has_page: bool = False

    @computed_field  # type: ignore[prop-decorator]
    @property
    def gain(self) -> Gain | None:
        """The mean gain of the source domains."""
        return Gain.mean_of(domain.gain for domain in self.domains.values())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def page(self) -> str | None:
        """The path or URI of the HTML report, which is beside the aligned folder, or None if none was stored."""
        if not self.has_page:
            return None
        parent, slash, _ = self.aligned.rpartition("/")
        return parent + slash + PAGE
