"""The sample of raw rows that each part of the input leaves beside its aligned rows, for the check stage.

It is drawn while the part is mapped and is kept with it, so a refresh checks all of its input and reads only samples.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ucan_dist.data.anchor_rows import anchor_count, is_anchor
from ucan_dist.data.arrays import group_rows, plain
from ucan_dist.data.arrow_vectors import vector_column, vector_matrix
from ucan_dist.data.keys import find_sorted
from ucan_dist.data.links import TEST, SplitLinks
from ucan_dist.data.sampling import SampledRows, Tally, has_label, is_sampled, priorities
from ucan_dist.release.manifest import SAMPLES
from ucan_dist.release.workspace import Task
from ucan_dist.storage.folder import Folder
from ucan_dist.storage.frames import Span, read_tables, table_frame
from ucan_dist.storage.hashing import hash_strings, scramble

SAMPLED_ROWS = 200_000
"""The sources share this many rows. With ten or fewer, each has the sample that a fit would draw."""
LEAST_SOURCE_ROWS = 4_000
"""However many sources there are. It leaves 400 test rows or more, for a standard error of about 0.02."""
FILE_ROWS = 32
"""Every file gives at least this many rows, if it has them, so that each can be judged by itself."""
BUCKETS = 32
"""Sources are stored in this many groups by a hash of their names, so that a task reads few ranges of each file."""
TARGET_BUCKET = -1


class SampleBucket(NamedTuple):
    """Where one bucket of all parts' samples is stored, as one frame from each part that has rows in it."""

    spans: list[Span]
    first_pieces: list[int]
    """For each frame, how many pieces of input files the earlier parts have."""


@dataclass(frozen=True)
class SamplePlan:
    """Which rows of a run are sampled."""

    target: str
    keep: tuple[str, ...]
    tallies: Mapping[str, Tally]
    sample_rows: int
    seed: int
    """This and `sample_rows` are those of the fit, so that the rows held out then are held out again."""
    dimension: int
    """The largest width of the raw vectors, which decides how many anchor rows there are."""
    own_widths: Mapping[str, int] = field(default_factory=dict)
    """As `Reader.dimensions`. Such domains have buckets of their own, since a bucket's vectors have one width."""
    links: Mapping[str, SplitLinks] = field(default_factory=dict)
    """The rows of the test pairs count as random rows, so that kept maps are tested on them."""

    def anchor_count(self, domain: str) -> int:
        """Return how many anchor rows the release keeps of a domain, if the domain has that many."""
        return anchor_count(len(self.tallies), self.dimension, self.sample_rows, domain == self.target)

    def is_anchor(self, domain: str, keys: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of one domain that are drawn as anchors."""
        return is_anchor(keys, sum(self.tallies[domain][:2]), self.anchor_count(domain))

    def most_rows(self, domain: str) -> int:
        """Return about how many rows a domain's random sample has, if the domain has that many."""
        if domain == self.target:
            return self.sample_rows
        return min(self.sample_rows, max(LEAST_SOURCE_ROWS, SAMPLED_ROWS // max(1, len(self.tallies) - 1)))

    def buckets(self, domains: Sequence[str]) -> list[int]:
        """Return the bucket in which each domain's rows are stored. The target has one to itself."""
        numbers = (hash_strings(pa.array(domains, pa.string())) % np.uint64(BUCKETS)).tolist()
        return [
            TARGET_BUCKET if name == self.target else number + BUCKETS * self.own_widths.get(name, 0)
            for name, number in zip(domains, numbers, strict=True)
        ]

    def is_random(
        self, groups: Mapping[str, np.ndarray], keys: np.ndarray, kept: Sequence[pa.Array], weights: np.ndarray | None
    ) -> np.ndarray:
        """Return a mask of the rows in the random sample. `groups` gives the rows of each domain."""
        labelled, priority = has_label(kept, len(keys)), priorities(weights, len(keys))
        chosen = np.zeros(len(keys), bool)
        for name, rows in groups.items():
            most = self.most_rows(name)
            chosen[rows] = is_sampled(keys[rows], labelled[rows], priority[rows], self.tallies[name], most, self.seed)
            if (links := self.links.get(name)) is not None:
                chosen[rows] |= np.isin(keys[rows], links.keys[links.parts == TEST])
        return chosen


def sample_batch(
    plan: SamplePlan,
    reference_keys: np.ndarray,
    rows: SampledRows,
    domains: pa.Array,
    groups: Mapping[str, np.ndarray],
    pieces: np.ndarray,
) -> pa.Table:
    """Return a batch's random and anchor rows, a few of each of its files, and those with the sorted `reference_keys`.

    `groups` gives the rows of each domain, and `pieces` the position of each row's piece in the part, in rising order.
    """
    chosen = plan.is_random(groups, rows.keys, list(rows.kept.values()), rows.weights)
    chosen[find_sorted(reference_keys, rows.keys)[0]] = True
    for name, members in groups.items():
        chosen[members[plan.is_anchor(name, rows.keys[members])]] = True
    edges = np.concatenate([[0], np.flatnonzero(np.diff(pieces)) + 1, [len(pieces)]])
    chosen[np.linspace(edges[:-1], edges[1:] - 1, FILE_ROWS).astype(int)] = True
    taken = np.flatnonzero(chosen)
    assert rows.ids is not None
    columns = {"key": rows.keys[taken], "id": rows.ids.take(taken), "domain": domains.take(taken)}
    columns |= {"piece": pieces[taken], "vector": vector_column(np.take(rows.vectors, taken, 0))}
    columns |= {f"keep:{name}": column.take(taken) for name, column in rows.kept.items()}
    return pa.table(columns | ({} if rows.weights is None else {"weight": rows.weights[taken]}))


def write_sample(task: Task, plan: SamplePlan, batches: Sequence[pa.Table]) -> list[tuple[int, int, int]]:
    """Write a part's sampled batches with a frame for each bucket, and return each frame's bucket, start and stop."""
    if not batches:
        return []
    by_bucket = defaultdict(list)
    for table in batches:
        groups, members = group_rows(plain(table["domain"])), defaultdict(list)
        for bucket, rows in zip(plan.buckets(list(groups)), groups.values(), strict=True):
            members[bucket].append(rows)
        for bucket, own in members.items():
            by_bucket[bucket].append(table.take(np.concatenate(own)))
    sink, ranges = pa.BufferOutputStream(), []
    for bucket, tables in by_bucket.items():
        start = sink.tell()
        sink.write(table_frame(pa.concat_tables(tables).combine_chunks()))
        ranges.append((bucket, start, sink.tell()))
    task.write(sample_file(task.key), sink.getvalue())
    return ranges


def sample_file(task_key: str) -> str:
    """Return the name of the file that holds the sample of one part."""
    return f"{SAMPLES}/{task_key}.arrows"


@dataclass(frozen=True)
class DomainSample:
    """What all parts have kept of one domain. The random rows come first, in an order that their keys decide."""

    drawn: SampledRows
    pieces: np.ndarray
    """The position of each row's piece among the pieces of all parts."""
    random_rows: int

    @property
    def random(self) -> SampledRows:
        """The random rows alone, without those that were kept as reference rows or to represent a file."""
        drawn, count = self.drawn, self.random_rows
        return SampledRows(
            drawn.keys[:count],
            drawn.vectors[:count],
            {name: column[:count] for name, column in drawn.kept.items()},
            None if drawn.weights is None else drawn.weights[:count],
            None if drawn.ids is None else drawn.ids[:count],
        )


def read_samples(folder: Folder, bucket: SampleBucket, plan: SamplePlan) -> dict[str, DomainSample]:
    """Return the sample of each domain in one bucket."""
    tables = read_tables(folder, bucket.spans)
    pieces = [table["piece"].to_numpy() + first for table, first in zip(tables, bucket.first_pieces, strict=True)]
    table, all_pieces = pa.concat_tables(tables).combine_chunks(), np.concatenate(pieces)
    keys, vectors, groups = table["key"].to_numpy(), vector_matrix(table["vector"]), group_rows(plain(table["domain"]))
    kept = {name: plain(table[f"keep:{name}"]) for name in plan.keep}
    weights = table["weight"].to_numpy() if "weight" in table.column_names else None
    # Parts from earlier nights were sampled by the counts of their night, so the rule is applied again by tonight's.
    random, samples = plan.is_random(groups, keys, list(kept.values()), weights), {}
    for name, rows in groups.items():
        rows = rows[np.lexsort((scramble(keys[rows]), ~random[rows]))]
        labels = {column: values.take(rows) for column, values in kept.items()}
        ids = plain(table["id"].take(rows))
        drawn = SampledRows(keys[rows], vectors[rows], labels, None if weights is None else weights[rows], ids)
        samples[name] = DomainSample(drawn, all_pieces[rows], int(random[rows].sum()) or len(rows))
    return samples
