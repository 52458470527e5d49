"""Taking out the small shift that adversarial training leaves between a mapped source and the target."""

from dataclasses import replace

from ucan_dist.align.model import DomainMap
from ucan_dist.align.starts.closed_form import WeightedPair
from ucan_dist.numerics.principal import spread_rows
from ucan_dist.numerics.ridge import Ridge

TRUST_PER_ROW = 0.3
"""How fast the source's mean is believed as its rows grow. More closes the gap further, and fits more of its noise."""
ITERATIONS = 3
"""The output is normalised after the bias is added, so one correction does not close the whole gap."""


def recentre(domain_map: DomainMap, pair: WeightedPair, target_map: DomainMap) -> DomainMap:
    """Return the map with its generator's last bias changed, so that the source's mean meets the target's.

    The input noise that steadies training also hides small shifts from the discriminator, but not from a probe.
    """
    source_shares = pair.source_weights / pair.source_weights.sum()
    target_shares = pair.target_weights / pair.target_weights.sum()
    target_rows = target_map(pair.target.rows)
    target_mean, dimension = target_shares @ target_rows, target_rows.shape[1]
    # Where the target varies much, a gap between the means is mostly sampling error, and is shrunk. Where it is flat,
    # any gap gives the domain away, and is closed in full.
    covariance = Ridge(spread_rows(target_rows, target_shares, target_mean))
    ridge = TRUST_PER_ROW * len(pair.source.rows) / dimension
    for _ in range(ITERATIONS):
        gap = target_mean - source_shares @ domain_map(pair.source.rows)
        gap = covariance.solve(gap[:, None], ridge)[:, 0] * ridge * dimension**0.5
        domain_map = replace(domain_map, layers=(*domain_map.layers[:-1], domain_map.layers[-1] + gap))
    return domain_map
