"""The papers' other way with many domains (UCAN, section V.A): all sources as one, through one generator."""

from collections.abc import Sequence

import torch

from ucan_dist.align.game import Game, Player, trained_map
from ucan_dist.align.maps import DomainMap
from ucan_dist.align.overlap import Overlap
from ucan_dist.align.sample import Sample
from ucan_dist.align.settings import Setting
from ucan_dist.align.starts import Evidence
from ucan_dist.device import fast_dtype
from ucan_dist.errors import UcanError


def shared_generator(
    sources: Sequence[Sample], target: Sample, untouched: DomainMap, setting: Setting, seed: int
) -> list[DomainMap]:
    if not setting.trains:
        return [untouched] * len(sources)
    rows, labels, keys, weights = (
        torch.cat([getattr(one, name)[one.fitting] for one in sources])
        for name in ("rows", "labels", "keys", "weights")
    )
    pooled = Sample("", rows, labels, keys, weights, test_rows=0, validation_rows=0)
    player = Player(Evidence.on(pooled, target, Overlap.whole(pooled, target)), untouched, setting)
    game = Game([player], untouched, seed, fast_dtype(rows.device))
    game.play(setting.steps)
    state = game.states()[0]
    if not all(layer.isfinite().all() for layer in state.average):
        raise UcanError("The shared generator diverged. Lower align.learning_rate.")
    return [trained_map(untouched, setting, state)] * len(sources)
