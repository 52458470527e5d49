"""Counts the rows that are rejected, and enforces the limit on their share."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ucan_dist.config import Config
from ucan_dist.data.arrays import group_rows
from ucan_dist.data.reader import Rows
from ucan_dist.errors import InputError


class Rejections:
    """Counts the rows that were read and those that were rejected, with one example for each reason."""

    def __init__(self, results: Iterable[Mapping[str, Any]] = ()) -> None:
        """Begin with the sum of `results`, each of which is from `as_result`."""
        self.read, self.kept_na, self.reasons = 0, 0, Counter[str]()
        self.forgotten = 0
        """How many of the rows read had a tombstone. They do not count as rejected."""
        self.example_rows: dict[str, Sequence[Any]] = {}
        """For each reason: a row's number, and the name of its file."""
        for result in results:
            self.read += result["read"]
            self.kept_na += result["kept_na"]
            self.forgotten += result["forgotten"]
            self.reasons.update(result["reasons"])
            self.example_rows = result["examples"] | self.example_rows

    @property
    def usable(self) -> int:
        """The number of rows that were neither rejected nor forgotten."""
        return self.read - self.reasons.total() - self.forgotten

    @property
    def examples(self) -> dict[str, str]:
        """Where to find an example of each reason, in words."""
        return {reason: f"row {row} of {file}" for reason, (row, file) in self.example_rows.items()}

    def add(self, rows: Rows, with_ids: bool = False) -> None:
        """Count one batch. With `with_ids`, an example names its id too, for rows that are in no file of the user's."""
        self.read += len(rows.table) + len(rows.rejects) + rows.forgotten
        self.forgotten += rows.forgotten
        self.kept_na += rows.kept_na
        for reason, positions in group_rows(rows.rejects["reason"].combine_chunks()).items():
            self.reasons[reason] += len(positions)
            row, file, row_id = (rows.rejects[name][positions[0]].as_py() for name in ("row", "file", "id"))
            self.example_rows.setdefault(reason, [row, f'{file} ("{row_id}")' if with_ids and row_id else file])

    def as_result(self) -> dict[str, Any]:
        """Return the counts as JSON values, for a task's result."""
        return {
            "read": self.read,
            "kept_na": self.kept_na,
            "forgotten": self.forgotten,
            "reasons": dict(self.reasons),
            "examples": self.example_rows,
        }

    def is_over_limit(self, config: Config) -> bool:
        """Return whether the share of rejected rows is over `limits.rejected`."""
        return self.reasons.total() > config.limits.rejected * self.read

    def check(self, config: Config) -> None:
        """Raise an `InputError` if the share of rejected rows is over `limits.rejected`."""
        total = self.reasons.total()
        if self.is_over_limit(config):
            reason, count = self.reasons.most_common(1)[0]
            example = f", as in {self.examples[reason]}" if reason in self.example_rows else ""
            advice = "Mend the input, or raise limits.rejected."
            if "values where the other vectors have" in reason and not (config.match or config.pairs):
                advice += " If the domains come from different embedding models, set match or pairs."
            raise InputError(
                f"{total:,} of {self.read:,} rows cannot be used, which is over the limit of "
                f"{100 * config.limits.rejected:g}%. The commonest cause, in {count:,}: {reason}{example}. {advice}"
            )
