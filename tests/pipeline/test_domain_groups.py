"""How sources are divided between the workers."""

import pytest

from ucan_dist.align.training.groups import CPU_MEMORY_BYTES, group_size
from ucan_dist.pipeline.domain_group import deal_sources


def skewed(count):
    return {f"city-{rank}": min(20_000, 500_000 // rank) for rank in range(1, count + 1)}


@pytest.mark.parametrize("workers", [1, 2, 7, 64])
@pytest.mark.parametrize("count", [0, 1, 3, 19, 23, 299])
def test_each_source_is_in_one_group_that_fits_in_memory_and_no_worker_is_left_out(count, workers):
    rows = skewed(count)
    groups = deal_sources(rows, 128, CPU_MEMORY_BYTES, workers)
    assert sorted(name for group in groups for name in group) == sorted(rows)
    assert all(len(group) <= group_size(128, max(map(rows.get, group)), CPU_MEMORY_BYTES) for group in groups)
    assert len(groups) == count or len(groups) % workers == 0


def test_the_groups_of_a_round_have_equal_work_and_small_sources_share_larger_groups():
    rows = skewed(299)
    groups = deal_sources(rows, 128, CPU_MEMORY_BYTES, workers=2)
    work = [sum(map(rows.get, group)) for group in groups]
    assert work[0::2] == pytest.approx(work[1::2], rel=0.1)
    assert len(groups[-1]) > 2 * len(groups[0])
