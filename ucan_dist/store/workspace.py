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
from ucan_dist.store.manifest import ALIGNMENT_FILES, MANIFEST, RECEIPTS, REPORT, Damaged, Stamp, read_manifest

WORK = "work"
"""Holds what only the run itself needs, and is removed when the release is finished."""

_UNIT_FILE = re.compile(r"(aligned|keys|lookup|rejects|shards)/(\w+-[0-9a-f]{20}(-\d+)?\.\w+|\.[0-9a-f]{32}\.partial)")


def is_product_file(name: str) -> bool:
    """Whether a file in a release's folder is one that a run writes."""
    return (
        name in (MANIFEST, REPORT, RECEIPTS, *ALIGNMENT_FILES)
        or name.startswith(f"{WORK}/")
        or bool(_UNIT_FILE.fullmatch(name))
    )


class Receipt(Record):
    result: Any = None
    files: dict[str, Stamp] = {}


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
        self.folder.write(f"{WORK}/receipts/{self.key}.json", data)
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
        self.receipts[key] = Receipt.model_validate_json(self.folder.read(f"{WORK}/receipts/{key}.json"))

    def seal(self, more: Mapping[str, bytes]) -> dict[str, Stamp]:
        """Writes the last files, and returns the stamps of all that belong to the release."""
        lasting = {
            key: one for key, one in self.receipts.items() if not any(name.startswith(f"{WORK}/") for name in one.files)
        }
        receipts = json.dumps({key: one.model_dump(mode="json") for key, one in sorted(lasting.items())}).encode()
        stamps = {name: stamp for one in lasting.values() for name, stamp in one.files.items()}
        for name, data in {**more, RECEIPTS: receipts}.items():
            self.folder.write(name, data)
            stamps[name] = Stamp.of(data)
        return stamps

    def tidy(self) -> None:
        work = self.folder / WORK
        work.remove(work.files())


def _whole_receipts(donor: Folder) -> dict[str, Receipt]:
    """Those whose files are all there, at their full size."""
    found = donor.files()
    try:
        manifest = read_manifest(donor)
        if manifest:
            stored = json.loads(manifest.read(donor, RECEIPTS))
        else:
            names = [name for name in found if re.fullmatch(rf"{WORK}/receipts/[\w-]+\.json", name)]
            with ThreadPoolExecutor(THREADS) as pool:
                stored = {
                    name.rpartition("/")[2][:-5]: json.loads(data)
                    for name, data in zip(names, pool.map(donor.read, names), strict=True)
                }
    except (Damaged, FileNotFoundError, ValueError):
        return {}
    receipts = {key: Receipt.model_validate(one) for key, one in stored.items()}
    return {
        key: one
        for key, one in receipts.items()
        if all(found.get(name, {}).get("size") == stamp.size for name, stamp in one.files.items())
    }
