"""One pass over all the aligned rows of a release, on a few threads and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

from ucan_dist.cores import usable_cores
from ucan_dist.release.aligned import AlignedReader
from ucan_dist.release.manifest import ALIGNED, Manifest
from ucan_dist.release.tombstone_log import still_to_erase
from ucan_dist.storage.folder import Folder

BATCH_VALUES = 1 << 22
"""Small row groups are read together until they hold this many vector values, which is 16 MiB of float32."""
MAX_THREADS = 16
"""Each thread holds a batch, so this bounds the memory on a machine with many cores."""

Result = TypeVar("Result")


class ReleaseScan:
    """Divides a release's aligned files into batches of whole row groups. What is read is checked against checksums.

    Rows that have been forgotten are left out, even if they have not been erased yet.
    """

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        manifest.check_has_rows()
        manifest.check_sizes(folder)
        self._reader = AlignedReader.of_release(folder, manifest)
        files = sorted(name for name in manifest.files if name.startswith(f"{ALIGNED}/"))
        with ThreadPoolExecutor(MAX_THREADS) as pool:
            footers = list(pool.map(self._reader.metadata, files))
        self.num_rows = sum(footer.num_rows for footer in footers)
        self.column_names: list[str] = footers[0].schema.to_arrow_schema().names
        self._batches: list[tuple[str, list[int]]] = []
        """Each batch's file and row groups."""
        for file, footer in zip(files, footers, strict=True):
            groups, num_values = [], 0
            for group in range(footer.num_row_groups):
                groups.append(group)
                num_values += footer.row_group(group).num_rows * manifest.dimension
                if num_values >= BATCH_VALUES or group == footer.num_row_groups - 1:
                    self._batches.append((file, groups))
                    groups, num_values = [], 0
        self._forgotten = still_to_erase(folder, manifest)
        if self._forgotten:
            self.num_rows = sum(self.map(len, ["id"]))

    def map(self, function: Callable[[pa.Table], Result], columns: Sequence[str]) -> Iterator[Result]:
        """Yield `function` of each batch's `columns`, in order. The calls run on several threads at once."""

        def read_and_apply(file: str, groups: list[int]) -> Result:
            if not self._forgotten:
                return function(self._reader.row_groups(file, groups, columns))
            table = self._reader.row_groups(file, groups, list({*columns, "id", "domain"}))
            return function(table.filter(self._forgotten.remaining(table)).select(list(dict.fromkeys(columns))))

        num_threads = min(usable_cores(), MAX_THREADS)
        pending: deque[Future[Result]] = deque()
        with ThreadPoolExecutor(num_threads) as pool:
            for file, groups in self._batches:  # Unlike `pool.map`, this never runs far ahead of the caller.
                pending.append(pool.submit(read_and_apply, file, groups))
                if len(pending) > num_threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
