"""Says in words what got worse since the last release."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ucan_dist.errors import counted, shortened
from ucan_dist.records import Comparison, Loss, LostFigure, Outcome
from ucan_dist.report.summary import few_names

_SUBJECTS: dict[LostFigure, str] = {
    "own_queries": "Recall on your own queries fell",
    "precision": "Precision fell",
    "sampled_precision": "Precision on all sampled rows fell",
    "recall": "Recall of known pairs fell",
    "verdict": "The verdict fell",
    "between_sources": "Search between source domains fell",
    "rows": "The number of rows fell",
    "rejected": "The share of rejected rows rose",
    "transfer": "Label transfer fell",
    "linear_auc": "The linear probe's AUC rose",
    "nonlinear_auc": "The non-linear probe's AUC rose",
}


@dataclass(frozen=True)
class LossSummary:
    """The answer to the question of what got worse, as the reports show it."""

    outcome: Outcome
    answer: str
    """One sentence that says whether anything got worse."""
    details: list[str]
    """A sentence for each figure that did, from the one that matters most to search."""


def summarise_losses(comparison: Comparison | None) -> LossSummary:
    """Describe a comparison, or the lack of one."""
    if comparison is None:
        return LossSummary("same", "There is no earlier release to compare with.", [])
    if not comparison.losses:
        return LossSummary("same", "Nothing got worse since the last release.", [])
    clear = [loss for loss in comparison.losses if loss.clear]
    if not clear:
        falls = f"{counted(len(comparison.losses), 'figure')} moved the wrong way, within the usual variation."
        details = [falls, describe_losses(comparison.losses[:1])]
        return LossSummary("same", "Nothing got clearly worse since the last release.", details)
    domains = {loss.domain for loss in clear if loss.domain is not None}
    subject = counted(len(domains), "domain") if domains else "The release as a whole"
    # A loss on the test rows usually shows on all sampled rows as well, and need not be told twice.
    told = {loss.domain for loss in clear if loss.figure == "precision"}
    by_figure = defaultdict[LostFigure, list[Loss]](list)
    for loss in clear:
        if not (loss.figure == "sampled_precision" and loss.domain in told):
            by_figure[loss.figure].append(loss)
    details = [describe_losses(losses) for losses in by_figure.values()]
    return LossSummary("worse", f"{subject} got worse since the last release.", details)


def describe_losses(losses: Sequence[Loss]) -> str:
    """Return one sentence on losses of the same figure, which come with the largest first."""
    figure, in_domains = losses[0].figure, [loss for loss in losses if loss.domain is not None]
    if figure == "domain":
        rows = counted(sum(int(loss.before) for loss in losses), "row")
        names = few_names(loss.domain for loss in losses)
        return (f"The domain {names} is" if len(losses) == 1 else f"The domains {names} are") + f" gone, with {rows}."
    parts = [f"{_change(loss)} in {shortened(loss.domain)}" for loss in in_domains[:1]]
    if others := in_domains[1:]:
        parts.append(f"also in {few_names(loss.domain for loss in others)}")
    parts += [f"{_change(loss)} overall" for loss in losses if loss.domain is None]
    return f"{_SUBJECTS[figure]} {', and '.join(parts)}."


def _change(loss: Loss) -> str:
    return f"from {_value(loss.figure, loss.before)} to {_value(loss.figure, loss.after)}"


def _value(figure: LostFigure, value: float | str | None) -> str:
    if value is None:
        return "no measurable figure"
    if isinstance(value, str):
        return value
    return format(value, {"rows": ",.0f", "rejected": ".1%"}.get(figure, ".2f"))
