"""Cross-validating the probes on one feature's sample, and rating how strongly the feature is embedded."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from ucan_dist.apps.measure.mlp_probe import mlp_scores
from ucan_dist.apps.measure.results import Rating, Strength
from ucan_dist.apps.measure.settings import MeasureSettings
from ucan_dist.apps.measure.splits import FOLDS, held_out_masks
from ucan_dist.apps.measure.svm import svm_scores
from ucan_dist.data.copies import first_copies
from ucan_dist.errors import InputError
from ucan_dist.numerics.backend import Array

T = TypeVar("T")

TORCH_WORK = 200_000_000
"""From this many rows x dimensions x classes, the probes run in torch, which uses a GPU or all cores. On less, NumPy
has about finished by the time that torch is imported."""
MIN_CLASS_ROWS = 10
"""A class is scored if it has this many distinct vectors, which is two for each fold. The rows of smaller classes
still serve as negative examples."""
MAJOR_ACCURACY = 0.8
"""The DAN paper calls a feature major if a classifier's accuracy is above this."""
OUTLIER_DISTANCE = 5
"""Rows are clipped to this many times the median distance from the centre. The SVM's loss is squared, so one huge row
could otherwise decide it. A lower limit would start to erase real differences in length."""
MAX_CHANCE_AUC = 0.95
"""On very few rows the margin for chance would pass 1, and even a perfect probe would be rated "none"."""


class _LinearResult(NamedTuple):
    split_aucs: np.ndarray
    accuracy: float
    balanced_accuracy: float


def measure_strength(
    name: str, vectors: np.ndarray, codes: np.ndarray, uniform_rows: int, settings: MeasureSettings
) -> Strength:
    """Return how well the classes `codes`, numbered from 0, can be predicted from `vectors` (rows, d).

    The first `uniform_rows` are a uniform sample of the input, and plain accuracy is counted on them alone. The other
    rows top up rare classes.
    """
    vectors = standardise(vectors)
    groups = first_copies(vectors)
    num_classes = int(codes.max()) + 1
    class_sizes = np.bincount(np.unique(groups * num_classes + codes) % num_classes)  # Copies count once.
    scored = _classes_to_score(name, class_sizes, len(codes), settings.most_classes)

    # The scored classes are renumbered from 0, and all the others are pooled under the next code.
    new_codes = np.full(num_classes, len(scored))
    new_codes[scored] = np.arange(len(scored))
    codes = new_codes[codes]
    held_out = held_out_masks(codes, groups, settings.seed)

    def run_probes(rows: Array) -> tuple[_LinearResult, float | None]:
        linear = _cross_validate_svm(rows, codes, len(scored), held_out, uniform_rows)
        if not settings.nonlinear:
            return linear, None
        return linear, _cross_validate_mlp(rows, codes, len(scored), held_out[:FOLDS], settings.seed)

    is_large = vectors.size * len(scored) >= TORCH_WORK
    linear, mlp_auc = _in_torch(run_probes, vectors) if is_large else run_probes(vectors)
    auc = float(linear.split_aucs.mean())
    nonlinear_auc = None if mlp_auc is None else max(auc, mlp_auc)
    chance_auc = _highest_chance_auc(class_sizes[scored], class_sizes.sum())
    return Strength(
        auc=auc,
        auc_std=float(linear.split_aucs.std(ddof=1)),
        nonlinear_auc=nonlinear_auc,
        accuracy=linear.accuracy,
        balanced_accuracy=linear.balanced_accuracy,
        rating=_rating(auc, nonlinear_auc or auc, linear.balanced_accuracy, chance_auc),
        classes=len(scored),
        unscored_classes=num_classes - len(scored),
        sampled=len(codes),
    )


def _in_torch(function: Callable[[Array], T], vectors: np.ndarray) -> T:
    """Call `function` with the vectors as a tensor on the best device."""
    from ucan_dist.device import best_device, host_tensor, plain_torch, retry_out_of_memory

    with plain_torch():
        return retry_out_of_memory(lambda: function(host_tensor(vectors).to(best_device())))()


def standardise(vectors: np.ndarray) -> np.ndarray:
    """Clip the outliers among `vectors` (rows, d), and return float32 coordinates with mean 0 and variance 1."""
    stride = 1 + len(vectors) // 1_000  # The median of a thousand rows is near enough, and much quicker.
    centred = vectors.astype(np.float64) - np.median(vectors[::stride], 0)
    distances = np.linalg.norm(centred, axis=1, keepdims=True)
    if distances.any():
        limit = OUTLIER_DISTANCE * np.median(distances[distances > 0])
        centred *= limit / np.maximum(distances, limit)
    centred -= centred.mean(0)
    deviations = centred.std(0)
    floor = 1e-5 * deviations.max() or 1  # This keeps the rounding noise of a constant coordinate small.
    return (centred / np.maximum(deviations, floor)).astype(np.float32)


def _classes_to_score(name: str, class_sizes: np.ndarray, num_rows: int, max_classes: int) -> np.ndarray:
    """Return the codes of the classes that are large enough, largest first. Raise if there are fewer than two."""
    largest = np.argsort(-class_sizes, kind="stable")[:max_classes]
    scored = largest[class_sizes[largest] >= MIN_CLASS_ROWS]
    if len(scored) >= 2:
        return scored
    if len(class_sizes) == 1:
        description = "one class"
    else:
        description = f"{len(class_sizes):,} classes, and the second largest has {class_sizes[largest[1]]}"
    raise InputError(
        f'Column "{name}" cannot be measured: that takes two classes with {MIN_CLASS_ROWS} different vectors each. '
        f"In {num_rows:,} rows it has {description}."
    )


def _cross_validate_svm(
    vectors: Array, codes: np.ndarray, num_classes: int, held_out: np.ndarray, uniform_rows: int
) -> _LinearResult:
    """Return the AUC of each split that has one, and the two accuracies over the held-out rows of all splits."""
    aucs, tested, predicted, predicted_balanced = [], [], [], []
    for scores, is_test in zip(svm_scores(vectors, codes, num_classes, held_out), held_out, strict=True):
        if split_aucs := class_aucs(scores[:, is_test], codes[is_test]):
            aucs.append(np.mean(split_aucs))
        rows = np.flatnonzero(is_test & (codes < num_classes))
        tested.append(rows)
        predicted.append(scores[:, rows].argmax(0))
        ratios = _log_likelihood_ratios(scores[:, rows], scores[:, ~is_test], codes[~is_test])
        predicted_balanced.append(ratios.argmax(0))
    rows = np.concatenate(tested)
    is_right = (np.concatenate(predicted) == codes[rows])[rows < uniform_rows]
    accuracy = is_right.mean() if len(is_right) else 0
    right_by_class = np.bincount(codes[rows], np.concatenate(predicted_balanced) == codes[rows])
    balanced_accuracy = (right_by_class / np.bincount(codes[rows])).mean()
    return _LinearResult(np.array(aucs), float(accuracy), float(balanced_accuracy))


def _cross_validate_mlp(vectors: Array, codes: np.ndarray, num_classes: int, held_out: np.ndarray, seed: int) -> float:
    """Return the MLP's AUC, averaged over the scored classes and the splits."""
    aucs = []
    for scores, is_test in zip(mlp_scores(vectors, codes, held_out, seed), held_out, strict=True):
        aucs += class_aucs(scores[:num_classes], codes[is_test])
    return float(np.mean(aucs))


def class_aucs(scores: np.ndarray, codes: np.ndarray) -> list[float]:
    """Return one-against-all AUCs from `scores` (classes, rows), skipping a class with none of the rows or with all.

    This is the Mann-Whitney formula. `roc_auc_score` gives the same, and would add 1 s for every 30 classes.
    """
    aucs = []
    for code, (class_scores, ordered) in enumerate(zip(scores, np.sort(scores, axis=1), strict=True)):
        members = class_scores[codes == code]
        if pairs := len(members) * (len(codes) - len(members)):
            # The two sides count a tie as a half. Among themselves, the members win half of their comparisons.
            below = sum(np.searchsorted(ordered, members, side).sum() for side in ("left", "right")) / 2
            aucs.append(float(below - len(members) ** 2 / 2) / pairs)
    return aucs


def _log_likelihood_ratios(scores: np.ndarray, train_scores: np.ndarray, train_codes: np.ndarray) -> np.ndarray:
    """Rescale SVM `scores` (classes, rows) so that they no longer favour large classes.

    Each class's training scores are modelled as two Gaussians of equal variance, one for its members and one for the
    other rows. The result is the log of the ratio of the two densities.
    """
    is_member = train_codes == np.arange(len(scores))[:, None]
    num_members = is_member.sum(1, keepdims=True, dtype=np.float32)
    member_total = (train_scores * is_member).sum(1, keepdims=True)
    member_mean = member_total / np.maximum(num_members, 1)
    other_mean = (train_scores.sum(1, keepdims=True) - member_total) / np.maximum(len(train_codes) - num_members, 1)
    variance = np.square(train_scores - np.where(is_member, member_mean, other_mean)).mean(1, keepdims=True)
    return (scores - (member_mean + other_mean) / 2) * (member_mean - other_mean) / np.maximum(variance, 1e-12)


def _highest_chance_auc(class_sizes: np.ndarray, num_rows: int) -> float:
    """Return the mean AUC that lies three standard errors above 0.5, for classes that the vectors say nothing about.

    A fixed score's AUC then has the variance (1 / positives + 1 / negatives) / 12, and cross-validation doubles it.
    """
    variances = 2 * (1 / class_sizes + 1 / (num_rows - class_sizes)) / 12
    return min(0.5 + 3 * np.sqrt(variances.mean() / (len(class_sizes) - 1)), MAX_CHANCE_AUC)


def _rating(auc: float, nonlinear_auc: float, balanced_accuracy: float, chance_auc: float) -> Rating:
    if auc > chance_auc:
        return "major" if balanced_accuracy > MAJOR_ACCURACY else "minor"
    return "non-linear" if nonlinear_auc > chance_auc else "none"
