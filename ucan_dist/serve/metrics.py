"""Prometheus metrics. No label takes its value from a request."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from ucan_dist.serve.bodies import State

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    """Those of one front."""

    def __init__(self) -> None:
        self.routes: set[str] = set()
        """Any other path is counted as "other"."""
        self._registry = registry = CollectorRegistry()
        self._requests = Counter("ucan_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "ucan_request_seconds", "Time to answer.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.batches = Histogram("ucan_batch_requests", "Requests in one call.", buckets=_SIZES, registry=registry)
        self.switches = Counter("ucan_release_switches", "Releases taken into use.", registry=registry)
        self.refusals = Counter("ucan_release_refusals", "Failed tries to open a release.", registry=registry)

    def count_request(self, path: str, status: int, seconds: float) -> None:
        route = path if path in self.routes else "other"
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def collect(self, state: State) -> list[Metric]:
        release = GaugeMetricFamily("ucan_release_info", "The release that answers.", labels=["release"])
        release.add_metric([state.release or ""], 1)
        return [
            *self._registry.collect(),
            release,
            GaugeMetricFamily("ucan_ready", "Whether queries can be answered.", state.ready),
            GaugeMetricFamily("ucan_release_refused", "Whether the current release is refused.", bool(state.refused)),
            GaugeMetricFamily("ucan_store_reachable", "Whether the output answers.", state.store_reachable),
            GaugeMetricFamily("ucan_holders_down", "Holders that cannot answer.", state.holders_down),
        ]


@dataclass(frozen=True)
class _Collected:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def exposition(fronts: Mapping[int, Iterable[Metric]]) -> bytes:
    """One page for all the fronts, by rank, since a scrape reaches any one of them."""
    merged: dict[str, Metric] = {}
    for rank, families in sorted(fronts.items()):
        for family in families:
            whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += [
                sample._replace(labels={**sample.labels, "front": str(rank)})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
    return generate_latest(_Collected(merged.values()))
