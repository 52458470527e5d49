"""The linear probe: one-against-all SVMs for every class and split, solved together, in NumPy or torch.

scikit-learn's `LinearSVC` gives the same scores, but takes many times as long (`benchmarks/measure.py libraries`).
"""

import math
from collections.abc import Iterator

import numpy as np

from ucan_dist.numerics.backend import Array, as_float32, like, namespace, to_numpy

C = 3.0
"""The weight of the loss, for rows of a length near 1. scikit-learn's default of 1 loses a little on rare classes."""
TOLERANCE = 1e-6
"""A problem is solved when two steps in a row each lower its loss by less than this share. float32 resolves little
less."""
MAX_STEPS = 500
"""A guard against a problem that never meets the tolerance."""
STACK_VALUES = 1 << 20
"""About how many scores (problems x rows) to work on at once. At 4 MiB an array, they stay in a CPU's cache."""


def svm_scores(vectors: Array, codes: np.ndarray, num_classes: int, held_out: np.ndarray) -> Iterator[np.ndarray]:
    """Yield, for each split, the decision values (num_classes, rows) of all rows, held out or not.

    `vectors` (rows, d) are standardised, and `held_out` is a mask (splits, rows). A row whose code is `num_classes`
    is a negative example for every class.
    """
    solver = StackedLinearSVC(vectors / vectors.shape[1] ** 0.5, C)
    is_binary = num_classes == 2 and codes.max() == 1  # The second class's scores are then the first's, negated.
    signs = np.where(codes == np.arange(1 if is_binary else num_classes)[:, None], np.float32(1), np.float32(-1))
    for masks in _stacks(held_out, max(1, solver.stack_size // len(signs))):
        problems = (signs * ~masks[:, None]).reshape(-1, len(codes))
        solved = [to_numpy(solver.fit_scores(like(stack, vectors))) for stack in _stacks(problems, solver.stack_size)]
        for scores in np.split(np.concatenate(solved), len(masks)):
            yield np.concatenate([scores, -scores]) if is_binary else scores


def _stacks(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(rows, range(size, len(rows), size))


class StackedLinearSVC:
    """Fits many binary linear SVMs that share their rows (n, d), and differ in their labels.

    The objective is `LinearSVC`'s: |w|^2 / 2 + c * sum(max(0, 1 - y * w.x)^2), with the intercept as a part of w. The
    solver is preconditioned conjugate gradients (Polak-Ribiere), in which a step for the whole stack of problems is two
    matrix products with the rows.
    """

    def __init__(self, rows: Array, c: float) -> None:
        xp = namespace(rows)
        self._c = c
        self._rows = xp.concat([rows, xp.ones_like(rows[:, :1])], axis=1)
        eigenvalues, eigenvectors = xp.linalg.eigh(xp.asarray(self._rows.T @ self._rows, dtype=xp.float64))
        self._curvatures = 2 * c * as_float32(eigenvalues.clip(0, None))
        self._eigenvectors = as_float32(eigenvectors)
        self.stack_size = max(STACK_VALUES // len(rows), rows.shape[1] // 4)
        """How many problems to give `fit_scores` at once. Wide rows need more, to repay each pass over them."""

    def fit_scores(self, signs: Array) -> Array:
        """Fit one SVM for each row of `signs`, and return the decision values (problems, n) of all rows.

        `signs` (problems, n) holds 1 for a positive example, -1 for a negative one, and 0 for a row that is held out.
        """
        xp = namespace(signs)
        solutions = like(np.zeros((len(signs), self._rows.shape[1]), np.float32), signs)
        unsolved = like(np.arange(len(signs)), signs)

        # Start from the best model that has only an intercept. The slack is 1 - y * w.x, and 0 for a held-out row.
        weights, direction, last_preconditioned = (xp.zeros_like(solutions) for _ in range(3))
        num_examples = _dot(signs, signs)
        weights[:, -1:] = signs.sum(1, keepdims=True) / num_examples
        slack = abs(signs) - signs * weights[:, -1:]
        last_norm, last_gain = xp.ones_like(num_examples), xp.full_like(num_examples, math.inf)

        for _ in range(MAX_STEPS):
            in_margin = as_float32(slack > 0)
            violations = slack * in_margin
            loss = _dot(weights, weights) / 2 + self._c * _dot(violations, violations)
            violations *= signs
            gradient = weights - 2 * self._c * (violations @ self._rows)

            # Only the rows inside the margin give the loss its curvature. It is taken as their share of all rows'.
            curvatures = 1 + _dot(in_margin, in_margin) / len(self._rows) * self._curvatures
            preconditioned = (gradient @ self._eigenvectors / curvatures) @ self._eigenvectors.T
            momentum = (_dot(gradient, preconditioned - last_preconditioned) / last_norm).clip(0, None)
            direction = momentum * direction - preconditioned
            last_preconditioned, last_norm = preconditioned, _dot(gradient, preconditioned).clip(1e-30, None)

            margin_change = direction @ self._rows.T
            margin_change *= signs
            slope = _dot(gradient, direction)
            step = self._line_search(weights, direction, slack, in_margin, margin_change, slope)
            weights += step * direction
            margin_change *= step
            slack -= margin_change
            solutions[unsolved] = weights

            gain = abs(step * slope) / 2
            is_improving = (xp.maximum(gain, last_gain) > TOLERANCE * loss)[:, 0]
            last_gain = gain
            if not is_improving.any():
                break
            if not is_improving.all():  # Drop the solved problems from the stack.
                state = (unsolved, signs, slack, weights, direction, last_preconditioned, last_norm, last_gain)
                unsolved, signs, slack, weights, direction, last_preconditioned, last_norm, last_gain = (
                    array[is_improving] for array in state
                )
        return solutions @ self._rows.T

    def _line_search(
        self, weights: Array, direction: Array, slack: Array, in_margin: Array, margin_change: Array, slope: Array
    ) -> Array:
        """Return the step size (problems, 1) along `direction`, from two iterations of Newton's method.

        A step of 1 lowers each row's slack by its `margin_change`. `slope` is the loss's derivative at a step of 0,
        where `in_margin` is 1 for the rows with a positive slack and 0 for the others. It is overwritten.
        """
        xp, squared_length = namespace(slack), _dot(direction, direction).clip(1e-30, None)
        change_in_margin = xp.multiply(in_margin, margin_change, out=in_margin)
        step = -slope / (squared_length + 2 * self._c * _dot(change_in_margin, margin_change))

        new_slack = margin_change * -step
        new_slack += slack
        xp.multiply(new_slack > 0, margin_change, out=change_in_margin)
        slope = _dot(weights, direction) + step * squared_length - 2 * self._c * _dot(new_slack, change_in_margin)
        return step - slope / (squared_length + 2 * self._c * _dot(change_in_margin, margin_change))


def _dot(left: Array, right: Array) -> Array:
    """Return the inner product (problems, 1) of each pair of rows."""
    return namespace(left).linalg.vecdot(left, right)[:, None]
