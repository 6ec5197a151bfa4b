"""`descend`: a run for each combination of settings, and the file of their paths."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby, product
from statistics import median
from typing import NamedTuple

import numpy as np

from precond_cli.backends.cpu import CPU
from precond_cli.errors import InputError, error_context
from precond_cli.fisher.method import Method, require_positive
from precond_cli.fisher.stack import Stack
from precond_cli.fisher.update import layer_update, with_ones
from precond_cli.formats.inputs import files_behind
from precond_cli.formats.outputs import CONTAINERS, Target, open_output, targets_of
from precond_cli.formats.storage.atomic import Drafts
from precond_cli.formats.storage.targets import check_target
from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.descent import (
    MAX_KEPT,
    Descent,
    Outcome,
    Schedule,
    Slope,
    Stop,
    random_start,
    updates_per_epoch,
)
from precond_cli.landscape.losses.loss import Loss, Rows
from precond_cli.landscape.losses.network import Network

Advance = Callable[[float], None]  # Takes the share of the work that is done.

DEFAULT_STEPS = 10_000
MAX_STEPS = 10_000_000
MAX_RUNS = 500
_CELLS_DRAWN = 20_000
_LARGEST_SIGNAL = 1e100  # The preconditioner squares these, and sums the squares.


class Hyperparameters(NamedTuple):
    alpha: float | None  # None for the plain gradient.
    batch_size: int | None  # None for all the rows.
    momentum: float
    lr: float


@dataclass(frozen=True)
class Grid:
    alphas: Sequence[float | None]
    batch_sizes: Sequence[int | None]
    momenta: Sequence[float]
    rates: Sequence[float]
    seeds: range
    steps: int | None
    epochs: int | None
    tolerance: float
    escape: bool
    best: bool
    stop_gradient: float | None = None
    keeps_paths: bool = True  # Otherwise only as much of each as a picture shows.

    def __post_init__(self) -> None:
        positive = {"alpha": self.alphas, "batch_size": self.batch_sizes, "lr": self.rates}
        require_positive("stop_gradient", self.stop_gradient)
        for name, values in positive.items():
            for value in values:
                require_positive(name, value)
        for flag, values in {"--momentum": self.momenta, "--tolerance": [self.tolerance]}.items():
            for value in values:
                if value is None or not 0 <= value < 1:
                    raise InputError(f"{flag} must be at least 0 and under 1, not {value:g}")
        if self.steps is not None and self.epochs is not None:
            raise InputError("--steps and --epochs cannot both be given")
        if self.count > MAX_RUNS:
            raise InputError(f"{self.count:,} runs are over the limit of {MAX_RUNS}")

    @property
    def count(self) -> int:
        lists = self.alphas, self.batch_sizes, self.momenta, self.rates
        return math.prod(map(len, lists)) * len(self.seeds)

    @property
    def settings(self) -> list[Hyperparameters]:
        return [
            Hyperparameters(*values)
            for values in product(self.alphas, self.batch_sizes, self.momenta, self.rates)
        ]

    def schedule(self, setting: Hyperparameters, loss: Loss) -> Schedule:
        if setting.batch_size and not loss.rows:
            raise InputError("--batch-size needs --data, whose rows make the batches")
        steps = DEFAULT_STEPS if self.steps is None else self.steps
        if self.epochs is not None:
            steps = self.epochs * updates_per_epoch(loss.rows, setting.batch_size)
        if steps > MAX_STEPS:
            raise InputError(f"{steps:,} steps are over the limit of {MAX_STEPS:,}")
        kept = MAX_KEPT if self.keeps_paths else max(200, _CELLS_DRAWN // len(loss.variables))
        stops = steps, self.tolerance, self.escape, self.stop_gradient
        return Schedule(setting.lr, setting.momentum, setting.batch_size, *stops, kept)


@dataclass(frozen=True)
class Run:
    loss: Loss
    setting: Hyperparameters
    seed: int
    outcome: Outcome
    held_out: Loss | None = None

    @cached_property
    def held_out_loss(self) -> float | None:
        value = self.held_out.values(self.points[-1:])[0] if self.held_out else math.nan
        return float(value) if math.isfinite(value) else None

    @cached_property
    def points(self) -> Array:
        return np.array(self.outcome.path.points)

    @cached_property
    def losses(self) -> Array:
        """Along the path, over all the rows."""
        return self.loss.values(self.points)

    @property
    def score(self) -> float:
        """The final loss. A run that diverged counts as the worst."""
        value = self.outcome.final.value
        return math.inf if value is None or self.outcome.stopped is Stop.DIVERGED else value


def by_setting(runs: Iterable[Run]) -> dict[Hyperparameters, list[Run]]:
    groups: dict[Hyperparameters, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.setting, []).append(run)
    return groups


def run_all(
    loss: Loss, held_out: Loss | None, start: Array | None, grid: Grid, advance: Advance
) -> Iterator[Run]:
    runs = (replace(run, held_out=held_out) for run in _every_run(loss, start, grid, advance))
    if not grid.best:
        yield from runs
        return
    for _, rivals in groupby(runs, key=lambda run: run.setting._replace(lr=0)):
        yield from min(by_setting(rivals).values(), key=_standing)


def _standing(runs: list[Run]) -> tuple[float, float]:
    """Rates that reach the same loss, but for rounding, are told apart by their steps."""
    score = float(f"{median(run.score for run in runs):.10g}")
    return score, median(run.outcome.steps for run in runs)


def _every_run(loss: Loss, start: Array | None, grid: Grid, advance: Advance) -> Iterator[Run]:
    """Runs with the same seed share their random start, and their order of the rows."""
    prepared = [(s, grid.schedule(s, loss), _slope(loss, s.alpha)) for s in grid.settings]

    def report(done: int, most: int, step: int) -> None:
        advance((done + step / most) / grid.count)

    for done, ((setting, schedule, slope), seed) in enumerate(product(prepared, grid.seeds)):
        starting, shuffling = np.random.default_rng(seed).spawn(2)
        x = random_start(loss, starting) if start is None else start
        descent = Descent(loss, slope, x, schedule, shuffling)
        yield Run(loss, setting, seed, descent.run(partial(report, done, schedule.steps)))


def _slope(loss: Loss, alpha: float | None) -> Slope:
    if alpha is None:
        return loss.value_and_gradient
    if not isinstance(loss, Network):
        raise InputError("--precondition needs --model: it works on a network's layers")
    return partial(_preconditioned, loss, Method(alpha, rescale=True))


def _preconditioned(network: Network, method: Method, x: Array, rows: Rows) -> tuple[float, Array]:
    """Each layer's Δ over the number of rows, so that a rate means what it does for a gradient."""
    value, layers = network.signals(x, rows)
    if not all(abs(signal).max() < _LARGEST_SIGNAL for layer in layers for signal in layer):
        return np.inf, x
    deltas = []
    with CPU.active(), error_context("--precondition"):
        for inputs, derivatives in layers:
            X, G = Stack.of(CPU, with_ones(CPU, inputs[None])), Stack.of(CPU, derivatives[None])
            deltas.append(layer_update(X, G, method, lr=1 / len(inputs))[0].delta.ravel())
    return value, np.concatenate(deltas)


def checked_target(
    text: str, requested: str | None, grid: Grid, *, force: bool, inputs: Sequence[str | None]
) -> Target:
    """Refuse an output that could not be written, before any work."""
    target, *script = targets_of(text, requested)
    if script:
        raise InputError("a path needs no script file", where=text, hint="write ark:FILE")
    kept = grid.count // (len(grid.rates) if grid.best else 1)
    if target.format not in CONTAINERS and kept > 1:
        cause = f"{target.format} holds one path, not {kept}"
        raise InputError(cause, where=target.path, hint="write .npz or .h5")
    check_target(target.path, force=force, inputs=files_behind(inputs))
    return target


def save(runs: Sequence[Run], target: Target, drafts: Drafts) -> None:
    with open_output(target, drafts) as output:
        for number, run in enumerate(runs, 1):
            group, loss = f"run{number}" if len(runs) > 1 else None, run.loss
            output.put(group, "path", run.points)
            fields = {
                "step": run.outcome.path.steps,
                "loss": run.losses,
                "lr": run.setting.lr,
                "momentum": run.setting.momentum,
                "batch_size": min(run.setting.batch_size or loss.rows, loss.rows),
                "alpha": run.setting.alpha or np.nan,
                "seed": run.seed,
            }
            for name, values in fields.items() if output.is_container else ():
                output.put(group, name, np.asarray(values))
        output.record_settings({"formula": loss.text, "variables": ",".join(loss.variables)})
