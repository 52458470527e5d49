"""Renders a release's report as text for a terminal."""

import textwrap
from collections import Counter
from itertools import islice

from ucan_dist.errors import counted
from ucan_dist.records import BackTest, DomainReport, Report
from ucan_dist.report.back_test import findings, hit_rates
from ucan_dist.report.bound import describe_bound
from ucan_dist.report.gain import SearchTest, gain_with_interval, search_tests, three_decimals, untested_note
from ucan_dist.report.loss_sentences import summarise_losses
from ucan_dist.report.space import describe_space
from ucan_dist.report.summary import (
    VERDICT_ORDER,
    names_by_reason,
    reuse_note,
    two_decimals,
    without_target,
    worst_first,
)
from ucan_dist.terminal import printable, table

MAX_DOMAINS = 40
"""How many domains the short report lists, so that its table fits on about one screen."""
MAX_SEARCHES = 10
"""How many domains' gains the short report lists. The sentence above them sums up the rest."""
LINE_WIDTH = 120

_LEGEND = (
    "Figures are raw -> aligned, on held-out rows. The two AUCs are of classifiers that try to tell the domain from\n"
    "the target, so 0.50 means that the domain is hidden. Transfer is the AUC of the target's label classifier on the\n"
    "domain. Precision is the share of the 10 nearest target rows that have the query's label."
)

# Each table's columns, as the heading and the field of `Figures` that it shows.
_DOMAIN_COLUMNS = {
    "linear AUC": "linear_auc",
    "non-linear AUC": "nonlinear_auc",
    "transfer": "transfer",
    "precision": "precision",
}
_BASELINE_COLUMNS = _DOMAIN_COLUMNS | {"neighbours": "neighbours", "ratio": "ratio"}
_PAPER_COLUMNS = {
    "kept AUC": "kept_auc",
    "removed AUC": "linear_auc",
    "ratio": "ratio",
    "P@1": "p_at_1",
    "P@5": "p_at_5",
    "P@10": "p_at_10",
}


def render(report: Report, full: bool = False) -> str:
    """Return the report as text. With `full`, it lists every domain and adds the figures that the papers use."""
    shown = dict(islice(worst_first(report).items(), None if full else MAX_DOMAINS))
    sources = without_target(shown)
    sections = [
        _headline(report),
        *(f"Held back when it was built. {printable(reason)}" for reason in report.held_back),
        *(f"Warning: {printable(warning)}" for warning in report.warnings),
        _losses(report),
        *(_search_test(test, full) for test in search_tests(report)),
        _filled(untested_note(report)),
        _domain_table(shown, omitted=len(report.domains) - len(shown)),
        _LEGEND,
        _filled(" ".join(describe_bound(report))),
        _reasons(sources),
        _baseline_table(sources),
        _paper_table(sources) if full else "",
        _back_test(report.back_test) if report.back_test else "",
        _footer(report),
    ]
    return "\n\n".join(section for section in sections if section)


def _headline(report: Report) -> str:
    headline = (
        f"Release {report.release}: {report.rows.indexed:,} rows in {len(report.domains):,} domains, "
        f"mapped into {printable(report.target)}."
    )
    counts = Counter[str](source.verdict for source in without_target(report.domains).values())
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICT_ORDER if verdict in counts)
    return f"{headline} {tally}." if tally else headline


def _filled(sentences: str) -> str:
    return textwrap.fill(printable(sentences), LINE_WIDTH)


def _losses(report: Report) -> str:
    if report.comparison is None:
        return ""
    losses = summarise_losses(report.comparison)
    return _filled(" ".join([losses.answer, *losses.details]))


def _search_test(test: SearchTest, full: bool) -> str:
    """Return the test's sentences, and a table of its searches with the worst first."""
    figures = ["raw", "aligned", "gain (95% interval)", "chance", "within", "queries"]
    rows = [
        [
            name,
            gain.outcome or "-",
            *map(three_decimals, (gain.raw, gain.aligned)),
            gain_with_interval(gain),
            *map(three_decimals, (gain.chance, gain.within)),
            f"{gain.queries:,}",
        ]
        for name, gain in islice(test.searches.items(), None if full else MAX_SEARCHES)
    ]
    lines = [_filled(f"{test.answer} {test.details}")]
    if rows and (full or test.heading == "domain"):
        lines += ["", table([test.heading, "against raw", *figures], rows, right=figures)]
        if omitted := len(test.searches) - len(rows):
            lines.append(f"and {omitted:,} more, which `ucan report` shows")
    return "\n".join(lines)


def _before_and_after(domain: DomainReport, columns: dict[str, str]) -> list[str]:
    """Return a cell such as "0.09 -> 0.10" for each column, or an empty one where neither figure was measured."""
    cells = []
    for field in columns.values():
        before, after = getattr(domain.before, field), getattr(domain.after, field)
        cells.append("" if before is None and after is None else f"{two_decimals(before)} -> {two_decimals(after)}")
    return cells


def _alpha(domain: DomainReport) -> str:
    """Return the alpha, a dash for a map that was not trained, or nothing for a domain that has no start."""
    if domain.alpha is not None:
        return f"{domain.alpha:g}"
    return "-" if domain.start else ""


def _domain_table(domains: dict[str, DomainReport], omitted: int) -> str:
    header = ["domain", "rows", "verdict", "start", "alpha", *_DOMAIN_COLUMNS]
    rows = []
    for name, domain in domains.items():
        figures = _before_and_after(domain, _DOMAIN_COLUMNS)
        rows.append([name, f"{domain.rows:,}", domain.verdict, domain.start, _alpha(domain), *figures])
    text = table(header, rows, right=("rows", "alpha"))
    return f"{text}\nand {omitted:,} more, which `ucan report` shows" if omitted else text


def _reasons(sources: dict[str, DomainReport]) -> str:
    """Say why each source that is not verified has its verdict. Sources with the same reason share a paragraph."""
    reasons = names_by_reason(sources)
    lines = (f"{', '.join(names)} ({verdict}): {reason}" for (verdict, reason), names in reasons.items())
    return "\n".join(textwrap.fill(printable(line), LINE_WIDTH, subsequent_indent="  ") for line in lines)


def _baseline_table(sources: dict[str, DomainReport]) -> str:
    rows = [
        [name, method, *(two_decimals(getattr(figures, field)) for field in _BASELINE_COLUMNS.values())]
        for name, source in sources.items()
        if source.baselines
        for method, figures in {"raw": source.before, "chosen": source.after, **source.baselines}.items()
    ]
    if not rows:
        return ""
    note = "Baselines are fitted without labels, whether or not the chosen map used them."
    return table(["domain", "map", *_BASELINE_COLUMNS], rows) + "\n" + note


def _paper_table(sources: dict[str, DomainReport]) -> str:
    rows = [
        [name, *_before_and_after(source, _PAPER_COLUMNS)]
        for name, source in sources.items()
        if source.before.kept_auc or source.before.p_at_1 is not None
    ]
    if not rows:
        return ""
    note = "These are the figures that the papers use. There is no ratio where the kept AUC fell by more than 10%."
    return table(["domain", *_PAPER_COLUMNS], rows) + "\n" + note


def _back_test(test: BackTest) -> str:
    text = _filled(" ".join(findings(test)))
    rows = [[label, f"{rate:.3f}"] for label, rate in hit_rates(test).items()]
    if not rows:
        return text
    return table(["recommended by", f"hit@{test.k}"], rows) + "\n" + text


def _footer(report: Report) -> str:
    ranking = "CSLS" if report.ranking == "csls" else "cosine"
    lowest_recall = min((domain.recall or 0 for domain in report.domains.values()), default=1)
    lines = [f"Search ranks by {ranking}, with recall@10 of at least {lowest_recall:.3f}."]
    lines += textwrap.wrap(" ".join(describe_space(report)), LINE_WIDTH)
    if report.reused:
        lines.append(reuse_note(report, report.reused))
    if report.rejected:
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in report.rejected.items())
        lines.append(
            f"Rejected {report.rows.rejected:,} of {report.rows.read:,} rows ({reasons}). "
            "They are listed in rejects/, beside aligned/."
        )
    if report.rows.forgotten:
        lines.append(f"Left out {counted(report.rows.forgotten, 'row')} that `ucan forget` has named.")
    lines.append(f"Aligned vectors: {report.aligned}")
    lines.append(f"Report page: {report.page or 'none was stored'}")
    if not report.page or "://" in report.page:
        lines.append("To get a page on this machine: ucan report OUTPUT --html report.html")
    return "\n".join(map(printable, lines))
