"""`descend`: a run for each combination of settings, and the file of their paths."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, product
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from precond_cli.backends.cpu import CPU
from precond_cli.errors import InputError, error_context
from precond_cli.fisher.method import Method, require_positive
from precond_cli.fisher.stack import Stack
from precond_cli.fisher.update import layer_update, with_ones
from precond_cli.formats.inputs import files_behind
from precond_cli.formats.outputs import CONTAINERS, Target, open_output, targets_of
from precond_cli.formats.storage.atomic import Drafts
from precond_cli.formats.storage.targets import check_target
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.descent import (
    MAX_KEPT,
    MIN_KEPT,
    Descent,
    Outcome,
    Schedule,
    Slope,
    Stop,
    random_start,
    updates_per_epoch,
)
from precond_cli.landscape.losses.loss import Loss, RowSelection
from precond_cli.landscape.losses.network import Network

Advance = Callable[[float], None]  # Takes the share of the work that is done.

DEFAULT_STEPS = 10_000
MAX_STEPS = 10_000_000
MAX_RUNS = 500
_CELLS_DRAWN = 20_000  # Coordinates of a path that are kept, if it is not saved.
_LARGEST_SIGNAL = 1e100  # The preconditioner squares these, and sums the squares.


class Hyperparameters(NamedTuple):
    alpha: float | None  # None for the plain gradient.
    batch_size: int | None  # None for all the rows.
    momentum: float
    lr: float


@dataclass(frozen=True)
class Grid:
    """The runs to make: one for each combination of the listed settings, and each seed."""

    alphas: Sequence[float | None]
    batch_sizes: Sequence[int | None]
    momenta: Sequence[float]
    rates: Sequence[float]
    seeds: range
    steps: int | None
    epochs: int | None
    tolerance: float
    escape: bool
    best: bool  # Whether each setting is kept only at its best rate.
    stop_gradient: float | None = None
    keeps_paths: bool = True  # Otherwise only as much of each as a picture shows.

    def __post_init__(self) -> None:
        require_positive("stop_gradient", self.stop_gradient)
        for alpha in self.alphas:
            require_positive("alpha", alpha)
        for batch_size in self.batch_sizes:
            require_positive("batch_size", batch_size)
        for rate in self.rates:
            require_positive("lr", rate)
        for momentum in self.momenta:
            _require_under_one("--momentum", momentum)
        _require_under_one("--tolerance", self.tolerance)
        if self.steps is not None and self.epochs is not None:
            raise InputError("--steps and --epochs cannot both be given")
        if self.count > MAX_RUNS:
            raise InputError(f"{self.count:,} runs are over the limit of {MAX_RUNS}")

    @property
    def count(self) -> int:
        lists = self.alphas, self.batch_sizes, self.momenta, self.rates, self.seeds
        return math.prod(map(len, lists))

    @property
    def settings(self) -> list[Hyperparameters]:
        """Those that differ only in their rate come together."""
        combinations = product(self.alphas, self.batch_sizes, self.momenta, self.rates)
        return [
            Hyperparameters(alpha, batch_size, momentum, lr)
            for alpha, batch_size, momentum, lr in combinations
        ]

    def schedule(self, setting: Hyperparameters, loss: Loss) -> Schedule:
        if setting.batch_size and not loss.rows:
            raise InputError("--batch-size needs --data, whose rows make the batches")
        steps = DEFAULT_STEPS if self.steps is None else self.steps
        if self.epochs is not None:
            steps = self.epochs * updates_per_epoch(loss.rows, setting.batch_size)
        if steps > MAX_STEPS:
            raise InputError(f"{steps:,} steps are over the limit of {MAX_STEPS:,}")
        kept = MAX_KEPT if self.keeps_paths else max(MIN_KEPT, _CELLS_DRAWN // len(loss.variables))
        return Schedule(
            lr=setting.lr,
            momentum=setting.momentum,
            batch_size=setting.batch_size,
            steps=steps,
            tolerance=self.tolerance,
            escape=self.escape,
            stop_gradient=self.stop_gradient,
            kept=kept,
        )


def _require_under_one(flag: str, value: float) -> None:
    if not 0 <= value < 1:
        raise InputError(f"{flag} must be at least 0 and under 1, not {value:g}")


@dataclass(frozen=True)
class Run:
    loss: Loss
    setting: Hyperparameters
    seed: int
    outcome: Outcome
    held_out: Loss | None = None

    @cached_property
    def held_out_loss(self) -> float | None:
        if self.held_out is None:
            return None
        value = self.held_out.value_at(self.points[-1])
        return value if math.isfinite(value) else None

    @property
    def start(self) -> FloatArray:
        return self.outcome.path.points[0]

    @property
    def has_diverged(self) -> bool:
        return self.outcome.stopped is Stop.DIVERGED

    @cached_property
    def points(self) -> FloatArray:
        return np.array(self.outcome.path.points)

    @cached_property
    def losses(self) -> FloatArray:
        """Along the path, over all the rows."""
        return self.loss.values(self.points)

    @property
    def score(self) -> float:
        """The final loss. A run that diverged counts as the worst."""
        value = self.outcome.final.value
        return math.inf if value is None or self.has_diverged else value


def by_setting(runs: Iterable[Run]) -> dict[Hyperparameters, list[Run]]:
    groups: dict[Hyperparameters, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.setting, []).append(run)
    return groups


def run_all(
    loss: Loss, held_out: Loss | None, start: FloatArray | None, grid: Grid, advance: Advance
) -> Iterator[Run]:
    """Each run as it ends. With `grid.best`, only those at each setting's best rate."""
    runs = _every_run(loss, held_out, start, grid, advance)
    if not grid.best:
        yield from runs
        return
    for _, rivals in groupby(runs, key=_all_but_rate):
        runs_by_rate = by_setting(rivals).values()
        yield from min(runs_by_rate, key=_standing)


def _all_but_rate(run: Run) -> Hyperparameters:
    return run.setting._replace(lr=0)


def _standing(runs: list[Run]) -> tuple[float, float]:
    """Rates that reach the same loss, but for rounding, are told apart by their steps."""
    score = float(f"{median(run.score for run in runs):.10g}")
    return score, median(run.outcome.steps for run in runs)


def _every_run(
    loss: Loss, held_out: Loss | None, start: FloatArray | None, grid: Grid, advance: Advance
) -> Iterator[Run]:
    """Runs with the same seed share their random start, and their order of the rows."""
    # All are prepared first, so that a bad setting is refused before any run.
    prepared = [
        (setting, grid.schedule(setting, loss), _slope(loss, setting.alpha))
        for setting in grid.settings
    ]

    def show_progress(runs_done: int, most_steps: int, step: int) -> None:
        advance((runs_done + step / most_steps) / grid.count)

    done = 0
    for setting, schedule, slope in prepared:
        for seed in grid.seeds:
            start_rng, shuffle_rng = np.random.default_rng(seed).spawn(2)
            x = random_start(loss, start_rng) if start is None else start
            descent = Descent(loss, slope, x, schedule, shuffle_rng)
            outcome = descent.run(on_step=partial(show_progress, done, schedule.steps))
            yield Run(loss, setting, seed, outcome, held_out)
            done += 1


def _slope(loss: Loss, alpha: float | None) -> Slope:
    if alpha is None:
        return loss.value_and_gradient
    if not isinstance(loss, Network):
        raise InputError("--precondition needs --model: it works on a network's layers")
    return partial(_preconditioned, loss, Method(alpha, rescale=True))


def _preconditioned(
    network: Network, method: Method, x: FloatArray, rows: RowSelection
) -> tuple[float, FloatArray]:
    """Each layer's Δ over the number of rows, so that a rate means what it does for a gradient."""
    value, layers = network.signals(x, rows)
    if not all(abs(signal).max() < _LARGEST_SIGNAL for layer in layers for signal in layer):
        return np.inf, x  # The run has diverged, so the direction is not used.
    deltas = []
    with CPU.active(), error_context("--precondition"):
        for inputs, derivatives in layers:
            X = Stack.of(CPU, with_ones(CPU, inputs[None]))
            G = Stack.of(CPU, derivatives[None])
            update, _ = layer_update(X, G, method, lr=1 / len(inputs))
            deltas.append(update.delta.ravel())
    return value, np.concatenate(deltas)


def checked_target(
    text: str, requested: str | None, grid: Grid, *, force: bool, inputs: Sequence[str | None]
) -> Target:
    """Refuse an output that could not be written, before any work."""
    target, *script = targets_of(text, requested)
    if script:
        raise InputError("a path needs no script file", where=text, hint="write ark:FILE")
    kept = grid.count // len(grid.rates) if grid.best else grid.count
    if target.format not in CONTAINERS and kept > 1:
        cause = f"{target.format} holds one path, not {kept}"
        raise InputError(cause, where=target.path, hint="write .npz or .h5")
    check_target(target.path, force=force, inputs=files_behind(inputs))
    return target


def save(runs: Sequence[Run], target: Target, drafts: Drafts) -> None:
    with open_output(target, drafts) as output:
        for number, run in enumerate(runs, 1):
            group = f"run{number}" if len(runs) > 1 else None
            output.put(group, "path", run.points)
            if output.is_container:
                for name, values in _details(run).items():
                    output.put(group, name, np.asarray(values))
        loss = runs[0].loss
        output.record_settings({"formula": loss.text, "variables": ",".join(loss.variables)})


def _details(run: Run) -> dict[str, ArrayLike]:
    """What is saved beside a path, in a format that holds several arrays."""
    rows = run.loss.rows
    setting = run.setting
    return {
        "step": run.outcome.path.steps,
        "loss": run.losses,
        "lr": setting.lr,
        "momentum": setting.momentum,
        "batch_size": rows if setting.batch_size is None else min(setting.batch_size, rows),
        "alpha": np.nan if setting.alpha is None else setting.alpha,
        "seed": run.seed,
    }
