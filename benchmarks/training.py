"""Training speed against the papers' loop: one pair at a time, eager, in float32. Uses a GPU if there is one.

python benchmarks/training.py steps [--pairs 64]      steps a second, at equal model size
python benchmarks/training.py fit FILE.parquet LABEL   whole fits, against 30,000 steps for each pair
"""

import argparse
import json
import time

import numpy as np
import pandas as pd
import torch
from measuring import markdown
from torch import nn
from torch.nn.functional import cosine_similarity, normalize, softplus

import ucan_dist
from ucan_dist.align.model import DomainMap
from ucan_dist.align.starts.closed_form import WeightedPair
from ucan_dist.align.training.adversarial import AdversarialTrainer, PairSpec
from ucan_dist.align.training.hyperparams import Hyperparams
from ucan_dist.data.split import Sample
from ucan_dist.device import best_device, fast_dtype
from ucan_dist.evaluate.overlap import Overlap

PAPER_STEPS = 30_000
DEVICE = best_device()


def clock():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def plain_step_seconds(source_rows, target_rows, hidden, batch, steps):
    def network(outputs):
        layers = (
            nn.Linear(source_rows.shape[1], hidden),
            nn.LeakyReLU(0.2),
            nn.Linear(hidden, hidden),
            nn.LeakyReLU(0.2),
        )
        return nn.Sequential(*layers, nn.Linear(hidden, outputs)).to(DEVICE)

    generator, discriminator = network(source_rows.shape[1]), network(1)
    for_generator, for_discriminator = (
        torch.optim.Adam(one.parameters(), 2e-4, (0.5, 0.999)) for one in (generator, discriminator)
    )
    for step in range(-20, steps):
        if step == 0:
            began = clock()
        x, y = (rows[torch.randint(len(rows), (batch,), device=DEVICE)] for rows in (source_rows, target_rows))
        mapped = generator(x)
        for_discriminator.zero_grad()
        (softplus(-discriminator(y)).mean() + softplus(discriminator(mapped.detach())).mean()).backward()
        for_discriminator.step()
        for_generator.zero_grad()
        (softplus(-discriminator(mapped)).mean() - cosine_similarity(mapped, x).mean()).backward()
        for_generator.step()
    return (clock() - began) / steps


def compare_steps(options):
    def sample():
        rows = normalize(torch.randn(10_000, options.dimension, device=DEVICE), dim=1)
        return Sample("", rows, rows[:, :0].long(), rows[:, 0].long(), torch.ones_like(rows[:, 0]), 0, 0)

    target, *sources = (sample() for _ in range(options.pairs + 1))
    start = DomainMap.shift(torch.zeros_like(target.rows[0]))
    setting = Hyperparams(hidden=options.hidden, batch=options.batch, steps=10 * options.steps)
    specs = [
        PairSpec(WeightedPair.from_overlap(one, target, Overlap.uniform(one, target)), start, setting)
        for one in sources
    ]
    trainer = AdversarialTrainer(specs, start, 0, fast_dtype(DEVICE))
    trainer.train(5)
    began = clock()
    trainer.train(5 + options.steps)
    stacked = (clock() - began) / options.steps / options.pairs
    plain = plain_step_seconds(sources[0].rows, target.rows, options.hidden, options.batch, 10 * options.steps)
    return {
        name: {"model steps a second": f"{1 / one:,.0f}", "times": f"{plain / one:.1f}"}
        for name, one in (("plain", plain), ("stacked", stacked))
    }


def compare_fit(options):
    frame = pd.read_parquet(options.file)
    vectors, pairs = np.stack(frame.vector), frame.domain.nunique() - 1
    fits = {}
    for name, settings in {"default `fit`": {}, "`fit` with `max_domain_auc=0.65`": {"max_domain_auc": 0.65}}.items():
        began = clock()
        ucan_dist.fit(vectors, frame.domain, {options.label: frame[options.label]}, progress=False, **settings)
        fits[name] = clock() - began
    rows = normalize(torch.from_numpy(vectors).float().to(DEVICE), dim=1) * vectors.shape[1] ** 0.5
    first = torch.tensor((frame.domain == frame.domain.iloc[0]).to_numpy())
    plain = plain_step_seconds(rows[first], rows[~first], 256, 512, options.steps) * PAPER_STEPS * pairs
    seconds = {f"papers' loop, {pairs} x {PAPER_STEPS:,} steps, from {options.steps:,} timed": plain} | fits
    return {name: {"seconds": f"{one:.1f}", "times": f"{plain / one:.1f}"} for name, one in seconds.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    verbs = parser.add_subparsers(required=True)
    steps, fit = verbs.add_parser("steps"), verbs.add_parser("fit")
    for name, default in (("pairs", 64), ("dimension", 200), ("hidden", 512), ("batch", 512), ("steps", 200)):
        steps.add_argument(f"--{name}", type=int, default=default)
    steps.set_defaults(compare=compare_steps)
    fit.add_argument("file")
    fit.add_argument("label")
    fit.add_argument("--steps", type=int, default=3_000)
    fit.set_defaults(compare=compare_fit)
    options = parser.parse_args()
    machine = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    table = options.compare(options)
    print(json.dumps(table) if options.json else f"On {machine}\n\n{markdown(table)}")
