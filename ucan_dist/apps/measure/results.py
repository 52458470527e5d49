"""What `measure` returns, and how the command prints it. The field names are the keys of `--json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ucan_dist.terminal import printable, table

Rating = Literal["major", "minor", "non-linear", "none"]
_HEADER = ["feature", "classes", "sampled", "AUC", "spread", "non-linear AUC", "accuracy", "balanced", "rating"]
_LEGEND = (
    "AUC is how well a linear SVM tells each class from the rest, over ten 80/20 splits: 0.5 is chance, 1 is perfect.\n"
    "Spread is its standard deviation over the splits. Balanced is the accuracy with every class counting the same.\n"
    "A feature is rated major if its AUC is clearly above chance and its balanced accuracy is over 80%, minor if only\n"
    "the first holds, non-linear if only the non-linear probe finds it, and none if neither does on this many rows."
)


@dataclass(frozen=True)
class Strength:
    """How well one feature can be predicted from the vectors of held-out rows."""

    auc: float
    """The linear SVM's one-against-all AUC, averaged over the classes and the ten splits. 0.5 is chance."""
    classes: int
    """The number of classes that were scored."""
    auc_std: float
    """The standard deviation of `auc` over the splits."""
    nonlinear_auc: float | None
    """The MLP's AUC, or the SVM's if that is higher. None if the non-linear probe was switched off."""
    accuracy: float
    """The share of rows whose own class the SVM scores highest."""
    balanced_accuracy: float
    """The SVM's recall, averaged over the classes."""
    rating: Rating
    unscored_classes: int
    """The number of classes in the sample that were too rare to score."""
    sampled: int
    """The number of rows in the sample."""
    nulls: int = 0
    """The number of rows of the whole input that have no value for the feature."""
    thresholds: list[float | str] | None = None
    """The values at which a column of numbers or timestamps was cut into classes."""


@dataclass(frozen=True)
class Measured:
    """The result of `measure`. Printing it gives a table with one line for each feature."""

    rows: int
    """The number of rows of the whole input that have a usable vector."""
    dim: int
    features: dict[str, Strength]
    rejected: dict[str, int] = field(default_factory=dict)
    """The number of other rows, by the reason why they could not be used."""
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        rows = [_table_row(name, strength) for name, strength in self.features.items()]
        remarks = list(self.notes)
        for name, strength in self.features.items():
            remarks += _remarks(name, strength)
        if self.rejected:
            remarks.append(describe_skipped(self.rejected))
        sections = [
            f"The input has {self.rows:,} rows of {self.dim:,} dimensions.",
            table(_HEADER, rows, right=_HEADER[1:-1]),
            "\n".join(map(printable, remarks)),
            _LEGEND,
        ]
        return "\n\n".join(section for section in sections if section)


def describe_skipped(rejected: Mapping[str, int]) -> str:
    """Return a sentence on the rows that could not be used, from their counts by reason."""
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in rejected.items())
    return f"Skipped {sum(rejected.values()):,} rows that could not be used ({reasons})."


def _table_row(name: str, strength: Strength) -> list[str]:
    return [
        name,
        f"{strength.classes:,}",
        f"{strength.sampled:,}",
        f"{strength.auc:.3f}",
        f"{strength.auc_std:.3f}",
        "-" if strength.nonlinear_auc is None else f"{strength.nonlinear_auc:.3f}",
        f"{strength.accuracy:.1%}",
        f"{strength.balanced_accuracy:.1%}",
        strength.rating,
    ]


def _remarks(name: str, strength: Strength) -> list[str]:
    remarks = []
    if strength.thresholds:
        cuts = ", ".join(cut if isinstance(cut, str) else f"{cut:.10g}" for cut in strength.thresholds)
        remarks.append(f"{name} was cut into classes at {cuts}.")
    if strength.nulls:
        remarks.append(f"{name} has no value in {strength.nulls:,} of the rows.")
    if strength.unscored_classes:
        remarks.append(f"{name} has classes that are too rare to score ({strength.unscored_classes:,} of them).")
    return remarks
