"""The file in which a release keeps each domain's reference rows, so that the next run can compare its input with them.

Every release draws them from its own input, so a deleted row is never carried forward.
"""

import json
from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from ucan_dist.data.reference_rows import ReferenceRows
from ucan_dist.release.manifest import DESCRIPTION, LANDMARKS, REFERENCE, Manifest
from ucan_dist.storage.damage import Damaged
from ucan_dist.storage.folder import Folder


def reference_file(domains: Mapping[str, ReferenceRows]) -> bytes:
    """Return the bytes of the file. It is in safetensors format, and its array "domains" holds JSON text."""
    arrays: dict[str, np.ndarray] = {}
    described = {}
    for number, (name, rows) in enumerate(domains.items()):
        arrays |= {f"{number}.keys": rows.keys, f"{number}.directions": rows.directions, f"{number}.mean": rows.mean}
        described[name] = {part: getattr(rows, part) for part in ("radius", "random_rows", "map_fingerprint")}
    return safetensors.numpy.save(arrays | {"domains": np.frombuffer(json.dumps(described).encode(), np.uint8)})


def read_reference(folder: Folder, manifest: Manifest) -> dict[str, ReferenceRows]:
    """Return the reference rows of a finished release by domain, or none if they are damaged.

    A damaged release must not stand in the way of the one that replaces it.
    """
    try:
        if REFERENCE in manifest.files:
            return parse_reference(manifest.read(folder, REFERENCE))
        return _from_landmarks(folder, manifest)
    except Damaged:
        return {}


def parse_reference(data: bytes) -> dict[str, ReferenceRows]:
    """Return what `reference_file` wrote."""
    arrays = safetensors.numpy.load(data)
    domains = {}
    for number, (name, described) in enumerate(json.loads(arrays["domains"].tobytes()).items()):
        keys, directions, mean = (arrays[f"{number}.{part}"] for part in ("keys", "directions", "mean"))
        domains[name] = ReferenceRows(keys, directions, mean, **described)
    return domains


def _from_landmarks(folder: Folder, manifest: Manifest) -> dict[str, ReferenceRows]:
    """Read a release of version 0.1, which keeps 64 raw unit rows of each domain with its alignment instead."""
    arrays, domains = safetensors.numpy.load(manifest.read(folder, LANDMARKS)), {}
    for number, (name, described) in enumerate(json.loads(manifest.read(folder, DESCRIPTION))["domains"].items()):
        rows = arrays[f"{number}.witnesses"].astype(np.float32)
        if len(keys := arrays[f"{number}.keys"]):  # They may all have been forgotten.
            domains[name] = ReferenceRows.of(keys, rows, rows.mean(0), len(rows), described["fingerprint"])
    return domains
