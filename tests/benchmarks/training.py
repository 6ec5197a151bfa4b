"""Both optimisers against AdamW and Muon, by the held-out loss after a fixed number of steps.

The losses do not depend on the clock, so they are found first, and the steps are timed afterwards.
BENCH_CACHE names a file that keeps the losses between runs, and BENCH_PLOT a picture to draw.
"""

import json
import math
import os
import warnings
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch

from precond_cli import InputError, PrecondWarning
from tests.benchmarks.harness import Table
from tests.benchmarks.training_steps import OPTIMISERS, seconds_per_step
from tests.benchmarks.training_tasks import TASKS, loss_of, schedule, take_step

FIRST_RATES = {"NaturalGradient": 0.032, "PreconditionedSGD": 4, "Muon": 0.016, "AdamW": 0.016}
TUNING_SEED = 0
FRESH_SEEDS = 1, 2
ADAMW_LENGTHS = 1, 1.5, 2, 2.5, 3  # As multiples of the task's steps, until it beats all others.
JUDGED_AT_ONCE = 256
TIMED_TURNS = 7


class Result(NamedTuple):
    optimiser: str
    steps: int
    lr: float
    losses: list  # For each fresh seed.

    @property
    def loss(self):
        return mean(self.losses)


def held_out_loss(task, optimiser, steps, lr, seed):
    """Infinite if the run diverges."""
    torch.manual_seed(seed)
    model, generator = task.model(), torch.Generator().manual_seed(seed)
    optimizers = OPTIMISERS[optimiser](model, lr)
    for step in range(steps):
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = lr * schedule(step, steps)
        try:
            take_step(model, optimizers, task.sample(task.batch, generator, False))
        except InputError as error:
            if "NaN" not in error.cause:
                raise
            return math.inf
    inputs, targets = task.sample(task.held_out, torch.Generator().manual_seed(0), True)
    parts = zip(inputs.split(JUDGED_AT_ONCE), targets.split(JUDGED_AT_ONCE), strict=True)
    with torch.no_grad():
        loss = mean(loss_of(model, *part).item() for part in parts)
    return loss if math.isfinite(loss) else math.inf


class Losses:
    """Each run is made once."""

    def __init__(self, path):
        self._path = path
        self._known = json.loads(path.read_text()) if path.exists() else {}

    def of(self, title, optimiser, steps, lr, seed):
        key = f"{title}, {optimiser}, {steps} steps, lr {lr:g}, seed {seed}"
        if key not in self._known:
            self._known[key] = held_out_loss(TASKS[title], optimiser, steps, lr, seed)
            self._path.write_text(json.dumps(self._known, indent=0))
        return self._known[key]

    def at_best_rate(self, title, optimiser, steps, lr):
        """From `lr`, it halves or doubles the rate until both neighbours are worse."""
        loss_at = partial(self.of, title, optimiser, steps)
        while True:
            best = min((lr / 2, lr, lr * 2), key=partial(loss_at, seed=TUNING_SEED))
            if best == lr:
                return Result(optimiser, steps, lr, [loss_at(lr, seed) for seed in FRESH_SEEDS])
            lr = best


def results_of(title, losses):
    """The others at the task's steps, and AdamW at more and more."""
    task = TASKS[title]
    rates = {name: lr * task.rate_factor for name, lr in FIRST_RATES.items()}
    lr = rates.pop("AdamW")
    others = [losses.at_best_rate(title, name, task.steps, rates[name]) for name in rates]
    adamw = []
    for length in ADAMW_LENGTHS:
        adamw.append(losses.at_best_rate(title, "AdamW", round(length * task.steps), lr))
        lr = adamw[-1].lr
        if adamw[-1].loss < min(other.loss for other in others):
            break
    return others, adamw


def steps_to_match(loss, adamw):
    """AdamW's, interpolated on a logarithmic scale. None outside of the lengths that were run."""
    if not adamw[-1].loss <= loss <= adamw[0].loss:
        return None
    rising = adamw[::-1]
    logarithms = [math.log(run.steps) for run in rising]
    return math.exp(np.interp(loss, [run.loss for run in rising], logarithms))


def comparison(result, adamw, seconds):
    """The steps that AdamW needs for the same loss, and how many times as long they take."""
    needed, bound = steps_to_match(result.loss, adamw), ""
    if needed is None and result.loss > adamw[0].loss:
        needed, bound = adamw[0].steps, "under "
    elif needed is None:
        needed, bound = adamw[-1].steps, "over "
    by_steps = needed / result.steps
    by_clock = by_steps * seconds["AdamW"] / seconds[result.optimiser]
    return f"{bound}{by_steps:.2f}×", f"{bound}{by_clock:.2f}×"


def training(folder):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", PrecondWarning)  # That embeddings get plain SGD.
    losses = Losses(Path(os.environ.get("BENCH_CACHE", folder / "losses.json")))
    table = Table(
        "Training, on one core",
        *("task", "optimiser", "steps", "lr", "held-out loss", "ms a step"),
        *("lead over AdamW in steps", "by the clock"),
    )
    races = {}
    for title, task in TASKS.items():
        others, adamw = results_of(title, losses)
        batch = task.sample(task.batch, torch.Generator().manual_seed(0), False)
        seconds = seconds_per_step(task.model, batch, OPTIMISERS, turns=TIMED_TURNS)
        for result in others + adamw:
            half_range = (max(result.losses) - min(result.losses)) / 2
            leads = ("", "") if result in adamw else comparison(result, adamw, seconds)
            loss = f"{result.loss:.3f} ± {half_range:.3f}"
            milliseconds = 1000 * seconds[result.optimiser]
            table.row(title, result.optimiser, result.steps, result.lr, loss, milliseconds, *leads)
        races[title] = others + adamw, seconds
    if "BENCH_PLOT" in os.environ:
        draw(races, os.environ["BENCH_PLOT"])


def draw(races, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5.2), dpi=110, layout="constrained")
    columns = figure.subplots(2, len(races), sharey="col").T
    for (by_steps, by_clock), (title, (results, seconds)) in zip(
        columns, races.items(), strict=True
    ):
        for name, marker in zip(OPTIMISERS, "osD.", strict=True):
            own = [result for result in results if result.optimiser == name]
            losses = [result.loss for result in own]
            steps = np.array([result.steps for result in own])
            by_steps.plot(steps, losses, marker=marker, label=name)
            by_clock.plot(steps * seconds[name], losses, marker=marker)
        by_steps.set(title=title, xlabel="steps of the run", xlim=(0, None))
        by_clock.set(xlabel="seconds of the run", xlim=(0, None))
    for axes in columns[0]:
        axes.set_ylabel("held-out loss at its end")
    legend = columns[0][0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(OPTIMISERS), frameon=False)
    figure.savefig(path)
