"""The sample stage: draw the rows on which each domain is fitted and scored. The driver never holds them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ucan_dist.config import Config
from ucan_dist.data.anchor_rows import DrawnAnchors, anchor_count, is_anchor
from ucan_dist.data.arrays import group_rows, plain
from ucan_dist.data.arrow_vectors import vector_column, vector_matrix
from ucan_dist.data.digests import add_digests, hash_rows
from ucan_dist.data.keys import find_sorted, row_keys
from ucan_dist.data.links import Links, SplitLinks
from ucan_dist.data.reader import Reader
from ucan_dist.data.rows import Rows
from ucan_dist.data.sampling import SampledRows, Tally, is_sampled
from ucan_dist.pipeline.gather import gather_frames
from ucan_dist.pipeline.input_pass import InputPass, PartSummary
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.rejections import Rejections
from ucan_dist.pipeline.scan import ScanStats, sampling_terms
from ucan_dist.release.workspace import WORK, Task
from ucan_dist.storage.folder import Folder
from ucan_dist.storage.frames import Span, read_tables, table_frame
from ucan_dist.storage.hashing import checksum, fingerprint


@dataclass(frozen=True)
class Samples:
    """Where the sampled rows of some domains are stored. It is small enough to send with every task."""

    folder: Folder
    keep: tuple[str, ...]
    spans: dict[str, list[Span]]
    keys: dict[str, str]
    """A fingerprint of each domain's sampled rows, whichever parts of the input they came from."""
    sizes: dict[str, int]
    """The number of rows in each domain's sample."""
    anchor_spans: dict[str, list[Span]]
    """Where each domain's anchor rows are. They are drawn by another rule, and no map is fitted on them."""
    links: Mapping[str, SplitLinks] = field(default_factory=dict)
    fitted: Mapping[str, np.ndarray] = field(default_factory=dict)
    """`SampledRows.fitted`, for the domains that have a kept map."""

    def only(self, domains: Sequence[str]) -> "Samples":
        """Return the samples of these domains alone."""
        return replace(
            self,
            spans={name: self.spans[name] for name in domains},
            keys={name: self.keys[name] for name in domains},
            sizes={name: self.sizes[name] for name in domains},
            anchor_spans={name: self.anchor_spans[name] for name in domains},
            links={name: self.links[name] for name in domains if name in self.links},
            fitted={name: self.fitted[name] for name in domains if name in self.fitted},
        )

    def with_fitted(self, fitted: Mapping[str, np.ndarray]) -> "Samples":
        """Return the samples, to be split so that these rows of each domain stay out of the test."""
        keys = {name: fingerprint(self.keys[name], checksum(fitted[name])) for name in fitted if name in self.keys}
        return replace(self, keys=self.keys | keys, fitted=fitted)

    def read(self, domain: str) -> SampledRows:
        """Return one domain's sampled rows in the order of their keys, so that the input's order has no effect."""
        return replace(self._read(self.spans[domain]), links=self.links.get(domain), fitted=self.fitted.get(domain))

    def read_anchors(self, domain: str) -> DrawnAnchors:
        """Return one domain's anchor rows. If nearly all its vectors were rejected, its sample has to stand in."""
        return DrawnAnchors.of(self._read(self.anchor_spans[domain] or self.spans[domain]))

    def _read(self, spans: Sequence[Span]) -> SampledRows:
        table = pa.concat_tables(read_tables(self.folder, spans)).sort_by("key")
        kept = {name: plain(table[f"keep:{name}"]) for name in self.keep}
        weights = table["weight"].to_numpy() if "weight" in table.column_names else None
        return SampledRows(table["key"].to_numpy(), vector_matrix(table["vector"]), kept, weights, plain(table["id"]))


def draw_samples(job: Job, scan_stats: ScanStats, domains: Sequence[str]) -> Samples:
    """Draw and store the samples of these domains. A domain that has no usable row gets none."""
    config, tallies, tasks = job.config, {name: scan_stats.tallies[name] for name in domains}, {}
    settings = (config.keep, config.align.sample_rows, config.align.seed)
    reader, links = job.survey.reader, {name: scan_stats.links[name] for name in domains if scan_stats.links}
    link_digests = {name: [checksum(array.tobytes()) for array in own] for name, own in links.items()}
    anchors = anchor_count(len(scan_stats.tallies), reader.widest, config.align.sample_rows)
    for part in job.survey.parts:
        to_read = scan_stats.to_read(part)
        if own_tallies := {name: tallies[name] for name in scan_stats.domains[part.key] if name in tallies}:
            own = {name: (tally, reader.width(name), link_digests.get(name)) for name, tally in own_tallies.items()}
            tasks[f"sample-{fingerprint(part.key, to_read.drops, own, settings, anchors)}"] = to_read
    linked_keys = np.unique(Links.joined(Links(own.keys, own.links) for own in links.values()).keys)
    results = job.read_input(_Sample(reader, config, tallies, anchors, linked_keys), tasks)
    if len(domains) == len(scan_stats.tallies):  # Every vector has now been read, so a bad input stops before the fit.
        Rejections(results.values()).check(config)
    spans, digests, sizes = defaultdict(list), defaultdict(list), Counter[str]()
    anchor_spans = defaultdict(list)
    for key, result in results.items():
        for name, start, stop in result["anchor_spans"]:
            anchor_spans[name].append((_sample_file(key), start, stop))
        for name, start, stop, rows, digest in result["spans"]:
            spans[name].append((_sample_file(key), start, stop))
            digests[name].append(digest)
            sizes[name] += rows
    keys = {
        name: fingerprint(name, sizes[name], add_digests(digests[name]), settings, link_digests.get(name))
        for name in spans
    }
    wanted = {(name, kind): own[name] for name in spans for kind, own in (("rows", spans), ("anchors", anchor_spans))}
    found = gather_frames(job, wanted, list(map(_sample_file, results)))
    own_spans, own_anchor_spans = ({name: found[name, kind] for name in spans} for kind in ("rows", "anchors"))
    return Samples(job.folder, config.keep, own_spans, keys, dict(sizes), own_anchor_spans, links)


class _DrawnRows(NamedTuple):
    """Rows of one batch, one domain after another. They share a table, since a batch may have hundreds of domains."""

    table: pa.Table
    sizes: dict[str, int]

    def write(self, sink: pa.BufferOutputStream) -> Iterator[tuple[str, int, int, slice]]:
        """Write a frame for each domain. Yield its name, its frame's start and stop, and its rows in the table."""
        for (name, size), first in zip(self.sizes.items(), accumulate(self.sizes.values(), initial=0), strict=False):
            start = sink.tell()
            sink.write(table_frame(self.table.slice(first, size)))
            yield name, start, sink.tell(), slice(first, first + size)


class _SampledBatch(NamedTuple):
    """The rows that one batch gives to the domains' samples, and to their anchors."""

    sample: _DrawnRows
    anchors: _DrawnRows


@dataclass(frozen=True)
class _Sample(InputPass[_SampledBatch]):
    """Writes a part's sampled rows as one file, with a frame for each domain so that it can be read by byte range."""

    name = "sample"
    reader: Reader
    config: Config
    tallies: Mapping[str, Tally]
    """The tallies of the domains to sample."""
    anchor_count: int
    linked_keys: np.ndarray
    """The sorted keys of the rows that are sampled for their links."""

    def map_batch(self, task: Task, rows: Rows) -> _SampledBatch:
        size, seed, keep = self.config.align.sample_rows, self.config.align.seed, self.config.keep
        keys, weights = row_keys(rows.column("id"), rows.column("domain")), self.reader.weights(rows)
        labelled, priority = sampling_terms(self.reader, rows, keep)
        sample, anchors = {}, {}
        for name, members in group_rows(rows.column("domain")).items():
            if (tally := self.tallies.get(name)) is None:
                continue
            sampled = is_sampled(keys[members], labelled[members], priority[members], tally, size, seed)
            sampled[find_sorted(self.linked_keys, keys[members])[0]] = True
            sample[name] = members[sampled]
            anchors[name] = members[is_anchor(keys[members], tally[0] + tally[1], self.anchor_count)]

        def drawn(by_domain: Mapping[str, np.ndarray]) -> _DrawnRows:
            taken = np.concatenate([np.empty(0, int), *by_domain.values()])
            columns = {"key": keys[taken], "vector": vector_column(np.take(rows.vectors, taken, 0))}
            columns["id"] = rows.column("id").take(taken)
            columns |= {f"keep:{column}": rows.column(column).take(taken) for column in keep}
            table = pa.table(columns | ({} if weights is None else {"weight": weights[taken]}))
            return _DrawnRows(table, {name: len(own) for name, own in by_domain.items() if len(own)})

        return _SampledBatch(drawn(sample), drawn(anchors))

    def finish_part(self, task: Task, batches: list[_SampledBatch], summary: PartSummary) -> dict[str, Any]:
        sink, spans = pa.BufferOutputStream(), []
        anchor_spans = [(name, start, stop) for batch in batches for name, start, stop, _ in batch.anchors.write(sink)]
        for drawn in (batch.sample for batch in batches):
            hashes = hash_rows(drawn.table.drop_columns("vector"), vector_matrix(drawn.table["vector"]))
            for name, start, stop, own in drawn.write(sink):
                spans.append((name, start, stop, drawn.sizes[name], add_digests(hashes[own])))
        task.write(_sample_file(task.key), sink.getvalue())
        return summary.rejections.as_result() | {"spans": spans, "anchor_spans": anchor_spans}


def _sample_file(task_key: str) -> str:
    return f"{WORK}/{task_key}.arrows"
