"""The service's Prometheus metrics. No label takes its value from a request, so a client cannot add time series."""

import functools
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from ucan_dist.records import Report, Verdict
from ucan_dist.release.output import start_time
from ucan_dist.serve.schemas import ServiceState

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
"""In seconds, from about one search on an idle service up to a request's deadline."""
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
"""Up to the largest batch."""


class Metrics:
    """The counters and histograms of one front."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter("ucan_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._latency = Histogram(
            "ucan_request_seconds", "Time to answer.", ["route"], buckets=_LATENCY_BUCKETS, registry=registry
        )
        self.batch_sizes = Histogram(
            "ucan_batch_requests", "Requests in one call.", buckets=_BATCH_SIZE_BUCKETS, registry=registry
        )
        self.switches = Counter("ucan_release_switches", "Releases taken into use.", registry=registry)
        self.refusals = Counter("ucan_release_refusals", "Failed tries to open a release.", registry=registry)

        self._series = functools.cache(self._series_of)  # Finding a series by its labels costs more than updating it.

    def count_request(self, route: str, status: int, seconds: float) -> None:
        """Record one finished request. `route` must be the name of a known route."""
        requests, latency = self._series(route, status)
        requests.inc()
        latency.observe(seconds)

    def _series_of(self, route: str, status: int) -> tuple[Counter, Histogram]:
        return self._requests.labels(route, status), self._latency.labels(route)

    def collect(self, state: ServiceState, report: Report | None, held_back: int, pinned: int) -> list[Metric]:
        """Return the recorded metrics, and gauges for the front's state and for the report of the release in use."""
        release = GaugeMetricFamily("ucan_release_info", "The release that answers.", labels=["release", "space"])
        release.add_metric([state.release or "", state.space or ""], 1)
        return [
            *self._registry.collect(),
            release,
            *(_release_gauges(report) if report else ()),
            GaugeMetricFamily("ucan_releases_held_back", "Newer releases that the gate has held back.", held_back),
            GaugeMetricFamily("ucan_releases_pinned", "Further releases that are open for callers' pins.", pinned),
            GaugeMetricFamily("ucan_ready", "Whether queries can be answered.", state.ready),
            GaugeMetricFamily("ucan_release_refused", "Whether the current release is refused.", bool(state.refused)),
            GaugeMetricFamily("ucan_store_reachable", "Whether the output answers.", state.store_reachable),
            GaugeMetricFamily("ucan_holders_down", "Holders that cannot answer.", state.holders_down),
        ]


def _release_gauges(report: Report) -> list[Metric]:
    """Return the gauges that describe a release. Domains are counted by verdict, since there may be thousands."""
    rows = GaugeMetricFamily("ucan_release_rows", "Rows, by their domain's verdict.", labels=["verdict"])
    domains = GaugeMetricFamily("ucan_release_domains", "Domains, by verdict.", labels=["verdict"])
    for verdict in get_args(Verdict):
        sizes = [domain.rows for domain in report.domains.values() if domain.verdict == verdict]
        rows.add_metric([verdict], sum(sizes))
        domains.add_metric([verdict], len(sizes))
    age = time.time() - start_time(report.release)
    return [
        rows,
        domains,
        GaugeMetricFamily("ucan_release_age_seconds", "Time since the run that built the release began.", age),
        GaugeMetricFamily("ucan_release_rejected_rows", "Input rows that the run rejected.", report.rows.rejected),
        GaugeMetricFamily("ucan_release_warnings", "Faults that did not hold the release back.", len(report.warnings)),
    ]


@dataclass(frozen=True)
class _FixedCollector:
    """Presents metrics that have already been collected as the collector that `generate_latest` takes."""

    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def exposition(metrics_by_rank: Mapping[int, Iterable[Metric]]) -> bytes:
    """Return one page in Prometheus's text format for all the fronts, each with its rank as the label `front`.

    The fronts share an address, so a scrape reaches an arbitrary one, which has to report for the others too.
    """
    merged: dict[str, Metric] = {}
    for rank, families in sorted(metrics_by_rank.items()):
        for family in families:
            merged_family = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged_family.samples += [
                sample._replace(labels={**sample.labels, "front": str(rank)})
                for sample in family.samples
                if not sample.name.endswith("_created")  # the client library's timestamp for each series
            ]
    return generate_latest(_FixedCollector(merged.values()))
