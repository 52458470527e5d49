"""Domain probes: classifiers whose held-out AUC says how strongly the domain shows (UCAN paper, section III).

A domain probe tells a source's rows from the target's. The paper's probe is a linear SVM. Here the linear probe is
solved in closed form, and there is an MLP probe too.

They are not scikit-learn's because a fit trains one for each domain, trial and fold, and these train as one stack.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from ucan_dist.device import CPU, fast_dtype, memory_scale, seeded
from ucan_dist.numerics.forward import forward
from ucan_dist.numerics.linalg import solve_positive_definite
from ucan_dist.numerics.mlp import init_layers, train
from ucan_dist.numerics.neighbours import inner_products
from ucan_dist.numerics.resampling import systematic_resample

FOLD_ROWS = 512
"""Each fold of each domain is resampled to this many rows, so that all pairs have one shape and can be stacked. Two
such folds give an AUC to about 0.013."""
MLP_ROWS = 1_536
"""The rows of each domain that the MLP probe trains on. More would find fainter traces, and take more memory."""
HIDDEN, STEPS, BATCH, LEARNING_RATE = 128, 300, 64, 5e-3
"""The MLP probe's width and training, with BATCH rows from each domain in a step. It runs for every trial, so it is
small and its rate is high. A test checks that its AUC is within 0.04 of scikit-learn's MLP."""
STACK_VALUES = 1 << 25
"""One stack's inputs hold at most this many float32 values, which is 128 MB. Training takes about three times that."""
SATURATED_AUC = 0.999
"""From this linear AUC up, the MLP could add nothing that shows in a report, and is not trained."""
DISCRIMINANT_RIDGE = 0.01
"""As a share of the mean variance. It is slight, since a domain may show only where there is little variance."""


@dataclass(frozen=True)
class ProbeFolds:
    """Which of one domain's rows a probe draws. Rows are repeated in proportion to their weights."""

    picks: Tensor
    """(2, FOLD_ROWS + MLP_ROWS): each fold's positions in the held-out rows followed by the training rows."""
    effective_size: float
    """Kish's effective sample size: the number of equally weighted held-out rows that would say as much."""

    @classmethod
    def of(cls, held_out_weights: Tensor, training_weights: Tensor, least_size: int = 2) -> "ProbeFolds | None":
        """Return the folds for rows with these weights, which are on the host, or None below `least_size`.

        A fold begins with half of the held-out rows. The rest of it, for the MLP, mixes that half with the training
        rows. The rows are halved before they are resampled, so no held-out row is in both folds.
        """
        effective_size = float(held_out_weights.sum() ** 2 / held_out_weights.square().sum().clamp(min=1e-12))
        if effective_size < least_size:
            return None
        weights = torch.cat([held_out_weights, training_weights])
        training, folds = torch.arange(len(held_out_weights), len(weights)), []
        for half in (held_out_weights > 0).nonzero()[:, 0].tensor_split(2):
            pools = (half, FOLD_ROWS), (torch.cat([half, training]), MLP_ROWS)
            folds.append(torch.cat([pool[systematic_resample(weights[pool], size)] for pool, size in pools]))
        return cls(torch.stack(folds), effective_size)


@dataclass(frozen=True)
class ProbeInputs:
    """One domain's mapped rows (n, d) for a domain probe."""

    folds: ProbeFolds
    held_out_rows: Tensor
    training_rows: Tensor | None
    """Rows that the map was fitted on. The MLP probe needs many rows, so it trains on these too, and none is scored.
    Without them there is only the linear probe."""

    def resampled(self) -> Tensor:
        """Return the two folds' rows (2, FOLD_ROWS, d), each followed by MLP_ROWS more if there are training rows."""
        if self.training_rows is None:
            return self.held_out_rows[self.folds.picks[:, :FOLD_ROWS]]
        return torch.cat([self.held_out_rows, self.training_rows])[self.folds.picks]


ProbePair = tuple[ProbeInputs, ProbeInputs]
"""The inputs of a source and of the target."""


@dataclass(frozen=True)
class DomainAuc:
    """The held-out AUCs of telling two domains apart: 0.5 if the domain is hidden, and 1 if it is plain to see."""

    linear: float
    nonlinear: float
    """The better of the linear probe and the MLP, so it is never below `linear`. Without the MLP it is `linear`."""
    error: float
    """The standard error of `nonlinear`."""


def probe_domains(pairs: Iterable[ProbePair | None]) -> list[DomainAuc | None]:
    """Return the AUCs for each pair, by two-fold cross-validation on its held-out rows, and None for None.

    The pairs are taken a stack at a time, so if they come from a generator, memory does not grow with their number.
    They may differ in width, as raw and aligned rows do once a space has outlived its embedding model.
    """
    aucs: dict[int, DomainAuc | None] = {}
    stacks: dict[tuple[int, bool], dict[int, ProbePair]] = {}
    for index, pair in enumerate(pairs):
        aucs[index] = None
        if pair:
            width = pair[0].held_out_rows.shape[1]
            stack = stacks.setdefault((width, pair[0].training_rows is None), {})
            stack[index] = pair
            values_per_pair = 4 * (FOLD_ROWS + MLP_ROWS) * width  # Two folds of two domains.
            if (len(stack) + 1) * values_per_pair > STACK_VALUES * memory_scale():
                aucs.update(zip(stack, _probe_stack(list(stack.values())), strict=True))
                stack.clear()
    for stack in filter(None, stacks.values()):
        aucs.update(zip(stack, _probe_stack(list(stack.values())), strict=True))
    return list(aucs.values())


def _probe_stack(pairs: Sequence[ProbePair]) -> list[DomainAuc]:
    # The axes are (pair, fold, domain, row, d). Each pair's scored rows are centred, and get a mean variance of 1.
    first = pairs[0][0].resampled()
    rows = first.new_empty(len(pairs), 2, 2, *first.shape[1:])
    for pair, pair_rows in zip(pairs, rows, strict=True):
        pair_rows[:, 0], pair_rows[:, 1] = (inputs.resampled() for inputs in pair)
    scored = rows[..., :FOLD_ROWS, :]
    rows -= scored.mean((1, 2, 3), keepdim=True)
    rows /= scored.square().mean((1, 2, 3, 4), keepdim=True).sqrt().clamp(min=1e-12)
    # From here the axes are (probe, domain, row, d). Each probe trains on one fold, and is tested on the other.
    train_rows, test_rows = rows.flatten(0, 1), scored.flip(1).flatten(0, 1)

    linear_aucs = _pair_aucs(_discriminant_scores(train_rows[:, :, :FOLD_ROWS], test_rows)).cpu()
    mlp_aucs, needs_mlp = linear_aucs.clone(), linear_aucs < SATURATED_AUC
    if train_rows.shape[2] > FOLD_ROWS and needs_mlp.any():
        probes = needs_mlp.repeat_interleave(2).nonzero()[:, 0].to(rows.device)
        mlp_aucs[needs_mlp] = _pair_aucs(_mlp_scores(train_rows[probes, :, FOLD_ROWS:], test_rows[probes])).cpu()

    results = []
    for pair, linear_auc, mlp_auc in zip(pairs, linear_aucs.tolist(), mlp_aucs.tolist(), strict=True):
        auc = max(linear_auc, mlp_auc)
        # At an AUC of 0.5 this is the Mann-Whitney variance, (1/m + 1/n) / 12. The floor keeps it above 0 at 1.
        inverse_sizes = sum(1 / min(inputs.folds.effective_size, 2 * FOLD_ROWS) for inputs in pair)
        variance = max(auc * (1 - auc), 0.01) / 3 * inverse_sizes
        results.append(DomainAuc(linear_auc, auc, variance**0.5))
    return results


def _discriminant_scores(train_rows: Tensor, test_rows: Tensor) -> Tensor:
    """Fit Fisher's linear discriminant on rows (probes, 2, rows, d). Return test scores, high for the source."""
    means = train_rows.mean(2, keepdim=True)
    centred = (train_rows - means).flatten(1, 2)
    gap, (count, width) = (means[:, 0] - means[:, 1]).mT, centred.shape[1:]
    is_dual = count < width
    gram = torch.stack([inner_products(rows, rows) for rows in centred]) if is_dual else centred.mT @ centred
    gram.div_(count).diagonal(dim1=1, dim2=2).add_(DISCRIMINANT_RIDGE)
    if is_dual:  # The Woodbury identity gives the same direction from the span of the rows.
        direction = gap - centred.mT @ solve_positive_definite(gram, centred @ gap) / count
    else:
        direction = solve_positive_definite(gram, gap)
    return (test_rows @ direction[:, None]).squeeze(-1)


def _mlp_scores(train_rows: Tensor, test_rows: Tensor) -> Tensor:
    """Train MLPs on rows (probes, 2, rows, d) with the logistic loss. Return test logits, high for the source."""
    generator, device = seeded(0), train_rows.device
    layers = init_layers([train_rows.shape[-1], HIDDEN, 1], len(train_rows), generator, device)
    signs = torch.where(torch.arange(2 * BATCH, device=device) < BATCH, -1.0, 1.0)[:, None]
    train_rows = train_rows.to(fast_dtype(device))

    def batch_loss(picks: Tensor) -> Tensor:
        logits = forward(layers, train_rows.index_select(2, picks).flatten(1, 2))
        return softplus(signs * logits).mean(1).sum()

    batches = torch.randint(MLP_ROWS, (STEPS, BATCH), generator=generator).to(device)
    train(layers, batches, batch_loss, lambda step: LEARNING_RATE)
    with torch.no_grad():
        return forward(layers, test_rows.flatten(1, 2)).view(test_rows.shape[:3])


def _pair_aucs(scores: Tensor) -> Tensor:
    """Return each pair's AUC, averaged over its two folds, from `scores` of shape (2 x pairs, 2, rows)."""
    return placements(scores[:, 0], scores[:, 1]).view(len(scores) // 2, -1).mean(1)


def placements(positives: Tensor, negatives: Tensor) -> Tensor:
    """Return, for each positive score, the share of negative scores below it along the last axis. Ties count half.

    These are the placement values of DeLong's test. Their mean is the AUC, and their spread gives its error.
    """
    if negatives.device == CPU and negatives.dtype == torch.float32:  # NumPy sorts many times faster than torch.
        ordered = torch.from_numpy(np.sort(negatives.detach().contiguous().numpy()))
    else:
        ordered = negatives.sort(-1).values
    ordered, positives = ordered.contiguous(), positives.contiguous()
    twice_below = torch.searchsorted(ordered, positives) + torch.searchsorted(ordered, positives, right=True)
    return twice_below / (2 * negatives.shape[-1])
