"""What the text and the page both say of a back-test."""

from ucan_dist.records import BackTest

_WAYS = {
    "fitted": "fitted blend",
    "default": "default blend",
    "popularity": "popularity alone",
    "aligned": "taste alone, aligned vectors",
    "raw": "taste alone, raw vectors",
}


def hit_rates(test: BackTest) -> dict[str, float]:
    return {label: getattr(test.hit_rates, name) for name, label in _WAYS.items()} if test.hit_rates else {}


def findings(test: BackTest) -> list[str]:
    """Sentences."""
    if test.fitted_on:
        said = [f"The blend was fitted on {test.fitted_on:,} trips, and weighs taste by {test.taste:.2f}."]
    else:
        said = [
            "There are too few trips to fit on, so recommendations use the default blend. "
            "A trip needs one user's visits both at home and in another domain."
        ]
    if rates := test.hit_rates:
        gain, margin = rates.fitted - rates.popularity, 2 * rates.gain_error
        verdict = "beats" if gain > margin else "is worse than" if gain < -margin else "cannot be told from"
        said.append(f"On {test.tested_on:,} held-out trips it {verdict} popularity: {gain:+.3f} +/- {margin:.3f}.")
        if gain < -margin:
            said.append("Give more trips, or run without visits.")
        if not test.marked:
            said.append("No visit has the split test, so the vectors may have seen these trips, which flatters taste.")
    elif test.fitted_on:
        said.append("No trip is held out, so it is untested.")
    if test.unknown:
        said.append(f"{test.unknown:,} of {test.visits:,} visits are to ids that the release lacks.")
    if test.unknown_homes:
        said.append(f"Users whose home is not spelt as a domain have no trips: {', '.join(test.unknown_homes)}.")
    if test.unusable:
        said.append(f"Rows of the visits table that have no user or cannot be read: {test.unusable:,}.")
    return said
