"""Cross-validation splits that are stratified by class, and keep the copies of a vector on one side."""

import numpy as np

FOLDS = 5
REPEATS = 2
"""Five folds, twice over, give the ten 80/20 splits of the UCAN paper."""


def held_out_masks(codes: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Return a mask (FOLDS * REPEATS, rows) of the rows that each split holds out.

    `codes` are the rows' classes, and rows with equal `groups` stay together. The first FOLDS splits hold out every
    row once, as do the next FOLDS.

    The groups themselves are split, each under its rarest class. `StratifiedGroupKFold` would do much the same, in a
    Python loop over the groups that takes 4 s for 20,000 rows.
    """
    rarest_first = np.argsort(np.bincount(codes)[codes], kind="stable")
    _, first_rows, sorted_groups = np.unique(groups[rarest_first], return_index=True, return_inverse=True)
    group_classes, rng, masks = codes[rarest_first[first_rows]], np.random.default_rng(seed), []
    for _ in range(REPEATS):
        # Each class's groups are shuffled, and then all are dealt out to the folds in turn.
        order = np.lexsort((rng.random(len(group_classes)), group_classes))
        folds = np.empty(len(codes), int)
        folds[rarest_first] = (np.argsort(order) % FOLDS)[sorted_groups]
        masks.append(folds == np.arange(FOLDS)[:, None])
    return np.concatenate(masks)
