"""Says in words whether search is better than with the raw vectors, by how much, and where it is not."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ucan_dist.records import DomainSearch, Gain, Outcome
from ucan_dist.report.summary import Tested, few_names, without_target

_MEASURES = {
    "precision": "The share of a row's 10 nearest hits that have its label",
    "recall": "The share of right answers that are among the 10 nearest hits",
}
_OUTCOMES = {"better": "better than", "same": "not clearly better or worse than", "worse": "worse than"}
_EXCEPTIONS = {"worse": "Worse", "failed": "Failed", "same": "No clear change", "untested": "Not compared"}
"""Why a search is not counted as better, from the worst reason on."""
_WORST_FIRST = {"worse": 0, "same": 1, "better": 2, None: 3}

UNTESTED = (
    "Whether search is better than with the raw vectors could not be tested. "
    "Keep a column of labels, or give a table of your own queries and their right answers."
)


@dataclass(frozen=True)
class SearchTest:
    """One of the tests of search, as the reports show it."""

    title: str
    heading: str
    """The heading of the column that names the searches."""
    gain: Gain
    answer: str
    """One sentence that says whether search is better."""
    amount: str
    """A sentence on by how much."""
    exceptions: str
    """Sentences on where it is not better. This is empty if the test has only one search."""
    remarks: str
    """Sentences on what to compare the figures with, and on what was left out."""
    searches: dict[str, Gain]
    """The gain of each search by its name, from the worst to the best."""

    @property
    def details(self) -> str:
        """All the sentences that follow the answer."""
        return " ".join(filter(None, [self.amount, self.exceptions, self.remarks]))

    @property
    def outcome(self) -> Outcome | None:
        """The word for the whole test."""
        return self.gain.outcome

    @property
    def reach(self) -> float:
        """How far from zero the intervals of the searches reach, for the scale of a plot."""
        return max([0.01, *(abs(end) for gain in self.searches.values() for end in gain.interval or ())])

    @property
    def has_loss(self) -> bool:
        """Whether the test, or any search in it, is worse than with the raw vectors."""
        return any(gain.outcome == "worse" for gain in (self.gain, *self.searches.values()))


def search_tests(report: Tested) -> list[SearchTest]:
    """Return the tests that the release has, with the user's own first."""
    tests = []
    if queries := report.queries:
        gain, searches = queries.gain, _by_name(queries.searches)
        subject = "On your own " + ("query" if gain.queries == 1 else f"{gain.queries:,} queries") + ", search"
        remarks = " ".join([_yardsticks(gain), *queries.notes])
        tests.append(_test("Your own queries", "search", subject, gain, searches, remarks))
    if mean := report.gain:
        sources = without_target(report.domains)
        gains = {name: source.gain for name, source in sources.items()}
        failed = {name for name, source in sources.items() if source.verdict == "failed"}
        title, subject = "From each source into the target", "Search into the target"
        tests.append(_test(title, "domain", subject, mean, gains, _yardsticks(mean), failed))
    if between := report.between_sources:
        gain, searches = between.gain, _by_name(between.searches)
        is_sample = len(searches) < between.possible
        remarks = f"These are {len(searches):,} of the {between.possible:,} possible searches." if is_sample else ""
        title, subject = "From one source into another", "Search between source domains"
        tests.append(_test(title, "search", subject, gain, searches, remarks))
    return tests


def untested_note(report: Tested) -> str:
    """Return why no test is shown. A report of version 0.1 has figures but no gains, and needs no such note."""
    sources = without_target(report.domains).values()
    has_figures = any(source.gain or source.after.precision is not None for source in sources)
    return UNTESTED if sources and not (has_figures or report.queries) else ""


def precision_note(report: Tested) -> str:
    """Return what can be said of search in a report that has no gain, as one of version 0.1 or one without sources."""
    figures = [(source.before.precision, source.after.precision) for source in without_target(report.domains).values()]
    measured = [pair for pair in figures if None not in pair]
    if not measured:
        return "There is no search from another domain to compare."
    raw, aligned = map(fmean, zip(*measured, strict=True))
    return f"{_MEASURES['precision']} goes from {raw:.2f} to {aligned:.2f}. This release has no interval for that."


def three_decimals(figure: float | None) -> str:
    """Format a figure of a gain, whose interval is often too narrow for two decimals. None becomes a dash."""
    return "-" if figure is None else f"{figure:.3f}"


def gain_with_interval(gain: Gain) -> str:
    """Return text such as "+0.070 (+0.051 to +0.089)", or a dash if there is no raw figure."""
    return f"{gain.difference:+.3f} ({gain.interval[0]:+.3f} to {gain.interval[1]:+.3f})" if gain.interval else "-"


def _test(
    title: str,
    heading: str,
    subject: str,
    gain: Gain,
    gains: Mapping[str, Gain | None],
    remarks: str,
    failed: Collection[str] = (),
) -> SearchTest:
    answer = f"{subject} has no raw figure to compare with, since the raw vectors differ in width."
    if gain.outcome:
        answer = f"{subject} is {_OUTCOMES[gain.outcome]} with the raw vectors."
    known = [(name, search) for name, search in gains.items() if search]
    known.sort(key=lambda item: (_WORST_FIRST[item[1].outcome], item[1].difference or item[1].aligned))
    exceptions = _exceptions(gains, "source domain" if heading == "domain" else heading, failed)
    return SearchTest(title, heading, gain, answer, _change(gain), exceptions, remarks, dict(known))


def _by_name(searches: Sequence[DomainSearch]) -> dict[str, Gain]:
    return {f"{search.source} into {search.searched}": search.gain for search in searches}


def _change(gain: Gain) -> str:
    if gain.interval is None:
        return f"{_MEASURES[gain.measure]} is {gain.aligned:.3f}."
    return (
        f"{_MEASURES[gain.measure]} goes from {gain.raw:.3f} to {gain.aligned:.3f}, a change of {gain.difference:+.3f} "
        f"(95% interval {gain.interval[0]:+.3f} to {gain.interval[1]:+.3f})."
    )


def _yardsticks(gain: Gain) -> str:
    within = "" if gain.within is None else f", and a search within the row's own domain {gain.within:.3f}"
    return f"Chance gives {gain.chance:.3f}{within}."


def _exceptions(gains: Mapping[str, Gain | None], noun: str, failed: Collection[str]) -> str:
    """Say in how many of the searches the aligned vectors are better, and name the others."""
    by_reason = defaultdict[str, list[str]](list)
    for name, gain in sorted(gains.items(), key=lambda item: (item[1] and item[1].difference) or 0):
        outcome = (gain and gain.outcome) or "untested"
        by_reason["failed" if name in failed and outcome != "worse" else outcome].append(name)
    if by_reason.keys() <= {"untested"} or (len(gains) == 1 and not failed):
        return ""
    plural = f"{noun}es" if noun == "search" else f"{noun}s"
    better = len(by_reason.pop("better", []))
    if not by_reason:
        return f"It is better in {'both' if better == 2 else f'all {better:,}'} {plural}."
    others = [f"{why}: {few_names(by_reason[key])}." for key, why in _EXCEPTIONS.items() if key in by_reason]
    count = f"{better:,}" if better else "none"
    lead = f"It is better in {count} of {len(gains):,} {plural if len(gains) > 1 else noun}."
    return " ".join([lead, *others])
