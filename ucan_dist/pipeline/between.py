"""Scoring searches between source domains, on the test rows that the check stage's tasks have set aside."""

from collections.abc import Mapping

from ucan_dist.evaluate.between_plan import HeldOutRows, choose_sources
from ucan_dist.pipeline.check_records import CheckedDomain
from ucan_dist.pipeline.part_sample import SamplePlan
from ucan_dist.records import BetweenSources


def compared_sources(plan: SamplePlan) -> list[str]:
    """Return the sources between which searches are scored."""
    labelled = {name: int(counts[1]) for name, counts in plan.tallies.items() if name != plan.target}
    return choose_sources(labelled) if plan.keep else []


def held_out_of_sources(plan: SamplePlan, checked: Mapping[str, CheckedDomain]) -> dict[str, HeldOutRows]:
    """Return the labelled test rows of the sources between which searches are scored."""
    return {name: rows for name in compared_sources(plan) if name in checked and (rows := checked[name].held_out)}


def between_sources(rows: Mapping[str, HeldOutRows], source_count: int) -> BetweenSources | None:
    """Return the gain of searches between two or more sources. It runs in a worker."""
    from ucan_dist.evaluate.between import score_between_sources  # It brings in torch.

    return score_between_sources(rows, source_count)
