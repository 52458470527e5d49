"""Spreading work over the cluster. Both ways yield each item's position and result, as they finish.

`device` gives the work a share of a GPU, if the run uses any.
"""

import itertools
import pickle
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from ucan_dist.errors import UcanError
from ucan_dist.pipeline.cluster import RETRIES, Cluster
from ucan_dist.pipeline.outcome import guarded

T = TypeVar("T")
R = TypeVar("R")

WATCH_SECONDS = 2.0
BLOCK_ITEMS = 5
SPARE_TASKS = 16
"""Beyond two for each CPU. Waiting tasks are what makes an autoscaler add nodes."""


def as_tasks(
    cluster: Cluster, work: Callable[[T], R], items: Sequence[T], device: bool = False
) -> Generator[tuple[int, R], None, None]:
    """Ray aborts the driver if a task is cancelled just as it ends. So few are handed over at a time, and after an
    error those are left to finish.
    """
    ray = cluster.ray
    task = ray.remote(guarded).options(max_retries=RETRIES, **cluster.capacity.for_task(device))
    shared, todo, waiting = ray.put(work), enumerate(items), dict[Any, int]()
    while True:
        room = max(0, SPARE_TASKS + 2 * cluster.capacity.cpus - len(waiting))
        waiting |= {task.remote(shared, item): place for place, item in itertools.islice(todo, room)}
        if not waiting:
            return
        if done := ray.wait(list(waiting), timeout=WATCH_SECONDS)[0]:
            yield waiting.pop(done[0]), ray.get(done[0]).open()
            continue
        try:
            cluster.capacity.check()
        except UcanError:
            for stranded in waiting if device else ():  # no node can run them, so none is ending
                ray.cancel(stranded)
            raise


def as_dataset(
    cluster: Cluster, work: Callable[[T], R], items: Sequence[T], device: bool = False
) -> Generator[tuple[int, R], None, None]:
    """Through Ray Data, for passes over the input. Its rows name the files, and the data stays in the workers."""
    mapped, over = _mapped(cluster, work, items, device), threading.Event()
    executor = mapped._create_executor()  # the public iterators give no way to stop a dataset that is waiting

    def watch() -> None:
        try:
            while not over.wait(WATCH_SECONDS):
                cluster.capacity.check()
        except UcanError:
            executor.shutdown(force=True)

    watcher, left = threading.Thread(target=watch, name="ucan-watch", daemon=True), len(items)
    watcher.start()
    try:
        for bundle in mapped._build_bundle_iterator(executor):
            for block in cluster.ray.get(list(bundle.block_refs)):
                for row in block.to_pylist():
                    left -= 1
                    yield row["place"], pickle.loads(row["outcome"]).open()
    finally:
        over.set()
        watcher.join()
        executor.shutdown(force=True)
    if left:
        cluster.capacity.check()
        raise UcanError(f"Ray Data ended with {left:,} parts undone. The same command goes on from what was finished.")


def _mapped(cluster: Cluster, work: Callable[[T], Any], items: Sequence[T], device: bool) -> Any:
    shared, resources = cluster.ray.put(work), cluster.capacity.for_task(device)
    import ray.data

    def process(row: dict[str, Any]) -> dict[str, Any]:
        return {"place": row["place"], "outcome": pickle.dumps(guarded(ray.get(shared), pickle.loads(row["item"])))}

    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    with ray.data.DataContext.current(context):
        rows = [{"place": place, "item": pickle.dumps(item)} for place, item in enumerate(items)]
        # A worker idles between two blocks for a good share of what one part takes, so a block holds several.
        blocks = min(len(rows), max(2 * cluster.capacity.cpus, -(-len(rows) // BLOCK_ITEMS)))
        # By default, Ray Data would retry for ever a task that kills its worker.
        return ray.data.from_items(rows, override_num_blocks=blocks).map(process, max_retries=RETRIES, **resources)
