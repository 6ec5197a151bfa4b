"""The way out of a saddle: a step whose drop in the loss is checked in high precision."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.precise import Undefined, Vector, exact
from precond_cli.landscape.classify.higher_order import Curve
from precond_cli.landscape.losses.formula_loss import FormulaLoss
from precond_cli.landscape.point import ESCAPE_STEPS, Escape, numbers, unit

_TINY_STEP = 1e-9  # A direction that drops over this step goes down from the start.
_RANDOM_DIRECTIONS = 8
_BISECTIONS = 60


class _Move(NamedTuple):
    direction: FloatArray  # Of length 1.
    step: float


def escape_along(loss: FormulaLoss, x: Vector, direction: FloatArray) -> Escape | None:
    """The longest of the usual steps that lowers the loss."""
    return _first_drop(loss, x, (_Move(direction, step) for step in ESCAPE_STEPS))


def escape_by_moves(loss: FormulaLoss, x: Vector, displacements: list[FloatArray]) -> Escape | None:
    return _first_drop(loss, x, map(_as_move, displacements))


def escape_from_kink(loss: FormulaLoss, x: Vector, hessian: FloatArray | None) -> Escape | None:
    """Along an axis, of the Hessian if there is one, or else in a random direction."""
    axes = np.eye(len(x)) if hessian is None else np.linalg.eigh(hessian).eigenvectors.T
    random_directions = np.random.default_rng(0).normal(size=(_RANDOM_DIRECTIONS, len(x)))
    for direction in (*axes, *random_directions):
        for side in (1, -1):
            way = side * unit(direction) + 0.0  # Adding zero turns -0 into 0.
            if _goes_down(loss, x, way):
                return escape_along(loss, x, way)
    return None


def escape_by_curve(loss: FormulaLoss, x: Vector, curve: Curve) -> Escape | None:
    """Straight along the curve's tangent if that goes down; else a chord, to a point on it."""
    tangent = _as_move(curve(1e-30)).direction.round(15)
    if _goes_down(loss, x, tangent):
        return escape_along(loss, x, tangent)
    return _first_drop(loss, x, (_chord(curve, step) for step in ESCAPE_STEPS))


def _chord(curve: Curve, step: float) -> _Move:
    """To the point of the curve that is `step` away, by bisection on log₂ t."""
    low = -100.0
    high = 0.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if math.hypot(*curve(2**middle)) < step:
            low = middle
        else:
            high = middle
    return _Move(_as_move(curve(2**high)).direction, step)


def _as_move(displacement: FloatArray) -> _Move:
    length = math.hypot(*displacement)
    return _Move(displacement / length, length)


def _goes_down(loss: FormulaLoss, x: Vector, direction: FloatArray) -> bool:
    return _first_drop(loss, x, [_Move(direction, _TINY_STEP)]) is not None


def _first_drop(loss: FormulaLoss, x: Vector, moves: Iterable[_Move]) -> Escape | None:
    centre = [value.as_exact() for value in x]
    base = loss.precise_value(centre)
    for direction, step in moves:
        moved = [a + b for a, b in zip(centre, exact(direction * step), strict=True)]
        try:
            drop = base - loss.precise_value(moved)
        except Undefined:
            continue
        if drop.sign > 0 and math.isfinite(float(drop)):
            return Escape(numbers(direction), step, float(drop))
    return None
