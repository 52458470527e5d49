"""The entry point of `ucan embed`."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import TypeAdapter

from ucan_dist.apps.embed.destination import Destination
from ucan_dist.apps.embed.events import EventTable
from ucan_dist.apps.embed.histories import Corpus, UserHistories
from ucan_dist.apps.embed.item_table import ItemTable
from ucan_dist.apps.embed.notes import collect_notes
from ucan_dist.apps.embed.settings import EmbedSettings
from ucan_dist.apps.embed.spill import Spill, scratch_folder
from ucan_dist.apps.embed.summary import Embedded, LeftOut
from ucan_dist.apps.embed.training import choose_epochs_and_threads, train_skip_gram
from ucan_dist.apps.embed.vocabulary import build_vocabulary
from ucan_dist.apps.embed.walks import RandomWalks
from ucan_dist.config import Reading
from ucan_dist.data.arrow_vectors import vector_column
from ucan_dist.errors import InputError, UcanError
from ucan_dist.storage.hashing import fingerprint


def embed(
    events: str | Path,
    output: str | Path,
    items: str | Path | None = None,
    *,
    overwrite: bool = False,
    progress: Callable[[str], None] = lambda line: None,
    **settings: Any,
) -> Embedded:
    """Learn a vector for each item from a table of user, item and optional time, and write them to `output`.

    `items` is a table that gives each item its domain and labels. `settings` are the fields of `EmbedSettings`, such as
    `method="user-item"`. `progress` is called with a line of text after each stage.

    If `output` already holds the vectors of these files and settings, nothing is done. Other vectors are replaced only
    with `overwrite`. This needs the `embed` extra, and does not need Ray.
    """
    options = EmbedSettings.checked(settings)
    if find_spec("gensim") is None:
        raise InputError("ucan embed needs gensim. Install ucan-dist with its embed extra.")
    destination = Destination(str(output))
    for uri in (events,) if items is None else (events, items):
        if not isinstance(uri, str | os.PathLike):
            raise InputError(f"embed reads files, and was given a {type(uri).__name__}. Save it, and give its path.")
        destination.check_outside(str(uri))
    event_table = EventTable(str(events), options)
    item_table = None if items is None else ItemTable(str(items), event_table.columns["item"], options)
    _check_domain_column(event_table, item_table, options)

    key = _job_fingerprint(event_table, item_table, options)
    existing = destination.existing_metadata()
    if existing and not overwrite:
        if existing["key"] != key:
            raise InputError(
                f"{output} holds the vectors of other events or settings. Name another output, or give --overwrite."
            )
        progress("The output already holds the vectors of these files and settings")
        return replace(TypeAdapter(Embedded).validate_python(existing["summary"]), output=str(output))

    with scratch_folder(options.scratch) as scratch:
        rows, summary = _learn_vectors(event_table, item_table, destination, scratch, progress)
    if destination.existing_metadata() != existing:
        raise UcanError(f"Another ucan embed has written {output} meanwhile, and its vectors were left in place.")
    destination.write(rows, {"key": key, "summary": asdict(summary)})
    return summary


def _check_domain_column(events: EventTable, items: ItemTable | None, settings: EmbedSettings) -> None:
    """Raise if a setting asks for a domain column that is not there. Otherwise the domain is optional."""
    name = settings.columns.domain
    if name is None:
        return
    in_events, in_items = "domain" in events.columns, bool(items and items.domain_column)
    is_satisfied = {
        "events": in_events,
        "items": in_items,
        "auto": in_events or in_items or "domain" not in settings.columns.model_fields_set,
    }
    if is_satisfied[settings.domain_from]:
        return
    if settings.domain_from == "items" and items is None:
        raise InputError("The setting domain_from is items, but there is no item table. Give --items.")
    file = items.largest_file if items and settings.domain_from != "events" else events.largest_file
    raise file.missing(name, "Set columns.domain to one of these.")


def _job_fingerprint(events: EventTable, items: ItemTable | None, settings: EmbedSettings) -> str:
    """Return a key that changes with the input files, and with any setting that could change the vectors.

    The settings for reading are part of each table's identity. They and the date column count only where they are used,
    so that outputs written before they existed still match.
    """
    ignored: dict[str, Any] = dict.fromkeys(["scratch", *Reading.model_fields], True)
    if "date" not in events.columns:
        ignored["columns"] = {"date"}
    identities = [table.files.identity for table in (events, items) if table]
    return fingerprint(settings.model_dump(exclude=ignored), identities)


def _learn_vectors(
    events: EventTable,
    items: ItemTable | None,
    destination: Destination,
    scratch: Path,
    progress: Callable[[str], None],
) -> tuple[pa.Table, Embedded]:
    """Return the table to write, and its summary."""
    settings = events.settings
    spill = Spill(scratch / "events")
    vocabulary = build_vocabulary(events.read(spill), items, settings)
    progress(f"Read {events.num_rows:,} events")
    histories = UserHistories(spill, vocabulary.codes, len(vocabulary.items), scratch)
    if not histories.length:
        raise InputError(
            f"No user in {events.uri} has events with two different items, so nothing shows which items go together. "
            "Check that columns.user names the user rather than the event."
        )
    destination.folder.check_writable()
    corpus: Corpus = histories
    if settings.method != "histories":
        corpus = RandomWalks(histories, settings.method == "item-item", settings.walk_length, scratch)
    progress(f"Grouped them into {histories.num_users:,} histories")

    epochs, threads = choose_epochs_and_threads(corpus, settings)
    vectors = train_skip_gram(corpus, settings, epochs, threads, scratch / "epoch", progress)
    if not np.isfinite(vectors).all():
        raise UcanError(f"Training diverged at a learning_rate of {settings.learning_rate:g}. Set a lower one.")

    rows = vocabulary.items.filter(corpus.counts > 0)
    left_out = {reason: LeftOut(count) for reason, count in events.unusable.items()}
    left_out |= {reason: LeftOut.of(dropped) for reason, dropped in vocabulary.left_out.items()}
    if len(rows) < len(vocabulary.items):
        left_out["never beside another item"] = LeftOut.of(vocabulary.items.filter(corpus.counts == 0))
    weight_position = rows.column_names.index("weight")
    summary = Embedded(
        output=destination.uri,
        items=len(rows),
        dim=settings.dimension,
        domains=pc.count_distinct(rows["domain"]).as_py() if "domain" in rows.column_names else 0,
        labels=rows.column_names[weight_position + 1 :],
        events=events.num_rows,
        users=histories.num_users,
        epochs=epochs,
        left_out=left_out,
        notes=collect_notes(events, items, vocabulary, histories, threads),
    )
    return rows.add_column(weight_position, "vector", vector_column(vectors)), summary
