"""The rows of one domain that fitting sees, and their split into test, validation and training rows.

The split follows from the rows' keys and the seed, so it is the same in any row order and with any number of workers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from ucan_dist.config import Align
from ucan_dist.data.arrays import as_text, ranks_within
from ucan_dist.data.binning import assign_bins, bin_names, quantile_edges
from ucan_dist.data.copies import first_copies
from ucan_dist.data.keys import find_sorted
from ucan_dist.data.lineage import short_hashes
from ucan_dist.data.links import ENOUGH_HELD_OUT, TEST, TRAINING, VALIDATION, SplitLinks, join_sorted
from ucan_dist.data.sampling import SampledRows
from ucan_dist.data.vectors import NUMBER, is_number, is_text
from ucan_dist.device import map_tensors
from ucan_dist.numerics.sphere import unit
from ucan_dist.storage.hashing import hash_strings, hash_vectors, scramble

UNKNOWN = -1
"""The label code of a row that has no label."""
HELD_OUT_SHARE = 0.15
"""The share of rows for the test, and again for validation. More gives surer figures, and leaves fewer rows to fit."""
MOST_HELD_OUT = 2_000
"""The cap on each of the two. A share of this many rows has a standard error of about 0.01 at most."""
LEAST_ROWS_TO_TEST = 100
"""A smaller domain has no test rows: under 15 would show little, and the fit needs them."""
NUM_BINS = 4
"""A numeric column is cut at its quartiles. More bins would give finer labels, with fewer rows for each."""
MOST_CODES = 32
"""A numeric column with up to this many different values, such as star ratings, is taken to hold classes."""
LEAST_NUMERIC_SHARE = 0.9
"""A column is numeric if over this share of its values are numbers. The rest allows for strays such as "n/a"."""


@dataclass(frozen=True)
class Sample:
    """One domain's rows, ready for fitting. Test rows come first, then validation rows, then training rows."""

    domain: str
    rows: Tensor
    """(rows, d), of length 1 unless `align.normalise` is off."""
    labels: Tensor
    """(rows, label columns) of int64 codes that mean the same in every domain, or UNKNOWN."""
    keys: Tensor
    """(rows,): the bits of each row's key, as int64."""
    weights: Tensor
    """(rows,): how reliable each vector is, from 1 to 4 by its rank in the weight column. Without one, all are 1."""
    test_rows: int
    validation_rows: int
    texts: Mapping[str, pa.Array] = field(default_factory=dict)
    """Each kept column as a person would read it."""
    ids: pa.Array | None = None
    copies: float = 0
    """The share of the sampled rows that repeat the vector of an earlier row."""
    links: tuple[np.ndarray, np.ndarray] | None = None
    """Row positions, and a link of each (see `data.links`), sorted by link. None without `match` and `pairs`."""

    @cached_property
    def host_labels(self) -> np.ndarray:
        """`labels` in NumPy. Counting and masking labels on a GPU would make the host wait for it at every step."""
        return self.labels.cpu().numpy() if self.labels.numel() else np.empty(self.labels.shape, np.int64)

    @property
    def test(self) -> slice:
        """The rows that no map is fitted on. The report's figures come from them."""
        return slice(0, self.test_rows)

    @property
    def validation(self) -> slice:
        """The rows on which starts and hyperparameters are compared."""
        return slice(self.test_rows, self.test_rows + self.validation_rows)

    @property
    def training(self) -> slice:
        """The rows on which candidate maps are fitted."""
        return slice(self.test_rows + self.validation_rows, None)

    @property
    def fitting(self) -> slice:
        """The validation and training rows together, on which the final map is fitted."""
        return slice(self.test_rows, None)

    def to(self, device: torch.device) -> "Sample":
        """Return the same sample on `device`. Its keys stay on the host, where NumPy reads them."""
        return map_tensors(lambda tensor: tensor if tensor is self.keys else tensor.to(device), self)

    def without_labels(self) -> "Sample":
        """Return the same sample with no label columns."""
        return replace(self, labels=self.labels[:, :0])

    def pairs_with(self, target: "Sample", part: slice, every_partner: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the known pairs of the rows in `part`, as positions in this sample and in the target's.

        The two rows of a pair are in the same part of their samples. Where several target rows have a link, its source
        rows take one each, in turn. With `every_partner`, each takes them all.
        """
        if self.links is None or target.links is None:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        (rows, links), (target_rows, target_links) = self.links, target.links
        first, stop, _ = part.indices(len(self.rows))
        rows, links = (column[(first <= rows) & (rows < stop)] for column in (rows, links))
        entries, partners = join_sorted(links, target_links)
        if not every_partner:
            turns = ranks_within(np.unique(links, return_inverse=True)[1])[entries] % np.bincount(entries)[entries]
            is_turn = ranks_within(entries) == turns
            entries, partners = entries[is_turn], partners[is_turn]
        return rows[entries], target_rows[partners]

    def best_rows(self, count: int) -> Tensor:
        """Return up to `count` fitting rows, those of highest weight first."""
        order = self.weights[self.fitting].argsort(descending=True, stable=True)
        return self.rows[self.fitting][order[:count]]


def make_sample(
    domain: str,
    sampled: SampledRows,
    target: SampledRows,
    align: Align,
    device: torch.device,
    most_held_out: int = MOST_HELD_OUT,
) -> Sample:
    """Encode a domain's labels, and shuffle and split its rows.

    `target` supplies the bins of numeric labels. `most_held_out` caps the test rows, and the validation rows too.
    """
    codes, texts = encode_labels(sampled, target)
    row_count = len(sampled.keys)
    shuffle = np.argsort(scramble(scramble(sampled.keys) + np.uint64(align.seed)), kind="stable")
    rows = torch.from_numpy(sampled.vectors[shuffle])
    rows = unit(rows) if align.normalise else rows
    first_copy = first_copies(rows.numpy())
    if sampled.links is not None and len(sampled.links.keys) and not codes:
        most_held_out = min(most_held_out, ENOUGH_HELD_OUT)  # Pairs give the verdict, and self-learning needs rows.
    parts, links = _split(first_copy, most_held_out), None
    if sampled.links is not None:
        parts, links = _split_by_links(parts, first_copy, sampled.keys[shuffle], sampled.links)
    if sampled.fitted is not None:
        # A run records its rows by their ids, and `fit`, which has none, by their vectors.
        by_id, by_vector = np.isin(
            short_hashes(np.stack([sampled.keys, hash_vectors(sampled.vectors)])), sampled.fitted
        )
        was_fitted = (by_id | by_vector)[shuffle]
        parts = _test_unseen(parts, first_copy, was_fitted, links[0] if links else np.empty(0, int))
    positions, test_rows, validation_rows = _in_order(parts, first_copy)
    if links is not None:
        places = np.empty(row_count, np.int64)
        places[positions] = np.arange(len(positions))
        links = places[links[0]], links[1]
    order = shuffle[positions]
    labels = np.stack(list(codes.values()), 1)[order] if codes else np.empty((len(order), 0), np.int64)
    return Sample(
        domain=domain,
        rows=rows[torch.from_numpy(positions)].to(device),
        labels=torch.from_numpy(labels).to(device),
        keys=torch.from_numpy(sampled.keys[order].view(np.int64)),
        weights=torch.from_numpy(_rank_weights(sampled.weights, row_count)[order]).to(device),
        test_rows=test_rows,
        validation_rows=validation_rows,
        texts={name: text.take(order) for name, text in texts.items()},
        ids=None if sampled.ids is None else sampled.ids.take(order),
        copies=float(np.mean(first_copy != np.arange(row_count))),
        links=links,
    )


def encode_labels(sampled: SampledRows, target: SampledRows) -> tuple[dict[str, np.ndarray], dict[str, pa.Array]]:
    """Return the label columns as codes that mean the same in every domain, and each kept column as text.

    A column of numbers is binned at the target's quartiles. Whole numbers may be counts or may be codes, so they give
    two label columns: "NAME (binned)" and "NAME".
    """
    edges, codes, texts = _bin_edges(target), {}, {}
    for name, column in sampled.kept.items():
        if name in edges:
            numbers = _as_numbers(column)
            bins = assign_bins(np.where(np.isfinite(numbers), numbers, np.nan), edges[name])
            codes[f"{name} (binned)"] = bins.fill_null(UNKNOWN).to_numpy()
            texts[name] = bin_names(edges[name]).take(bins)
        is_continuous = name in edges and _has_fractions(_as_numbers(target.kept[name]))
        if not is_continuous:
            text = as_text(column, f'values of "{name}"')
            hashes = (hash_strings(text) >> np.uint64(1)).astype(np.int64)  # 63 bits, so that none equals UNKNOWN.
            codes[name] = np.where(text.is_valid().to_numpy(zero_copy_only=False), hashes, UNKNOWN)
            texts.setdefault(name, text)
    return codes, texts


def _bin_edges(target: SampledRows) -> dict[str, np.ndarray]:
    """Return the target's quartiles of each numeric kept column that has too many values to be classes."""
    edges = {}
    for name, column in target.kept.items():
        numbers = _as_numbers(column)
        numbers = numbers[np.isfinite(numbers)]
        is_numeric = len(numbers) > LEAST_NUMERIC_SHARE * (len(column) - column.null_count)
        if is_numeric and len(np.unique(numbers)) > MOST_CODES:
            edges[name] = quantile_edges(numbers, NUM_BINS)
    return edges


def _split(first_copy: np.ndarray, most_held_out: int) -> np.ndarray:
    """Return the part of each shuffled row. Only that of a vector's first copy counts."""
    distinct = np.unique(first_copy)
    validation_rows = min(int(HELD_OUT_SHARE * len(distinct)), most_held_out)
    test_rows = validation_rows if len(distinct) >= LEAST_ROWS_TO_TEST else 0
    parts = np.full(len(first_copy), TRAINING)
    parts[distinct[:test_rows]], parts[distinct[test_rows : test_rows + validation_rows]] = TEST, VALIDATION
    return parts


def _split_by_links(
    parts: np.ndarray, first_copy: np.ndarray, keys: np.ndarray, links: SplitLinks
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Move each linked row to its links' part. Return the parts, and the row and link of each entry, sorted by link.

    A vector's first copy stands for them all. If their links are in different parts, only the most held out are kept.
    """
    by_key = np.argsort(keys, kind="stable")
    entries, found = find_sorted(keys[by_key], links.keys)
    rows, parts = first_copy[by_key[found]], parts.copy()
    parts[rows] = TRAINING
    np.minimum.at(parts, rows, links.parts[entries])
    if (parts[first_copy] == TEST).all():  # A domain of a few distinct vectors would have nothing left to fit on.
        parts[:] = TRAINING
    agrees = parts[rows] == links.parts[entries]
    distinct = np.unique(np.stack([links.links[entries][agrees], rows[agrees].astype(np.uint64)]), axis=1)
    return parts, (distinct[1].astype(np.int64), distinct[0])


def _test_unseen(parts: np.ndarray, first_copy: np.ndarray, was_fitted: np.ndarray, linked: np.ndarray) -> np.ndarray:
    """Return the parts with no test row that an earlier fit has used. Any unseen rows take their places.

    The rows at the positions `linked` take their part from their links, so none of them joins the test.
    """
    is_unseen, parts = first_copy == np.arange(len(parts)), parts.copy()
    is_unseen[first_copy[was_fitted]] = False
    leaving = np.flatnonzero((parts == TEST) & ~is_unseen)
    joining = np.setdiff1d(np.flatnonzero((parts != TEST) & is_unseen), linked)[: len(leaving)]
    parts[leaving] = VALIDATION
    parts[leaving[: len(joining)]], parts[joining] = parts[joining], TEST
    return parts


def _in_order(parts: np.ndarray, first_copy: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Return row positions in the order test, validation, training, and the sizes of the first two parts.

    The copies of a held-out row are dropped: a map would memorise the row from them, or a test would count it twice.
    """
    distinct, copies_together = np.unique(first_copy), np.argsort(first_copy, kind="stable")
    test, validation = (distinct[parts[distinct] == part] for part in (TEST, VALIDATION))
    training = copies_together[parts[first_copy[copies_together]] == TRAINING]
    return np.concatenate([test, validation, training]), len(test), len(validation)


def _as_numbers(column: pa.Array) -> np.ndarray:
    """Return the column as float64, with NaN for what is not a number. Numbers in text, as in CSV files, count."""
    if is_text(column.type):
        column = pc.if_else(pc.match_substring_regex(column, f"^{NUMBER}$"), column, None)
    elif not is_number(column.type):
        return np.full(len(column), np.nan)
    return pc.cast(column, pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _has_fractions(numbers: np.ndarray) -> bool:
    return bool(np.any(numbers > np.floor(numbers)))


def _rank_weights(weights: np.ndarray | None, row_count: int) -> np.ndarray:
    """Return weights from 1 to 4 by rank. Popularity is so skewed that a few rows would otherwise outweigh the rest."""
    if weights is None:
        return np.ones(row_count, np.float32)
    return (1 + 3 * np.searchsorted(np.sort(weights), weights) / row_count).astype(np.float32)
