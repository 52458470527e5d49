"""The arguments that all the queries of a batch share, and their checks against a release."""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from ucan_dist.config import MAX_K
from ucan_dist.data.arrays import as_name
from ucan_dist.errors import InputError, listing, near_spelling, shortened, unknown
from ucan_dist.index.filters import OPERATORS
from ucan_dist.release.manifest import Manifest

Where = Mapping[str, Any] | None
"""A filter. It maps a column to a value, to a list of values that are all accepted, or to a dict like `{">=": 4}`."""
Within = str | Collection[str] | None
"""Where one query looks: in one domain, in several, or with None in all."""
BatchWithin = str | Set[str] | None | Sequence[Within]
"""Where a batch looks. A list has an entry for each query, so several domains for all the queries are a set."""
Fields = str | Sequence[str] | None
"""The names of stored columns."""
Ids = Collection[str | int]
BatchExclude = Ids | Sequence[Ids] | None
"""Ids that are never hits: one list for all the queries, or a list for each."""


class QuerySpec(NamedTuple):
    """The arguments of a batch, as the caller gave them. `Release.search` and `search_many` describe each."""

    within: BatchWithin = None
    k: int = 10
    where: Where = None
    domain: str | None = None
    fields: Fields = None
    exclude: BatchExclude = None
    skip_unknown: bool = False


class Scopes(NamedTuple):
    """Where each query of a batch looks. A scope is a set of domains, which are numbered as in the manifest."""

    domains: list[tuple[int, ...]]
    """The sorted domains of each different scope."""
    of_query: np.ndarray
    """The position in `domains` of each query's scope."""
    is_unnamed: list[bool]
    """Whether a scope stands for all domains, without the caller having named them."""
    are_single_names: bool
    """Whether the caller named one domain for each query, and so knows the domain of every hit."""

    def cover(self, queries: np.ndarray, domains: np.ndarray) -> np.ndarray:
        """Return whether each of these queries looks in the corresponding domain."""
        if len(self.domains) == 1 and len(self.domains[0]) == 1:
            return domains == self.domains[0][0]
        pairs = np.concatenate([(scope << 32) + np.array(members, int) for scope, members in enumerate(self.domains)])
        return np.isin((self.of_query[queries] << 32) + domains, pairs)

    def have_several(self) -> np.ndarray:
        """Return whether each query looks in more than one domain."""
        return np.array([len(members) > 1 for members in self.domains])[self.of_query]


class SpecChecker:
    """Checks arguments against one release, and raises an `InputError` for a wrong one."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._numbers = {name: number for number, name in enumerate(manifest.shards)}

    def check(self, spec: QuerySpec, num_queries: int) -> tuple[Scopes, tuple[str, ...]]:
        """Return where each query looks, and the names of the fields."""
        self._manifest.check_has_rows()
        scopes = self._scopes(spec.within, num_queries)
        if not isinstance(spec.k, int | np.integer) or not 1 <= spec.k <= MAX_K:
            raise InputError(f"k should be a whole number from 1 to {MAX_K:,}. Found {shortened(repr(spec.k))}.")
        if spec.where is not None:
            self._check_where(spec.where)
        return scopes, self.fields(spec.fields)

    def fields(self, fields: Fields) -> tuple[str, ...]:
        """Return the names of the fields, each once."""
        if fields is None:
            return ()
        stored = self._manifest.filters + self._manifest.display
        names = list(fields) if isinstance(fields, Collection) and not isinstance(fields, str) else [fields]
        for name in names:
            if name not in stored:
                advice = near_spelling(name, stored) or "To store another, run with --display COLUMN."
                raise InputError(f'"{shortened(name)}" is not among the stored columns: {listing(stored)}. {advice}')
        return tuple(dict.fromkeys(names))

    def number(self, domain: Any) -> int:
        """Return the position of a domain in the manifest."""
        if not isinstance(domain, str):
            raise InputError(f'Domains are named by text: give "{shortened(as_name(domain))}".')
        if domain not in self._numbers:
            raise unknown("domain", domain, self._numbers)
        return self._numbers[domain]

    def _scopes(self, within: BatchWithin, num_queries: int) -> Scopes:
        if not isinstance(within, list | tuple):
            distinct, of_query = [_hashable(within)], np.zeros(num_queries, int)
        elif len(within) == num_queries:
            positions: dict[Any, int] = {}
            of_query = np.array([positions.setdefault(_hashable(entry), len(positions)) for entry in within], int)
            distinct = list(positions) or [next(iter(self._numbers))]
        else:
            raise InputError(
                f"There are {num_queries:,} queries and {len(within):,} domains to search within. A list has an entry "
                'for each query. To search several domains with every query, give a set, as in {"austin", "boston"}.'
            )
        domains = [self._members(entry) for entry in distinct]
        are_single_names = all(isinstance(entry, str) for entry in distinct)
        return Scopes(domains, of_query, [entry is None for entry in distinct], are_single_names)

    def _members(self, within: Any) -> tuple[int, ...]:
        if within is None:
            return tuple(self._numbers.values())
        if not isinstance(within, frozenset):
            return (self.number(within),)
        if not within:
            raise InputError("within names no domain. Leave it out to search them all.")
        return tuple(sorted(map(self.number, within)))

    def _check_where(self, where: Any) -> None:
        if not isinstance(where, Mapping):
            example = '{"price": {">=": 10}}'
            raise InputError(f"where should be a dict, such as {example}. Found {shortened(repr(where))}.")
        filters = self._manifest.filters
        for name, wanted in where.items():
            if name in self._manifest.display:
                raise InputError(
                    f'"{shortened(name)}" is stored for display alone. To filter on it, add it to filters.'
                )
            if name not in filters:
                advice = near_spelling(name, filters) or "Add it to filters."
                if str(name).casefold() == "domain":
                    advice = "Choose domains with within."
                raise InputError(f'Cannot filter on "{shortened(name)}", only on: {listing(filters)}. {advice}')
            for operator in wanted if isinstance(wanted, Mapping) else ():
                if operator not in OPERATORS:
                    raise InputError(f'Unknown operator "{shortened(operator)}". A filter takes: {" ".join(OPERATORS)}')


def _hashable(within: Any) -> Any:
    """Return several domains as a frozenset, and anything else as it is."""
    if isinstance(within, str) or not isinstance(within, Set | list | tuple):
        if isinstance(within, Collection) and not isinstance(within, str | bytes):
            raise InputError(f"within should be a domain, or a set or list of them. Found a {type(within).__name__}.")
        return within
    try:
        return frozenset(within)
    except TypeError:
        raise InputError(f"Domains are named by text. Found {shortened(repr(within))}.") from None
