"""What the workers of a fit hand to each other through the work folder: starts, trials and maps.

A task writes one file, with a frame for each value. A later task reads only the frames of its own sources, so its
group of sources need not be the one that they were written in.
"""

import dataclasses
import importlib
import io
import pickle
from collections.abc import Sequence
from typing import Any

import safetensors.torch
import torch

from ucan_dist.release.workspace import WORK, Task
from ucan_dist.storage.folder import Folder
from ucan_dist.storage.frames import frame, read_frames, unframe

Span = tuple[str, int, int]
"""Where one value is stored: the file's name, and the start and the end of its bytes."""

_RECORD_PACKAGES = (
    "ucan_dist.align.",
    "ucan_dist.data.",
    "ucan_dist.evaluate.",
    "ucan_dist.numerics.",
    "ucan_dist.report.",
)


class ArtifactWriter:
    """Collects the values of one task. Its file is written at the end of the `with` block."""

    def __init__(self, task: Task) -> None:
        self._task, self._name, self._file = task, f"{WORK}/{task.key}.frames", io.BytesIO()

    def __enter__(self) -> "ArtifactWriter":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self._task.write(self._name, self._file.getvalue())

    def add(self, value: Any) -> Span:
        """Add a value, and return where it will be."""
        start = self._file.tell()
        self._file.write(pack(value))
        return self._name, start, self._file.tell()


def load_artifacts(folder: Folder, spans: Sequence[Span], device: torch.device | str = "cpu") -> list[Any]:
    """Return the values at `spans`, with their tensors on `device`, or raise `Damaged`."""
    return [_RecordUnpickler(payload, device).load() for payload in read_frames(folder, spans)]


def pack(value: Any) -> bytes:
    """Return a frame that holds `value`, which is made of containers, tensors, dataclasses and named tuples."""
    data = io.BytesIO()
    _TensorPickler(data).dump(value)
    return frame(data.getbuffer())


def unpack(data: bytes, where: str = "A worker's result") -> Any:
    """Return the value that `pack` was given, on the CPU, or raise `Damaged` and name `where`."""
    return _RecordUnpickler(unframe(data, where)[0], "cpu").load()


class _TensorPickler(pickle.Pickler):
    """Stores tensors as safetensors. `torch.save` would store the whole stack that a source's tensor is a view of."""

    def persistent_id(self, value: Any) -> bytes | None:
        if not isinstance(value, torch.Tensor):
            return None
        return safetensors.torch.save({"tensor": value.detach().cpu().contiguous()})


class _RecordUnpickler(pickle.Unpickler):
    """Builds only tensors and this package's own plain records, so that a file in the store cannot run code."""

    def __init__(self, payload: memoryview, device: torch.device | str) -> None:
        super().__init__(io.BytesIO(payload))
        self._device = device

    def persistent_load(self, data: bytes) -> torch.Tensor:
        return safetensors.torch.load(data)["tensor"].to(self._device)

    def find_class(self, module: str, name: str) -> type:
        found = getattr(importlib.import_module(module), name, None) if module.startswith(_RECORD_PACKAGES) else None
        is_record = isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, tuple))
        if not (found and is_record and found.__module__ == module):
            raise pickle.UnpicklingError(f"A work file holds a {module}.{name}, which is not one of a fit's records.")
        return found
