"""A release while it is being built.

Each unit of work is named by a fingerprint of all that goes into it, and leaves a receipt when it is done. A later
run that needs a unit of the same name takes its files over. That one rule gives both resuming and refreshing.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ucan_dist.records import Record
from ucan_dist.store.folder import THREADS, Folder
from ucan_dist.store.manifest import RECEIPTS, Damaged, Stamp, read_manifest

WORK = "work"
"""Holds what only the run itself needs, and is removed when the release is finished."""


class Receipt(Record):
    result: Any = None
    files: dict[str, Stamp] = {}

    @property
    def is_lasting(self) -> bool:
        return not any(name.startswith(f"{WORK}/") for name in self.files)


class Unit:
    """One unit's files as they are written. Running it twice writes the same names, so a retry duplicates nothing."""

    def __init__(self, folder: Folder, key: str) -> None:
        self.folder, self.key = folder, key
        self.files: dict[str, Stamp] = {}

    def write(self, name: str, data: Any) -> str:
        self.folder.write(name, data)
        self.files[name] = Stamp.of(data)
        return name

    def finish(self, result: Any) -> Receipt:
        data = Receipt(result=result, files=self.files).model_dump_json().encode()
        self.folder.write(_receipt_file(self.key), data)
        return Receipt.model_validate_json(data)  # the same lists and dicts as a later run would read


class Workspace:
    """`donors` are the folders of earlier releases, finished or not, in order of preference."""

    def __init__(self, folder: Folder, donors: Sequence[Folder]) -> None:
        self.folder = folder
        self.receipts: dict[str, Receipt] = {}
        self.offers: dict[str, tuple[Folder, Receipt]] = {}
        for donor in reversed(donors):
            self.offers |= {key: (donor, receipt) for key, receipt in _whole_receipts(donor).items()}

    def adopt(self, keys: Iterable[str]) -> None:
        """Takes over those of these units that a donor has finished."""

        def take(key: str) -> None:
            donor, receipt = self.offers[key]
            with contextlib.suppress(FileNotFoundError):  # the donor is being removed; the unit is then redone
                for name in receipt.files:
                    self.folder.copy_from(donor, name)
                self.receipts[key] = receipt

        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(take, [key for key in keys if key in self.offers and key not in self.receipts]))

    def collect(self, key: str) -> None:
        """Reads the receipt that a worker of this run has left."""
        self.receipts[key] = Receipt.model_validate_json(self.folder.read(_receipt_file(key)))

    def seal(self, more: Mapping[str, bytes]) -> dict[str, Stamp]:
        """Writes the last files, and returns the stamps of all that belong to the release."""
        lasting = {key: one for key, one in sorted(self.receipts.items()) if one.is_lasting}
        receipts = json.dumps({key: one.model_dump(mode="json") for key, one in lasting.items()}).encode()
        stamps = {name: stamp for one in lasting.values() for name, stamp in one.files.items()}
        for name, data in {**more, RECEIPTS: receipts}.items():
            self.folder.write(name, data)
            stamps[name] = Stamp.of(data)
        return stamps


def _receipt_file(key: str) -> str:
    return f"{WORK}/receipts/{key}.json"


def _whole_receipts(donor: Folder) -> dict[str, Receipt]:
    """Those whose files are all there, at their full size."""
    sizes = {name: details["size"] for name, details in donor.files().items()}
    try:
        if manifest := read_manifest(donor):
            stored = json.loads(manifest.read(donor, RECEIPTS))
        else:
            keys = [found[1] for name in sizes if (found := re.fullmatch(_receipt_file(r"([\w-]+)"), name))]
            with ThreadPoolExecutor(THREADS) as pool:
                stored = dict(pool.map(lambda key: (key, json.loads(donor.read(_receipt_file(key)))), keys))
        receipts = {key: Receipt.model_validate(one) for key, one in stored.items()}
    except (Damaged, FileNotFoundError, ValueError):
        return {}
    return {
        key: one
        for key, one in receipts.items()
        if all(sizes.get(name) == stamp.size for name, stamp in one.files.items())
    }
