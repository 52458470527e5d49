"""Erases forgotten rows from the small files that describe one release: its samples of rows, its report and its page.

JSON is edited as it is stored, and not through today's records, so that a file of an older version stays one.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy

from ucan_dist.apps.forget.rows import ErasedRows
from ucan_dist.apps.forget.text import without_ids
from ucan_dist.data.anchor_rows import id_hashes
from ucan_dist.data.arrays import unit_rows
from ucan_dist.data.lineage import Lineage, short_hashes
from ucan_dist.data.tombstones import Tombstones
from ucan_dist.errors import debugging
from ucan_dist.records import PAGE, Report
from ucan_dist.release.anchors import AnchorFile
from ucan_dist.release.manifest import (
    ANCHORS,
    CURVES,
    DESCRIPTION,
    LANDMARKS,
    LINEAGE,
    PLOT_DATA,
    RECENT,
    REFERENCE,
    REPORT,
)
from ucan_dist.release.output import Output
from ucan_dist.release.reference import parse_reference, reference_file
from ucan_dist.release.revision import Revision
from ucan_dist.report.curves import page_curves
from ucan_dist.report.facts import Facts, earlier_facts
from ucan_dist.report.page import draw_page
from ucan_dist.report.plot_data import PlotData, shorten_text

SAME_ROW_COSINE = 0.9999
"""Version 0.1 kept some aligned rows without ids, in float16. Rounding leaves them a higher cosine than this."""


def erase_summaries(output: Output, revision: Revision, tombstones: Tombstones, erased: ErasedRows) -> None:
    """Erase what the small files have of the rows, and take the rows out of their counts."""
    eraser = _SummaryEraser(revision, tombstones, erased)
    for name, erase in (
        (REFERENCE, eraser.reference),
        (ANCHORS, eraser.anchors),
        (LANDMARKS, eraser.landmarks),
        (LINEAGE, eraser.lineage),
        (PLOT_DATA, _on_json(eraser.plot_data)),
        (RECENT, _on_json(eraser.recent)),
        (REPORT, _on_json(eraser.report, indent=1)),
    ):
        if name in revision.files and (data := erase(revision.read(name))) is not None:
            revision.write(name, data)
    shown = [name for name in (REPORT, PLOT_DATA) if revision.files.get(name) != revision.manifest.files.get(name)]
    if shown and PAGE in revision.files:
        _draw_again(output, revision, erased)


def _on_json(erase: Callable[[Any], Any], indent: int | None = None) -> Callable[[bytes], bytes | None]:
    def on_bytes(data: bytes) -> bytes | None:
        value, separators = erase(json.loads(data)), (",", ": " if indent else ":")
        if value == json.loads(data):
            return None
        return json.dumps(value, indent=indent, separators=separators, ensure_ascii=False).encode()

    return on_bytes


class _SummaryEraser:
    """Each method returns a file's new content. One that takes bytes returns None if the file stays as it is.

    Most of these files know a row only by some bits of its key. Now and then another row goes too, which does no harm
    to a sample.
    """

    def __init__(self, revision: Revision, tombstones: Tombstones, erased: ErasedRows) -> None:
        self._revision, self._tombstones, self._erased = revision, tombstones, erased
        self._vanished = revision.manifest.shards.keys() - erased.shards.keys()

    def _stays(self, hashes: np.ndarray, domain: str) -> np.ndarray:
        """Return a mask of the rows to keep, given their `id_hashes`."""
        return ~np.isin(hashes, self._tombstones.prefixes_in(domain).astype(np.uint32))

    def reference(self, data: bytes) -> bytes | None:
        domains, changed = {}, False
        for name, rows in parse_reference(data).items():
            stays = self._stays(id_hashes(rows.keys), name)
            changed |= name in self._vanished or not stays.all()
            if (random_rows := int(stays[: rows.random_rows].sum())) and name not in self._vanished:
                left = {"keys": rows.keys[stays], "directions": rows.directions[stays], "random_rows": random_rows}
                domains[name] = dataclasses.replace(rows, **left)
        return reference_file(domains) if changed else None

    def anchors(self, data: bytes) -> bytes | None:
        file, domains, changed = AnchorFile.from_bytes(data), {}, False
        for name, anchors in file.domains.items():
            stays = self._stays(anchors.ids, name)
            changed |= not stays.all()
            if stays.any() or not len(stays):
                arrays = {key: value[stays] for key, value in vars(anchors).items() if isinstance(value, np.ndarray)}
                domains[name] = dataclasses.replace(anchors, **arrays)
        return file._replace(domains=domains).to_bytes() if changed else None

    def landmarks(self, data: bytes) -> bytes | None:
        arrays, changed = safetensors.numpy.load(data), False
        for number, name in enumerate(json.loads(self._revision.read(DESCRIPTION))["domains"]):
            stays = self._stays(id_hashes(arrays[f"{number}.keys"]), name)
            queries = unit_rows(arrays[f"{number}.visitors"].astype(np.float32))
            query_stays = np.ones(len(queries), bool)
            for vectors in self._erased.vectors:
                query_stays &= (queries @ unit_rows(vectors).T < SAME_ROW_COSINE).all(1)
            changed |= not (stays.all() and query_stays.all())
            for part, mask in (("keys", stays), ("witnesses", stays), ("visitors", query_stays)):
                arrays[f"{number}.{part}"] = arrays[f"{number}.{part}"][mask]
        return safetensors.numpy.save(arrays) if changed else None

    def lineage(self, data: bytes) -> bytes | None:
        lineage, domains = Lineage.from_bytes(data), {}
        for name, fitted in lineage.domains.items():
            forgotten = short_hashes(self._tombstones.prefixes_in(name) << np.uint64(32))
            domains[name] = fitted._replace(hashes=fitted.hashes[~np.isin(fitted.hashes, forgotten)])
        if all(len(domains[name].hashes) == len(fitted.hashes) for name, fitted in lineage.domains.items()):
            return None
        return Lineage(lineage.recipe, domains).to_bytes()

    def plot_data(self, plots: dict[str, Any]) -> dict[str, Any]:
        """Take the rows out of the examples. The scatter plots have no ids, and only two numbers for each row."""
        cut_short = {shorten_text(text) for text in self._erased.ids} - self._erased.ids
        target = self._revision.manifest.target

        def is_forgotten(row: list[Any], domain: str) -> bool:
            return row[0] in cut_short or bool(len(self._tombstones.find(pa.array([row[0]]), domain)))

        plots["domains"] = {name: plot for name, plot in plots["domains"].items() if name not in self._vanished}
        for name, plot in plots["domains"].items():
            plot["examples"] = [
                [query, *([row for row in hits if not is_forgotten(row, target)] for hits in before_and_after)]
                for query, *before_and_after in plot.get("examples", [])
                if not is_forgotten(query, name)
            ]
        return plots

    def recent(self, releases: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Take the rows out of the earlier nights' counts too, so that the publishing gate sees no loss."""
        return [release | {"domains": self._counted_out(release["domains"])} for release in releases]

    def report(self, report: dict[str, Any]) -> dict[str, Any]:
        if lost := self._erased.rows.total():
            counts = report["rows"]
            counts |= {"indexed": counts["indexed"] - lost, "forgotten": counts.get("forgotten", 0) + lost}
            report["domains"] = self._counted_out(report["domains"])
        return without_ids(report, self._tombstones, self._erased.ids)

    def _counted_out(self, domains: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        """Subtract the erased rows from each domain's counts, and leave out the domains that have none left."""
        for name, domain in domains.items():
            domain["rows"] -= self._erased.rows[name]
            labelled = (domain.get("checks") or {}).get("labelled", {})
            labelled |= {key: max(0, count - self._erased.labelled[name, key]) for key, count in labelled.items()}
        return {name: domain for name, domain in domains.items() if domain["rows"] > 0 and name not in self._vanished}


def _draw_again(output: Output, revision: Revision, erased: ErasedRows) -> None:
    """Replace the page. If it cannot be drawn, as for a release that has no rows left, the release does without."""
    manifest, stored = revision.manifest, json.loads(revision.read(REPORT))
    plot_data, curves = (revision.read(name) if name in revision.files else None for name in (PLOT_DATA, CURVES))
    previous = next((pointer.release for pointer in output.pointers() if pointer.release < manifest.name), None)
    previous = (stored.get("comparison") or {}).get("since", previous)
    try:
        facts = Facts(
            Report.model_validate(stored | {"space": manifest.space}),
            manifest.settings,
            erased.shards,
            PlotData.model_validate_json(plot_data) if plot_data else None,
            earlier_facts(output, previous),
            curves=page_curves(curves),
        )
        page = draw_page(facts) if erased.shards else None
    except Exception:
        if debugging():
            raise
        page = None
    if page:
        revision.write(PAGE, page)
    else:
        revision.drop(PAGE)
        revision.write(REPORT, json.dumps(stored | {"has_page": False, "page": None}, indent=1).encode())
