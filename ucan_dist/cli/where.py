"""Reads the conditions of `--where` flags into the filter that a query takes."""

import re
from collections.abc import Sequence
from typing import Any

from ucan_dist.errors import InputError, shortened

_OPERATOR = r"(!=|<=|>=|<|>|=)"
_NULL_TEST = re.compile(r"(.+?)\s+is\s+(not\s+)?null\s*", re.IGNORECASE | re.DOTALL)


def parse_conditions(conditions: Sequence[str], columns: Sequence[str]) -> dict[str, dict[str, list[Any]]]:
    """Return the values that the conditions give to each operator of each column. `columns` are the release's."""
    where: dict[str, dict[str, list[Any]]] = {}
    for condition in conditions:
        name, operator, value = _parse(condition, columns)
        where.setdefault(name, {}).setdefault(operator, []).append(value)
    return where


def _parse(condition: str, columns: Sequence[str]) -> tuple[str, str, str | None]:
    """Return a condition's column, operator and value. All that follows the operator is the value, as in `note=>5`."""
    null_test = _NULL_TEST.fullmatch(condition)
    if null_test and (null_test[1] in columns or not re.search(_OPERATOR, condition)):
        return null_test[1], "!=" if null_test[2] else "=", None
    # A column's name may itself hold an operator, so the longest name that fits is tried first.
    for name in sorted(columns, key=len, reverse=True):
        if match := re.fullmatch(rf"{re.escape(name)}{_OPERATOR}(.*)", condition, re.DOTALL):
            return name, match[1], match[2]
    if match := re.fullmatch(rf"(.+?)\s*{_OPERATOR}\s*(.*)", condition, re.DOTALL):
        return match[1], match[2], match[3]
    raise InputError(
        f'--where takes COLUMN=VALUE, or the same with != < <= > or >=. Found "{shortened(condition)}". '
        "Put the condition in quotes, since a shell takes < and > for itself."
    )
