"""PreconditionedSGD against Adam and SGD with momentum, to a fixed loss, on one core."""

import itertools
import math
import os
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from statistics import mean, median
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits
from torch import nn

from precond_cli.torch import PreconditionedSGD
from tests.benchmarks.harness import Table

# Each with the power of two at the middle of its grid of rates.
OPTIMISERS = {
    "PreconditionedSGD": (PreconditionedSGD, 0),
    "Adam": (lambda model, lr: torch.optim.Adam(model.parameters(), lr), -7),
    "SGD with momentum": (lambda model, lr: torch.optim.SGD(model.parameters(), lr, 0.9), -3),
}
RATES_PER_DOUBLING = 3
JUDGED_ROWS = 4096


class Task(NamedTuple):
    data: Callable
    model: Callable
    batch: int
    goal: float
    most_steps: int
    judged_every: int
    seeds: int


class Run(NamedTuple):
    steps: float  # Infinite if the goal was not reached.
    seconds: float
    accuracy: float
    curve: list


def digits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return x[order].float() / 16, y[order], 1408


def characters(context=16):
    """The next character of Python's language reference, which comes with every Python."""
    text = " ".join("".join(dict.fromkeys(topics[key] for key in sorted(topics))).split())
    codes = torch.tensor(list(text.encode("ascii", "ignore"))) - 32
    windows = codes.unfold(0, context + 1, 1)
    return windows[:, :-1], windows[:, -1], len(windows) * 9 // 10


def dense(*sizes):
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(sizes)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def convolutional():
    first, second = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3)
    layers = nn.Unflatten(1, (1, 8, 8)), first, nn.ReLU(), second, nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(512, 10))


def of_characters():
    return nn.Sequential(nn.Embedding(95, 24), nn.Flatten(), dense(384, 256, 256, 95))


TASKS = {
    "digits": Task(digits, lambda: dense(64, 128, 128, 10), 128, 0.01, 400, 1, 9),
    "digits, convolutional": Task(digits, convolutional, 128, 0.01, 400, 2, 5),
    "characters": Task(characters, of_characters, 256, 1.5, 2000, 20, 3),
}


def train(task, data, optimiser, lr, seed, most_steps):
    """The clock covers the steps, and not the judging of the loss."""
    (x, y, rows), loss_of = data, nn.functional.cross_entropy
    torch.manual_seed(seed)
    model, seconds, curve = task.model(), 0.0, []
    optimizer, judged = optimiser(model, lr), slice(0, rows, max(1, rows // JUDGED_ROWS))
    epochs = (
        torch.randperm(rows).split(task.batch)[: rows // task.batch] for _ in itertools.count()
    )
    for step, batch in zip(
        range(1, most_steps + 1), itertools.chain.from_iterable(epochs), strict=False
    ):
        inputs, targets, start = x[batch], y[batch], time.perf_counter()
        optimizer.zero_grad()
        (loss := loss_of(model(inputs), targets)).backward()
        if not loss.item() < 100:
            break
        optimizer.step()
        seconds += time.perf_counter() - start
        if step % task.judged_every == 0:
            with torch.no_grad():
                curve.append((step, seconds, loss_of(model(x[judged]), y[judged]).item()))
                if curve[-1][2] < task.goal:
                    accuracy = (model(x[rows:]).argmax(1) == y[rows:]).float().mean().item()
                    return Run(step, seconds, accuracy, curve)
    return Run(math.inf, math.inf, math.nan, curve)


def best_rate(task, data, optimiser, middle):
    """The fewest mean steps, with two worse rates tried on each side."""
    steps = {}

    def tried(k):
        most = int(min([task.most_steps, *(2 * each for each in steps.values())]))
        runs = (
            train(task, data, optimiser, rate(k), seed, most).steps
            for seed in range(100, 100 + task.seeds)
        )
        reached = list(itertools.takewhile(math.isfinite, runs))
        return mean(reached) if len(reached) == task.seeds else math.inf

    def rate(k):
        return 2 ** (middle + k / RATES_PER_DOUBLING)

    for k in range(-RATES_PER_DOUBLING, RATES_PER_DOUBLING + 1, RATES_PER_DOUBLING):
        steps[k] = tried(k)
    while True:
        best = min(steps, key=steps.get)
        if not (wanted := [k for k in range(best - 2, best + 3) if k not in steps]):
            return rate(best)
        steps[wanted[0]] = tried(wanted[0])


def training(folder):
    torch.set_num_threads(1)
    threadpool_limits(1)
    headers = "optimiser", "lr", "steps", "ms a step", "s", "Adam's s / s", "held-out accuracy, %"
    table, curves = Table("Training to a loss, on one core", "task", *headers, "reached"), {}
    for title, task in TASKS.items():
        data = task.data()
        rates = {name: best_rate(task, data, *each) for name, each in OPTIMISERS.items()}
        runs = {name: [] for name in rates}
        for seed, (name, lr) in itertools.product(range(2 * task.seeds + 1), rates.items()):
            runs[name].append(train(task, data, OPTIMISERS[name][0], lr, seed, task.most_steps))
        seconds = {name: median(run.seconds for run in runs[name]) for name in rates}
        for name, lr in rates.items():
            reached = [run for run in runs[name] if run.steps < math.inf] or runs[name]
            table.row(
                title,
                name,
                lr,
                median(run.steps for run in runs[name]),
                1000 * median(run.seconds / run.steps for run in reached),
                seconds[name],
                seconds["Adam"] / seconds[name],
                100 * mean(run.accuracy for run in reached),
                f"{sum(run.steps < math.inf for run in runs[name])} of {len(runs[name])}",
            )
            middle = sorted(runs[name], key=lambda run: run.seconds)[task.seeds]
            curves.setdefault(title, {})[name] = middle.curve
    if path := os.environ.get("BENCH_PLOT"):
        draw(curves, path)


def draw(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.6), dpi=110, layout="constrained")
    for column, (title, of_task) in zip(
        figure.subplots(2, len(curves)).T, curves.items(), strict=True
    ):
        for at, (axes, unit) in enumerate(zip(column, ("steps", "seconds"), strict=True)):
            for name, curve in of_task.items():
                axes.plot([point[at] for point in curve], [point[2] for point in curve], label=name)
            axes.axhline(TASKS[title].goal, color="gray", linestyle=":")
            scale = "log" if TASKS[title].goal < 1 else "linear"
            axes.set(xlabel=unit, ylabel="loss", yscale=scale, title=title * (at == 0))
    figure.axes[0].legend(frameon=False)
    figure.savefig(path)
