"""Works out the top of the page: the overall verdict, and what to do about the worst domains."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ucan_dist.records import DomainReport, Report
from ucan_dist.report.summary import without_target, worst_first

# These keep the advice on the first screen when hundreds of domains share it. The table lower down has them all.
MAX_CAUSES = 4
MAX_NAMES_PER_CAUSE = 8


@dataclass(frozen=True)
class AdviceCard:
    """The sources that have the same verdict and need the same remedy."""

    verdict: str
    advice: str
    causes: dict[str, list[str]]
    """The first few causes, each with the names of the first few domains that have it."""
    domains: int
    """How many domains the card stands for, whether or not it names them."""
    rows: int
    """How many rows those domains have."""

    @property
    def unnamed(self) -> int:
        """How many of the card's domains are left out of `causes`."""
        return self.domains - sum(len(names) for names in self.causes.values())


@dataclass(frozen=True)
class VerdictSummary:
    """The values that the template `verdict.html` shows."""

    counts: Counter[str]
    """How many sources have each verdict, from the worst verdict to the best."""
    cards: list[AdviceCard]
    weakest: str | None
    """The source whose search is the worst, or None if there is no source."""


def summarise_verdicts(report: Report) -> VerdictSummary:
    """Summarise the verdicts of a release's source domains."""
    sources = without_target(worst_first(report))
    return VerdictSummary(
        counts=Counter(source.verdict for source in sources.values()),
        cards=_advice_cards(sources),
        weakest=next(iter(sources), None),
    )


def _advice_cards(sources: dict[str, DomainReport]) -> list[AdviceCard]:
    """Group the sources that are not verified. A reason's last sentence is the advice, and the rest is the cause."""
    groups: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, source in sources.items():
        if source.verdict != "verified":
            cause, full_stop, advice = source.reason.rpartition(". ")
            groups[source.verdict, advice][cause + full_stop].append(name)
    cards = []
    for (verdict, advice), names_by_cause in groups.items():
        rows = [sources[name].rows for names in names_by_cause.values() for name in names]
        causes = {cause: names[:MAX_NAMES_PER_CAUSE] for cause, names in list(names_by_cause.items())[:MAX_CAUSES]}
        cards.append(AdviceCard(verdict, advice, causes, domains=len(rows), rows=sum(rows)))
    return cards
