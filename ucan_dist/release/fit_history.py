"""The two Parquet tables that record a fit: every trial of every domain, and the curves of the chosen trials.

Both have a `domain` column. docs/tuning.md describes the others. A release that keeps an earlier map keeps its rows.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ucan_dist.errors import InputError
from ucan_dist.release.manifest import CURVES, TRIALS
from ucan_dist.release.output import Output

HISTORY_FILES = (TRIALS, CURVES)
Row = dict[str, Any]

_TYPES = {
    "domain": pa.string(),
    "trial": pa.int64(),
    "step": pa.int64(),
    "chosen": pa.bool_(),
    "state": pa.string(),
    "rungs": pa.list_(pa.struct([("step", pa.int64()), ("objective", pa.float64())])),
}
"""Any other column is a score or a loss, in float64. `params` is a struct of such numbers."""


def write_rows(rows: Sequence[Row]) -> bytes:
    """Return rows as a Parquet file. Its columns are those of all the rows, and a value that a row lacks is null."""
    params = dict.fromkeys(name for row in rows for name in row.get("params", ()))
    types = _TYPES | {"params": pa.struct([(name, pa.float64()) for name in params])}
    columns = dict.fromkeys(["domain", *(name for row in rows for name in row)])
    schema, sink = pa.schema([(name, types.get(name, pa.float64())) for name in columns]), pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(list(rows), schema), sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def read_rows(data: bytes | None) -> list[Row]:
    """Return the rows of either table, or none if there is no file."""
    return pq.read_table(pa.BufferReader(data)).to_pylist() if data else []


def merge_history(earlier: Mapping[str, bytes], new: Mapping[str, bytes], kept: Mapping[str, str]) -> dict[str, bytes]:
    """Return both tables by file name, with the rows in `new` and the earlier rows of the domains in `kept`.

    `kept` gives the present name of each by its earlier one.
    """
    merged = {}
    for name in (name for name in HISTORY_FILES if name in earlier or name in new):
        rows = [row | {"domain": kept[row["domain"]]} for row in read_rows(earlier.get(name)) if row["domain"] in kept]
        merged[name] = write_rows(rows + read_rows(new.get(name)))
    return merged


def stored_trials(output: Output, release: str | None) -> list[Row]:
    """Return a release's trials as JSON values. The start alone has the alpha None, as it has in the report."""
    folder, manifest = output.open(release)
    if TRIALS not in manifest.files:
        raise InputError(
            f"Release {manifest.name} has no table of trials, since its alignment was fitted by an earlier version, or "
            "was reused from a saved file. The next run that fits its own maps stores them."
        )
    trials = read_rows(manifest.read(folder, TRIALS))
    for trial in trials:
        params = {name: value for name, value in trial["params"].items() if value is not None}
        trial["params"] = {name: _json_number(value) for name, value in params.items()}
    return trials


def _json_number(value: float) -> float | int | None:
    if not math.isfinite(value):
        return None
    return int(value) if value.is_integer() and abs(value) < 2**53 else value
