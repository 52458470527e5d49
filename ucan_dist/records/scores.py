"""The records of how well the maps hide the domain, and of how well search and recommendation work with them."""

import math
from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import Annotated, Literal

from pydantic import AfterValidator, computed_field

from ucan_dist.records.base import Record

Measure = Literal["precision", "recall"]
Outcome = Literal["better", "same", "worse"]
Rounded = Annotated[float, AfterValidator(lambda value: round(value, 4))]

INTERVAL_Z = 1.96
"""A 95% interval reaches this many standard errors to each side."""


class Figures(Record):
    """The scores of one source against the target, on test rows. A score is None if rows or labels are too few."""

    linear_auc: float | None = None
    """The AUC of a linear classifier that tells the two domains apart: 0.5 if it cannot. The papers' removed AUC."""
    nonlinear_auc: float | None = None
    """The same AUC for a non-linear classifier."""
    transfer: float | None = None
    """The macro AUC, on the source, of a label classifier that was fitted on the target."""
    precision: float | None = None
    """The share of the 10 nearest target rows that have the query's label."""
    chance: float | None = None
    """The precision that target rows picked at random would have."""
    neighbours: float | None = None
    """The share of a row's 10 nearest rows in its own domain that are still its nearest after the map."""
    kept_auc: float | None = None
    """The papers' kept AUC: that of a label classifier fitted and scored on both domains together."""
    ratio: float | None = None
    """The kept AUC divided by the removed AUC, or None if the map cost more than 10% of the kept AUC."""
    p_at_1: float | None = None
    """The share of rows with a known counterpart in the target whose nearest target row is that counterpart."""
    p_at_5: float | None = None
    """The same share for a counterpart among the 5 nearest rows."""
    p_at_10: float | None = None
    """The same share for a counterpart among the 10 nearest rows."""


class Gain(Record):
    """How well a search does with the aligned vectors, against the same search with the raw ones."""

    measure: Measure
    """Precision is the share of a query's 10 nearest rows that have its label. Recall is the share of its known right
    answers that are among them."""
    aligned: Rounded
    raw: Rounded | None = None
    """This is None if the two domains' raw vectors have different widths, and so cannot be compared."""
    error: Rounded | None = None
    """The standard error of `difference`."""
    shared_error: Rounded = 0
    """The part of `error` that comes from the sample of searched rows, which other searches may share."""
    chance: Rounded
    within: Rounded | None = None
    """What the same queries reach among as many raw rows of their own domain, or None if that was not measured."""
    queries: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def difference(self) -> float | None:
        """The aligned figure less the raw one."""
        return None if self.raw is None else round(self.aligned - self.raw, 4)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `difference`."""
        if self.difference is None or self.error is None:
            return None
        low, high = self.difference - INTERVAL_Z * self.error, self.difference + INTERVAL_Z * self.error
        return round(max(low, -1), 4), round(min(high, 1), 4)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def outcome(self) -> Outcome | None:
        """Whether the interval lies above zero, holds it, or lies below it."""
        if self.interval is None:
            return None
        return "better" if self.interval[0] > 0 else "worse" if self.interval[1] < 0 else "same"

    @classmethod
    def mean_of(cls, gains: Iterable["Gain | None"]) -> "Gain | None":
        """Return the mean gain of searches from different domains into one, or None if there are none.

        It covers those of the commonest kind, where a kind is a measure with a raw figure or without one. Their shared
        errors are taken to be wholly correlated, which errs toward a wider interval.
        """
        known = [gain for gain in gains if gain]
        if not known:
            return None
        kinds = Counter((gain.raw is not None, gain.measure) for gain in known)
        has_raw, measure = max(kinds, key=lambda kind: (kinds[kind], kind))
        alike = [gain for gain in known if (gain.raw is not None, gain.measure) == (has_raw, measure)]
        own_variance = sum(max((gain.error or 0) ** 2 - gain.shared_error**2, 0) for gain in alike) / len(alike) ** 2
        shared_error = fmean(gain.shared_error for gain in alike)
        within = [gain.within for gain in alike if gain.within is not None]
        return cls(
            measure=measure,
            aligned=fmean(gain.aligned for gain in alike),
            raw=fmean(gain.raw or 0 for gain in alike) if has_raw else None,
            error=math.sqrt(own_variance + shared_error**2) if has_raw else None,
            shared_error=shared_error,
            chance=fmean(gain.chance for gain in alike),
            within=fmean(within) if within else None,
            queries=sum(gain.queries for gain in alike),
        )


class DomainSearch(Record):
    """The gain of the rows of one domain when they search another."""

    source: str
    searched: str
    gain: Gain


class BetweenSources(Record):
    """How well the test rows of source domains find one another, although no map was fitted between two sources."""

    gain: Gain
    """The mean over `searches`. If those are a sample, its interval allows for that."""
    searches: list[DomainSearch]
    possible: int
    """How many searches there are from one source into another."""


class QueryTest(Record):
    """How well the user's own queries find their right answers, among all rows of the answers' domain."""

    gain: Gain
    """The mean over all queries."""
    searches: list[DomainSearch]
    """Each pair of domains that has enough queries for a figure of its own."""
    notes: list[str] = []
    """What was left out of the table and why, such as ids that the input lacks."""


class HitRates(Record):
    """The share of held-out trips on which the traveller went to one of the top k, by how rows were ranked."""

    popularity: float
    """Ranked by popularity alone."""
    raw: float
    """Ranked by taste alone, on the raw vectors."""
    aligned: float
    """Ranked by taste alone, on the aligned vectors."""
    default: float
    """Ranked by the default blend of taste and popularity, which a run without visits uses."""
    fitted: float
    """Ranked by the blend that was fitted on the other trips."""
    gain_error: float
    """The standard error of `fitted` minus `popularity`."""


class BackTest(Record):
    """How well recommendations predict where users went on trips, which are visits outside their home domain."""

    visits: int
    """How many visits were used: all of them, or those of a sample of users."""
    unknown: int
    """How many of those visits are to ids that are not in the release."""
    unusable: int
    """How many further rows of the visits table have no user or cannot be read."""
    unknown_homes: list[str]
    """A few values of the home column that are not domains of the input."""
    marked: bool
    """Whether the table said which visits to hold out. If not, the vectors may have been trained on them."""
    k: int
    """How many rows were recommended for each trip."""
    fitted_on: int
    """How many trips the blend was fitted on. This is 0 if there were too few, and the default blend is used."""
    tested_on: int
    """How many trips were held out."""
    taste: float
    """The blend's weight of taste against popularity."""
    hit_rates: HitRates | None
    """This is None if no trip was held out."""
