"""The records by which a release is compared with earlier ones."""

from typing import Literal

from ucan_dist.records.base import Record

LostFigure = Literal[
    "domain",
    "own_queries",
    "precision",
    "sampled_precision",
    "recall",
    "verdict",
    "between_sources",
    "rows",
    "rejected",
    "transfer",
    "linear_auc",
    "nonlinear_auc",
]
"""The figures that are compared between releases, from the one that matters most to search. See docs/report.md."""


class Precision(Record):
    """The share of a query's 10 nearest target rows that have its label, averaged over labels."""

    mean: float
    error: float
    """The standard error of `mean`."""
    chance: float
    """The precision that target rows picked at random would have."""
    queries: int
    """How many queries were scored."""


class VectorChange(Record):
    """How the raw vectors of a sample of ids have changed since an earlier release."""

    compared: int
    """How many sampled ids are in both releases."""
    moved: int
    """How many of the compared ids now have a clearly different vector."""
    neighbours_kept: float | None = None
    """How far the moved ids have the same nearest rows in their domain as before: 0 is chance, and 1 is all."""
    error: float = 0
    """The standard error of `neighbours_kept`."""

    @property
    def is_scrambled(self) -> bool:
        """Whether many ids have vectors that are unrelated to their earlier ones, as after a broken join.

        Retraining and a change of embedding model keep 0.3 or more, and a broken join 0. An ordinary night replaces a
        few percent of the vectors, far under a quarter. See docs/publishing.md.
        """
        if self.neighbours_kept is None or self.moved < max(12, self.compared / 4):
            return False
        return self.neighbours_kept + self.error < 0.15

    @property
    def is_retraining(self) -> bool:
        """Whether most ids have moved and have kept their neighbours, as under another embedding model."""
        return self.moved > self.compared / 2 and not self.is_scrambled


class Movement(Record):
    """How far the aligned vectors of a sample of ids, and their hits, have moved since an earlier release."""

    compared: int
    """How many sampled ids are in both releases."""
    cosine: float
    """The mean cosine between an id's earlier aligned vector and its present one."""
    hits_kept: float | None = None
    """The share of an id's 10 nearest sampled target rows that is the same, or None if the target has too few."""
    unrelated: float = 0
    """The share of the ids whose present vector has next to nothing to do with their earlier one."""


class SpaceChange(Record):
    """How a release relates to the one that was current when its run began."""

    since: str
    """That release's name."""
    kept: bool
    """Whether both are in one space, so that their aligned vectors can be compared."""
    problem: str | None = None
    """Why the space could not be kept. It is None if it was, or if `align.space: new` asked for another."""
    renamed: dict[str, str] = {}
    """The name that each renamed domain had in that release, by its present name."""
    retrained: list[str] = []
    """The domains whose raw vectors come from another embedding model than in that release."""
    movement: Movement | None = None
    """The mean over all domains, weighted by their rows. Only the sources count toward its hits."""


class DomainChecks(Record):
    """The measurements that decide whether a release is published.

    They are taken on the release's own rows, even when its alignment was fitted on an earlier input.
    """

    labelled: dict[str, int] = {}
    """How many rows have a value, by kept column."""
    precision: dict[str, Precision] = {}
    """The precision by label column, where enough rows share a label with the target. The target queries itself."""
    copies: float = 0
    """The share of rows that are near-identical to many others."""
    change: VectorChange | None = None
    """The change since the release that was current when the run began, or None if too few sampled ids are in both."""
    movement: Movement | None = None
    """How far the aligned vectors have moved since that release, or None if no sampled id is in both."""


class Loss(Record):
    """One figure that is worse than in an earlier release."""

    domain: str | None
    """The domain whose figure it is, or None for a figure of the whole release."""
    figure: LostFigure
    before: float | str
    after: float | str | None
    """This is None if the domain is gone, or the figure can no longer be measured."""
    clear: bool
    """Whether the loss is too large to come from the choice of test rows or from an ordinary night's changes."""


class Comparison(Record):
    """What got worse since an earlier release."""

    since: str
    """That release's name."""
    losses: list[Loss]
    """The clear losses come first. Each group is in the order of `LostFigure`, and then from the largest loss down."""
