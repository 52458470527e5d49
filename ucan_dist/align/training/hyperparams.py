"""The hyperparameters that a search tries, from each method's defaults and the user's lists and ranges."""

import itertools
import math
import random
from dataclasses import asdict, dataclass, replace
from typing import Any

from ucan_dist.config import Align, Range

SEARCHABLE = (
    "alpha",
    "beta",
    "neighbour_pull",
    "pairwise",
    "label_pull",
    "pair_pull",
    "noise",
    "learning_rate",
    "hidden",
    "batch",
)
"""The settings under `align` that may be a list or a range."""
DRAWS_PER_TRIAL = 4
"""Random draws can repeat, so more are drawn than the budget needs."""


@dataclass(frozen=True)
class Hyperparams:
    """The settings of one adversarial training. `config.Align` says what each means.

    The defaults are those with which method auto hides a domain, and were chosen on the data sets in docs/results.md.
    They are small beside the papers', because a good start leaves training little to do.
    """

    alpha: float = 20
    beta: float = 1
    neighbour_pull: float = 0
    pairwise: float = 0
    label_pull: float = 1.2
    pair_pull: float = 3
    noise: float = 0.2
    learning_rate: float = 2e-3
    hidden: int = 128
    batch: int = 256
    steps: int = 1_500
    as_in_paper: bool = False
    """Whether to train as the papers do: no residual connection, a constant learning rate, and no weight averaging."""
    saturating: bool = False
    """Whether to use the earlier paper's generator loss, which has D(G(x)) where UCAN has its logarithm."""

    @property
    def trains(self) -> bool:
        """Whether there is any training. With an infinite alpha or no steps, the start is the whole map."""
        return math.isfinite(self.alpha) and self.steps > 0

    @property
    def stacking_key(self) -> "Hyperparams":
        """Models with equal keys can be trained in one stack, since they differ only in loss weights and noise."""
        return replace(self, alpha=0, beta=0, neighbour_pull=0, pairwise=0, label_pull=0, pair_pull=0, noise=0)

    def params(self) -> dict[str, float]:
        """Return the values that a search may vary. Without training, only the infinite alpha has a meaning."""
        return {name: getattr(self, name) for name in SEARCHABLE} if self.trains else {"alpha": math.inf}

    def for_report(self) -> dict[str, float]:
        """Return the values that a domain's report lists beside alpha."""
        return {name: value for name, value in asdict(self).items() if name in (*SEARCHABLE[1:], "steps")}


START_ALONE = Hyperparams(alpha=math.inf)
PAIRWISE_BASELINES = ("ucan", "dan")
"""These begin from the identity map, and then go through the search and the final training as method auto does."""

# The papers give no layer sizes or optimiser, so these are the usual ones for a small GAN.
_PAPER_DEFAULTS = Hyperparams(
    alpha=1,
    label_pull=0,
    pair_pull=0,
    noise=0,
    learning_rate=2e-4,
    hidden=256,
    batch=512,
    steps=30_000,
    as_in_paper=True,
)
# The learning rate and batch size are MUSE's. Its discriminator is wider, and it trains for longer.
_ORTHOGONAL_DEFAULTS = Hyperparams(alpha=0, learning_rate=0.1, hidden=256, batch=32, steps=10_000)
_DEFAULTS = {
    # Light training, mostly on the labels. On real venues, 500 steps gained no precision and lost stability.
    "auto": Hyperparams(beta=0.1, neighbour_pull=1, label_pull=2, steps=200),
    "ucan": _PAPER_DEFAULTS,
    "shared": _PAPER_DEFAULTS,
    "dan": replace(_PAPER_DEFAULTS, saturating=True),
    "muse": _ORTHOGONAL_DEFAULTS,
    "umwe": _ORTHOGONAL_DEFAULTS,
}
_AUTO_ALPHAS, _BOUNDED_ALPHAS = (math.inf, 20.0), (math.inf, 20.0, 6.0)
"""The start alone and the default. Under a bound a lower alpha is tried too, and one below 6 hid no better than 6."""
LAX_BOUND = 0.75
"""From this bound on the domain's AUC up, training keeps neighbours too. On real venues, that term stops the AUC from
falling much further."""


def candidates_to_search(align: Align) -> list[Hyperparams]:
    """Return the candidates of the search. Methods that fit their maps in one go leave nothing to search or train."""
    return expand_candidates(align) if align.method in ("auto", *PAIRWISE_BASELINES) else [START_ALONE]


def may_skip_training(align: Align) -> bool:
    """Return whether the start alone is an allowed outcome. A user who names only finite alphas asks for training."""
    return align.method == "auto" and (
        align.alpha is None or (isinstance(align.alpha, tuple) and math.inf in align.alpha)
    )


def asks_for_training(align: Align) -> bool:
    """Return whether the user wants training tried even where no labels could show a gain from it."""
    return align.alpha is not None or align.max_domain_auc is not None or align.objective is not None


def is_default_search(align: Align) -> bool:
    """Return whether the search only asks if the default training beats the start, with nothing set by the user."""
    is_set = any(getattr(align, name) is not None for name in (*SEARCHABLE, "steps"))
    return align.method == "auto" and not (is_set or asks_for_training(align))


def asks_for_hiding(align: Align) -> bool:
    """Return whether training is to hide the domain: the user has set a bound on its AUC, or insists on training."""
    return align.steps != 0 and (align.max_domain_auc is not None or not may_skip_training(align))


def default_hyperparams(align: Align) -> Hyperparams:
    """Return the method's own values, which hold for whatever is not searched."""
    defaults = _DEFAULTS.get(align.method, START_ALONE)
    if align.method == "auto" and asks_for_hiding(align):
        defaults = Hyperparams(neighbour_pull=float((align.max_domain_auc or 0) >= LAX_BOUND))
    return defaults if align.steps is None else replace(defaults, steps=align.steps)


def search_space(align: Align) -> dict[str, Range | tuple[float, ...]]:
    """Return the list or range of each hyperparameter that the user has set, or that the method searches by default."""
    space = {name: getattr(align, name) for name in SEARCHABLE if getattr(align, name) is not None}
    if align.method == "auto":
        space.setdefault("alpha", _AUTO_ALPHAS if align.max_domain_auc is None else _BOUNDED_ALPHAS)
    return space


def with_values(defaults: Hyperparams, values: dict[str, Any]) -> Hyperparams:
    """Return the candidate at one point of the search space."""
    sizes: dict[str, Any] = {name: max(8, round(values[name])) for name in ("hidden", "batch") if name in values}
    candidate = replace(defaults, **values | sizes)
    # Without training the other values mean nothing, so all such candidates are the same one.
    return candidate if candidate.trains else replace(defaults, alpha=math.inf)


def expand_candidates(align: Align) -> list[Hyperparams]:
    """Return every combination of the user's values, or a seeded draw if there are ranges or too many combinations.

    The start alone comes first, and the rest follow by the distance of alpha from the method's default. Of two trials
    with the same objective, the earlier wins.
    """
    defaults, space = default_hyperparams(align), search_space(align)
    combinations = _combinations(list(space.values()), align.trials, align.seed)
    candidates = [with_values(defaults, dict(zip(space, values, strict=True))) for values in combinations]
    distinct = list(dict.fromkeys(candidates))[: align.trials]
    default_alpha = defaults.alpha if defaults.trains else 0
    return sorted(distinct, key=lambda trial: (trial.trains, abs(math.log1p(trial.alpha) - math.log1p(default_alpha))))


def _combinations(space: list[Any], budget: int, seed: int) -> list[tuple[float, ...]]:
    """Return the whole grid if it is within the `budget`, and otherwise random draws from the lists and ranges."""
    has_range = any(isinstance(values, Range) for values in space)
    if not has_range and math.prod(map(len, space)) <= budget:
        return list(itertools.product(*space))
    rng = random.Random(seed)
    return list(zip(*(_stratified_draws(values, budget, rng) for values in space), strict=True))


def _stratified_draws(values: Range | tuple[float, ...], strata: int, rng: random.Random) -> list[float]:
    """Draw values as a Latin hypercube does, so that each run of `strata` draws covers them evenly."""
    quantiles = [
        (stratum + rng.random()) / strata
        for _ in range(DRAWS_PER_TRIAL)
        for stratum in rng.sample(range(strata), strata)
    ]
    if not isinstance(values, Range):
        return [values[int(quantile * len(values))] for quantile in quantiles]
    low, high = values.low, values.high
    draws = [low * (high / low) ** quantile if low else high * quantile for quantile in quantiles]
    return [float(f"{draw:.3g}") for draw in draws]
