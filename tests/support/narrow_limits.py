"""Lets small made-up vectors take the paths that are meant for wide ones."""

import sys

import ucan_dist.align.space.nightly
import ucan_dist.align.training.local  # noqa: F401

LIMITS = {
    "MOST_DENSE_WIDTH": 32,
    "MOST_EXACT_RANK": 64,
    "LEADING_DIRECTIONS": 32,
    "MOST_SPREAD_ROWS": 256,
    "SEARCHED_AXES": 32,
    "FLIPPED_AXES": 32,
    "TESTED_PAIRS": 100,
}


def lower_the_limits(monkeypatch, **limits):
    """Set LIMITS, or `limits` in their place, in every module that has imported them."""
    for module in [module for name, module in sys.modules.items() if name.startswith("ucan_dist.")]:
        for name, value in (LIMITS | limits).items():
            if name in vars(module):
                monkeypatch.setattr(module, name, value)
