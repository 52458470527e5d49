"""Whether vectors still come from the embedding model that an alignment was fitted on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np


def first_sign(parts: Sequence[tuple[str, Mapping[str, Sequence[float]]]]) -> str | None:
    """A sentence, from the name of each part of the input and what was observed of each domain in it.

    Each domain is judged as a whole, and each part by its directions, since one file may come from a newer model.
    """
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))
    for _, observed in parts:
        for domain, sums in observed.items():
            totals[domain] += sums
    findings = [(f'domain "{domain}"', staleness(*sums)) for domain, sums in totals.items()]
    findings.append(("the input", staleness(*sum(totals.values(), np.zeros(4)))))
    for name, observed in parts:
        _, _, checked, kept = sum(map(np.array, observed.values()), np.zeros(4))
        findings.append((name, staleness(0, 0, checked, kept, least_kept=0.1)))
    return next((f"In {where}, {why}." for where, why in findings if why), None)


def staleness(seen: float, moved: float, checked: float, kept: float, least_kept: float = 0.4) -> str | None:
    """The sign of another model in these sums of `Landmarks.observe`, if there is one."""
    if seen >= 16 and moved > seen / 2:
        return f"{moved:.0f} of {seen:.0f} sampled ids have moved far from the vectors they had"
    if checked >= 100 and kept < least_kept * checked:
        return "the vectors no longer lie along the directions they did"
    return None
