"""Finds forgotten ids in the JSON of reports and task records, where messages name an id as an example."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa

from ucan_dist.data.tombstones import Tombstones
from ucan_dist.errors import MAX_QUOTED_CHARACTERS, shortened

_NAMED_ID = re.compile(r'(?<= \()"(.*)"(?=\)$)|(?:(?<=lacks )|(?<=", ))"(.*?)"(?= in ")', re.DOTALL)
"""An id is named as in `row 7 of a.csv ("ID")`, or as in `the input lacks "ID" in "DOMAIN", "ID" in "DOMAIN"`."""
REPLACEMENT = "a forgotten id"


def without_ids(value: Any, tombstones: Tombstones, found_ids: Collection[str] = ()) -> Any:
    """Return a JSON value in whose messages no forgotten id is named.

    A long id is cut short in a message, where no hash can find it. That is done for those among `found_ids`.
    """
    if isinstance(value, dict):
        return {key: without_ids(item, tombstones, found_ids) for key, item in value.items()}
    if isinstance(value, list):
        return [without_ids(item, tombstones, found_ids) for item in value]

    def replace(match: re.Match[str]) -> str:
        text = match[1] or match[2] or ""
        is_cut = len(text) > MAX_QUOTED_CHARACTERS and text in map(shortened, found_ids)
        return REPLACEMENT if is_cut or len(tombstones.find(pa.array([text]), None)) else match[0]

    return _NAMED_ID.sub(replace, value) if isinstance(value, str) else value


def names_forgotten_id(value: Any, tombstones: Tombstones) -> bool:
    """Return whether any string in a JSON value is a forgotten id, or is a message that names one."""
    texts = list(_strings(value))
    return bool(len(tombstones.find(pa.array(texts, pa.string()), None))) or without_ids(texts, tombstones) != texts


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
