"""Deciding which rows of a domain go into which shard, and which shards of the previous release are kept.

A run never changes a shard. When some of its rows have been deleted or replaced, it is kept with those rows marked as
gone, and the new rows go into new shards.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from ucan_dist.data.row_ranges import RowRange, count_rows, split_ranges

MIN_LIVE_SHARE = 0.8
"""An earlier shard is rebuilt once less than this share of its rows remains. A higher share would rebuild more often,
and a lower one would spend more memory and search time on rows that are gone."""
MIN_SIZE_SHARE = 0.2
"""It is also rebuilt if it is under this share of a full shard, so that nightly additions do not pile up as many small
shards, each of which every query has to search."""


@dataclass(frozen=True)
class ShardPlan:
    """The rows of one shard, in the order in which its index holds them."""

    ranges: list[RowRange]
    earlier: str | None = None
    """The name of the earlier shard that is kept, or None if the shard has to be built."""
    gone: list[tuple[int, int]] = field(default_factory=list)
    """The (start, stop) positions of the kept shard's rows that are no longer in the domain."""

    @property
    def rows(self) -> int:
        """The number of rows in the index, including those that are gone."""
        return count_rows(self.ranges)


def plan_shards(
    groups: Sequence[RowRange], max_rows: int, earlier: Mapping[str, Sequence[RowRange]]
) -> list[ShardPlan]:
    """Return shards of at most `max_rows` in which each of a domain's rows is live exactly once.

    `groups` are the domain's row groups in the aligned files, and `earlier` gives the rows of its shards in the
    previous release, by name. A row group that is in both must have the same content.
    """
    full_rows = min(max_rows, count_rows(groups))
    covered: dict[tuple[str, int], list[RowRange]] = {(group.file, group.group): [] for group in groups}
    kept = []
    for name, ranges in earlier.items():
        live = [rows for rows in ranges if (rows.file, rows.group) in covered]
        if count_rows(live) >= max(MIN_LIVE_SHARE * count_rows(ranges), MIN_SIZE_SHARE * full_rows):
            kept.append(ShardPlan(list(ranges), name, _gone(ranges, covered)))
            for rows in live:
                covered[rows.file, rows.group].append(rows)
    uncovered = [gap for group in groups for gap in _gaps(group, covered[group.file, group.group])]
    return kept + [ShardPlan(ranges) for ranges in split_ranges(uncovered, max_rows)]


def _gone(ranges: Sequence[RowRange], present: Container[tuple[str, int]]) -> list[tuple[int, int]]:
    """Return the (start, stop) positions in a shard of the ranges whose (file, row group) is no longer present."""
    gone, position = [], 0
    for rows in ranges:
        if (rows.file, rows.group) not in present:
            gone.append((position, position + rows.rows))
        position += rows.rows
    return gone


def _gaps(group: RowRange, covered: Sequence[RowRange]) -> list[RowRange]:
    """Return the parts of a row group that lie outside the `covered` ranges."""
    gaps, position = [], 0
    for rows in sorted(covered, key=lambda rows: rows.start):
        gaps.append(group.slice(position, rows.start - position))
        position = rows.start + rows.rows
    gaps.append(group.slice(position, group.rows - position))
    return [gap for gap in gaps if gap.rows > 0]
