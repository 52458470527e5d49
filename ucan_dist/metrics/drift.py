"""Whether vectors still come from the embedding model that an alignment was fitted on."""


def staleness(seen: float, moved: float, checked: float, kept: float, least_kept: float = 0.4) -> str | None:
    """The sign of another model in these sums of `Landmarks.observe`, if there is one."""
    if seen >= 16 and moved > seen / 2:
        return f"{moved:.0f} of {seen:.0f} sampled ids have moved far from the vectors they had"
    if checked >= 100 and kept < least_kept * checked:
        return "the vectors no longer lie along the directions they did"
    return None
