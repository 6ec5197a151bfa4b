"""Gradient descent with momentum: m ← μm − ηg, θ ← θ + m."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from precond_cli.errors import InputError, NumericalError
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.examine import examine
from precond_cli.landscape.losses.loss import ALL_ROWS, Loss, RowSelection
from precond_cli.landscape.point import ESCAPE_STEPS, Basis, Kind, Point, numbers, unit

# From a point and some rows of the data, to their loss and the g of the update.
Slope = Callable[[FloatArray, RowSelection], tuple[float, FloatArray]]

_RUNAWAY = 1e12  # Times the size of the start.
_ROUNDING = 1e-15
_ARRIVED = 1e-6  # A run that stalls this close to a critical point has reached it.
_VANISHED = "the gradient vanished"
_MAX_ESCAPES = 100
MAX_KEPT = 20_000
_MAX_KEPT_ROWS = 10**8  # The loss along the path takes all the rows at each point that is kept.
MIN_KEPT = 200
_START_DRAWS = 200


class Stop(StrEnum):
    CONVERGED = "converged"
    SADDLE = "saddle"
    MAXIMUM = "maximum"
    SMALL_GRADIENT = "small-gradient"
    STALLED = "stalled"
    OUT_OF_STEPS = "out-of-steps"
    DIVERGED = "diverged"


_STOP_AT = {
    Kind.MINIMUM: Stop.CONVERGED,
    Kind.UNDECIDED: Stop.CONVERGED,
    Kind.SADDLE: Stop.SADDLE,
    Kind.MAXIMUM: Stop.MAXIMUM,
}


@dataclass(frozen=True)
class Schedule:
    lr: float
    momentum: float
    batch_size: int | None  # None for all the rows.
    steps: int
    tolerance: float
    escape: bool
    stop_gradient: float | None = None
    kept: int = MAX_KEPT  # The most points of the path.


class Departure(NamedTuple):
    """An escape: the number of steps before it, and the point that it left."""

    step: int
    point: Point


class Path:
    """Every point of a short run, and evenly spaced ones of a long run."""

    def __init__(self, start: FloatArray, most: int) -> None:
        self.steps = [0]
        self.points = [start]
        self._most = most
        self._stride = 1  # The steps between the points that are kept for good.

    def add(self, step: int, x: FloatArray) -> None:
        """The latest point is always kept, so that the path ends where the run does."""
        latest = self.steps[-1]
        if latest % self._stride != 0:  # It was kept only for being the latest.
            self.steps.pop()
            self.points.pop()
        elif len(self.steps) > self._most and latest % (2 * self._stride) == 0:
            self._stride *= 2
            self.steps = self.steps[::2]
            self.points = self.points[::2]
        self.steps.append(step)
        self.points.append(x)


@dataclass(frozen=True)
class Outcome:
    stopped: Stop
    reason: str
    final: Point  # The critical point that the run converged to, or else where it ended.
    path: Path
    escapes: list[Departure]
    updates_per_epoch: int
    seconds: float  # In the updates alone.

    @property
    def steps(self) -> int:
        return self.path.steps[-1]

    @property
    def epochs(self) -> float:
        return self.steps / self.updates_per_epoch

    @property
    def seconds_per_epoch(self) -> float | None:
        return self.seconds / self.epochs if self.steps else None

    @property
    def sharpness(self) -> float | None:
        """The Hessian's largest eigenvalue."""
        return self.final.eigenvalues[0] if self.final.eigenvalues else None


def updates_per_epoch(rows: int, batch_size: int | None) -> int:
    return math.ceil(rows / batch_size) if batch_size else 1


def minibatches(rows: int, size: int | None, rng: np.random.Generator) -> Iterator[RowSelection]:
    """Without end. Each epoch has every row once, in a new order; its last batch may be short."""
    while True:
        if size is None or size >= rows:
            yield ALL_ROWS
        else:
            order = rng.permutation(rows)
            for first in range(0, rows, size):
                yield order[first : first + size]


def _lost_in_rounding(move: FloatArray, x: FloatArray) -> bool:
    """Moves are compared with the largest variable, or one tending to zero would never rest."""
    size = abs(x)
    return bool((move <= _ROUNDING * np.maximum(size, size.max() / 1000)).all())


class Descent:
    """One run, from its start to the verdict on where it stops."""

    def __init__(
        self,
        loss: Loss,
        slope: Slope,
        start: FloatArray,
        schedule: Schedule,
        rng: np.random.Generator,
    ) -> None:
        if not np.isfinite(loss.value_at(start)):
            raise InputError("the loss is undefined, or far too large, at the start")
        self.loss = loss
        self.slope = slope
        self.schedule = schedule
        self.batches = minibatches(loss.rows, schedule.batch_size, rng)
        self.batch = next(self.batches)
        self.per_epoch = updates_per_epoch(loss.rows, schedule.batch_size)
        affordable_points = max(MIN_KEPT, _MAX_KEPT_ROWS // max(loss.rows, 1))
        self.path = Path(start, most=min(schedule.kept, affordable_points))
        self.escapes: list[Departure] = []
        self.bound = _RUNAWAY * max(1, abs(start).max())
        self.step = 0
        self.seconds = 0.0
        self._begin_at(start)

    def _begin_at(self, x: FloatArray) -> None:
        self.x = x
        self.velocity = np.zeros_like(x)
        self.tolerance = self.schedule.tolerance
        self.steepest = 0.0  # The largest entry of any gradient so far.

    @np.errstate(all="ignore")
    def run(self, on_step: Callable[[int], None] = lambda step: None) -> Outcome:
        while True:
            began = time.perf_counter()
            stopped, reason = self._advance(on_step)
            self.seconds += time.perf_counter() - began
            at_rest = stopped in (Stop.CONVERGED, Stop.STALLED)
            tolerated = self.schedule.stop_gradient if stopped is Stop.SMALL_GRADIENT else None
            point = _verdict_at(self.loss, self.x, tolerated, look_around=at_rest)
            if at_rest:
                point = self._resting_place(point, stopped)
                if point.kind is Kind.NOT_CRITICAL and stopped is Stop.CONVERGED:
                    # It was only a plateau, so go on with a far tighter tolerance.
                    self.tolerance *= min(self.tolerance, 1e-3)
                    continue
                stopped, reason = self._explain(point, reason)
                if stopped in (Stop.SADDLE, Stop.MAXIMUM) and self._try_escape(point):
                    continue
            return Outcome(
                stopped=stopped,
                reason=reason,
                final=point,
                path=self.path,
                escapes=self.escapes,
                updates_per_epoch=self.per_epoch,
                seconds=self.seconds,
            )

    def _advance(self, on_step: Callable[[int], None]) -> tuple[Stop, str]:
        """Update until there may be a reason to stop.

        Small batches can leave a point where only their mean gradient vanishes, so rest must
        last for a whole epoch.
        """
        lr = self.schedule.lr
        momentum = self.schedule.momentum
        calm = 0  # Updates in a row whose gradient and momentum were within the tolerance.
        still = 0  # Updates in a row that were too small to change the point.
        while True:
            value, g = self.slope(self.x, self.batch)
            if not math.isfinite(value):
                cause = "left the loss's domain" if math.isnan(value) else "made the loss overflow"
                return Stop.DIVERGED, f"the last step {cause}"
            steepness = float(abs(g).max())
            if not math.isfinite(steepness):
                return Stop.STALLED, "the gradient is not finite here"
            if self._has_small_gradient(g):
                return Stop.SMALL_GRADIENT, f"it is shorter than {self.schedule.stop_gradient:g}"
            carried = momentum * self.velocity
            velocity = carried - lr * g
            self.steepest = max(self.steepest, steepness)
            push = max(steepness, abs(carried).max() / lr)
            is_calm = push < self.tolerance * min(1, self.steepest)
            is_still = _lost_in_rounding(lr * abs(g) + abs(carried), self.x)
            calm = calm + 1 if is_calm else 0
            still = still + 1 if is_still else 0
            if calm >= self.per_epoch:
                return Stop.CONVERGED, _VANISHED
            if still >= self.per_epoch:
                return Stop.STALLED, "the steps are too small to move the point"
            if self.step >= self.schedule.steps:
                return Stop.OUT_OF_STEPS, "it had not come to rest"
            moved = self.x + velocity
            if not abs(moved).max() <= self.bound:  # NaN fails this too.
                return Stop.DIVERGED, f"the next step would take a variable past ±{self.bound:.3g}"
            self.x = moved
            self.velocity = velocity
            self._count_step()
            on_step(self.step)

    def _has_small_gradient(self, g: FloatArray) -> bool:
        """It is that of all the data, so with small batches it is looked at once an epoch."""
        if self.schedule.stop_gradient is None or self.step % self.per_epoch != 0:
            return False
        is_whole_gradient = self.per_epoch == 1 and self.slope == self.loss.value_and_gradient
        if not is_whole_gradient:
            _, g = self.loss.value_and_gradient(self.x)
        return bool(np.linalg.norm(g) < self.schedule.stop_gradient)

    def _count_step(self) -> None:
        self.step += 1
        self.batch = next(self.batches)
        self.path.add(self.step, self.x)

    def _resting_place(self, point: Point, stopped: Stop) -> Point:
        """The critical point beside `point`, if the run has reached that one."""
        if point.nearby is None:
            return point
        gap = abs(self.x - np.array(point.nearby.at)).max()
        arrived = stopped is Stop.CONVERGED or gap <= _ARRIVED * abs(self.x).max()
        return point.nearby if arrived else point

    def _explain(self, point: Point, reason: str) -> tuple[Stop, str]:
        if not point.smooth and point.gradient is None:
            return Stop.STALLED, "the loss has a kink here"
        if point.kind in _STOP_AT:
            return _STOP_AT[point.kind], _VANISHED
        return Stop.STALLED, reason

    def _try_escape(self, point: Point) -> bool:
        """Step off this point if that is wanted and possible, and say whether it was."""
        is_spent = self.step >= self.schedule.steps or len(self.escapes) >= _MAX_ESCAPES
        if not self.schedule.escape or is_spent:
            return False
        lower = _step_off(self.loss, point)
        if lower is None:
            return False
        self.escapes.append(Departure(self.step, point))
        self._begin_at(lower)
        self._count_step()
        return True


def random_start(loss: Loss, rng: np.random.Generator) -> FloatArray:
    """A random point where the loss is defined."""
    for _ in range(_START_DRAWS):
        start = loss.random_point(rng)
        if np.isfinite(loss.value_at(start)):
            return start
    raise InputError("the loss is undefined at every random start", hint="give --start")


def _verdict_at(
    loss: Loss, x: FloatArray, gradient_tolerance: float | None, *, look_around: bool
) -> Point:
    """A run that diverged can end where x cannot be examined. The reason then says why."""
    try:
        return examine(loss, x, gradient_tolerance, look_around=look_around)
    except (InputError, NumericalError) as error:
        value = loss.value_at(x)
        return Point(
            at=numbers(x),
            value=value if math.isfinite(value) else None,
            kind=Kind.NOT_CRITICAL,
            basis=Basis.NUMERICAL,
            reason=error.cause,
        )


def _step_off(loss: Loss, point: Point) -> FloatArray | None:
    """A lower point close to a saddle or a maximum, if floats can hold one."""
    at = np.array(point.at)
    way = point.way_out
    if way and way.step:
        lower = at + way.step * np.array(way.direction)
        return lower if (lower != at).any() else None
    # The most negative curvature first. A flat maximum may have none, so try a random way too.
    axes = np.eye(len(at)) if point.hessian is None else np.linalg.eigh(point.hessian).eigenvectors
    random_way = np.random.default_rng(0).normal(size=len(at))
    directions = np.array([unit(axes[:, 0]), unit(random_way)])
    tries = at + np.concatenate([step * directions for step in ESCAPE_STEPS])
    lower_tries = tries[loss.values(tries) < loss.value_at(at)]
    return lower_tries[0] if len(lower_tries) else None
