"""The final training on Ray Train. Workers share out the stacks, and exchange no gradients."""

import signal
import tempfile
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ucan_dist.align.landmarks import Landmarks
from ucan_dist.align.maps import DomainMap
from ucan_dist.align.settings import searched_settings
from ucan_dist.align.stack import Fitted, Trial
from ucan_dist.errors import InputError
from ucan_dist.pipeline.cluster import RETRIES
from ucan_dist.pipeline.crew import hand_over, pack, take_over, unpack
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.start import Started
from ucan_dist.pipeline.tune import Entry, load_trials
from ucan_dist.records import DomainReport
from ucan_dist.store.folder import Folder, traffic
from ucan_dist.store.hashing import fingerprint
from ucan_dist.store.workspace import Unit

CHECKPOINTS = 3
"""For each stack."""


@dataclass(frozen=True)
class Trained:
    landing: DomainMap
    fitted: dict[str, Fitted]
    landmarks: dict[str, Landmarks]


@dataclass(frozen=True)
class _Share:
    key: str
    started: Started
    winners: dict[str, Entry]


def train(job: Job, stacks: Sequence[Started], winners: Mapping[str, Entry], domains: int) -> Trained:
    """`domains` counts those of the whole alignment."""
    shares = {}
    for stack in stacks:
        some = {name: winners[name] for name in stack.crew.sources}
        key = f"train-{fingerprint(stack.key, repr(some), domains)}"
        shares[key] = _Share(key, stack, some)
    if todo := list(job.unfinished(shares).values()):
        _run_trainer(job, todo, domains)
        for share in todo:
            job.workspace.collect(share.key)
            traffic.update(job.workspace.receipts[share.key].result["traffic"])
    fitted: dict[str, Fitted] = {}
    landmarks: dict[str, Landmarks] = {}
    for key, result in job.results(shares).items():
        landing, maps, marks = take_over(job.folder, key)
        fitted |= {
            name: Fitted(maps[name], DomainReport.model_validate(one)) for name, one in result["reports"].items()
        }
        landmarks |= {
            name: Landmarks(**{part: array.numpy() for part, array in one.items()}) for name, one in marks.items()
        }
    verdicts = Counter(one.report.verdict for one in fitted.values())
    job.progress.summary = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    return Trained(landing, fitted, landmarks)


def _run_trainer(job: Job, shares: list[_Share], domains: int) -> None:
    cluster = job.cluster
    workers = min(job.config.resources.train_workers or cluster.workers, len(shares))
    # Workers that outnumber the devices share them. Asking for more than there is would wait for ever.
    resources = {"CPU": min(1, int(100 * cluster.cpus / workers) / 100)}
    resources |= {"GPU": 1 / -(-workers // cluster.gpus)} if cluster.gpus else {}
    if not resources["CPU"]:
        raise InputError(f"resources.train_workers is {workers}, and the cluster has {cluster.cpus} CPUs.")
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    from ucan_dist.pipeline.ray_air import storage_options

    trainer = DataParallelTrainer(
        _work,
        train_loop_config={"shares": ray.put(shares), "folder": job.folder, "domains": domains},
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers, use_gpu=bool(cluster.gpus), resources_per_worker=resources
        ),
        run_config=ray.train.RunConfig(
            name=f"train-{fingerprint([share.key for share in shares], workers)}",
            failure_config=ray.train.FailureConfig(max_failures=RETRIES),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
            **storage_options(job.folder),
        ),
    )
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        trainer.fit()
    except SystemExit:  # on Ctrl-C, Train exits as if all had gone well
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)


def _work(config: dict[str, Any]) -> None:
    """A checkpoint is a barrier, so every worker reports equally often, whether or not it has a stack left."""
    import ray.train

    context, shares = ray.train.get_context(), ray.get(config["shares"])
    rank, workers = context.get_world_rank(), context.get_world_size()
    folder: Folder = config["folder"]
    done, saved = 0, None
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            done, saved = unpack((Path(directory) / f"{rank}.pt").read_bytes())

    def report(trials: Mapping[str, Trial] | None) -> None:
        nonlocal done
        done += 1
        with tempfile.TemporaryDirectory() as directory:
            (Path(directory) / f"{rank}.pt").write_bytes(pack((done, trials)))
            ray.train.report({"checkpoints": done}, ray.train.Checkpoint.from_directory(directory))

    for turn in range(done // CHECKPOINTS, -(-len(shares) // workers)):
        for share in shares[turn * workers + rank :][:1]:
            before, stack, opening = traffic.copy(), share.started.crew.stack(), share.started.opening()
            winners, steps = load_trials(folder, share.winners), searched_settings(stack.align)[0].steps
            stops = [steps - steps * left // (2 * CHECKPOINTS - 1) for left in reversed(range(CHECKPOINTS))]
            for trained in stack.train(opening, saved or winners, stops[done % CHECKPOINTS :]):
                if (done + 1) % CHECKPOINTS:
                    report(trained)
            fitted, saved = stack.close(opening, winners, trained), None
            maps = {stack.target.domain: opening.landing.to("cpu")} | {name: one.map for name, one in fitted.items()}
            marks = {
                one.domain: Landmarks.of(one, maps[one.domain], config["domains"])
                for one in (stack.target, *stack.sources.values())
            }
            arrays = {
                name: {part: torch.from_numpy(array) for part, array in asdict(one).items()}
                for name, one in marks.items()
            }
            unit = Unit(folder, share.key)
            hand_over(unit, (maps[stack.target.domain], maps, arrays))
            unit.finish(
                {"reports": {name: one.report for name, one in fitted.items()}, "traffic": dict(traffic - before)}
            )
        while done < (turn + 1) * CHECKPOINTS:
            report(None)
