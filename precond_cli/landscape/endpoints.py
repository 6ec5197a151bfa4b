"""Where a descent begins, what it ends at, and how it leaves a saddle or a maximum."""

import math

import numpy as np

from precond_cli.errors import InputError, NumericalError
from precond_cli.landscape.examine import examine
from precond_cli.landscape.floats import Array
from precond_cli.landscape.loss import Loss
from precond_cli.landscape.network import Network
from precond_cli.landscape.point import ESCAPE_STEPS, Basis, Kind, Point, numbers, unit

_DRAWS = 200


def random_start(loss: Loss, rng: np.random.Generator) -> Array:
    """Standard normal, where the loss is defined. A layer's variance is 1/(inputs + 1)."""
    for _ in range(_DRAWS):
        start = rng.normal(size=len(loss.variables))
        if isinstance(loss, Network):
            for W in loss.weights(start):
                W /= math.sqrt(W.shape[1])
        if np.isfinite(loss.values(start[None])[0]):
            return start
    raise InputError("the loss is undefined at every random start", hint="give --start")


def described(loss: Loss, x: Array) -> Point:
    """The verdict on x. A run that diverged can end where there is none to be had."""
    try:
        return examine(loss, x)
    except (InputError, NumericalError) as error:
        value = float(loss.values(x[None])[0])
        finite = value if math.isfinite(value) else None
        return Point(numbers(x), finite, Kind.NOT_CRITICAL, Basis.NUMERICAL, error.cause)


def step_off(loss: Loss, point: Point) -> Array | None:
    """A lower point close to a saddle or a maximum, if floats can hold one."""
    assert point.hessian is not None
    at, way = np.array(point.at), point.way_out
    if way and way.step:
        lower = at + way.step * np.array(way.direction)
        return lower if (lower != at).any() else None
    # The most negative curvature first. A flat maximum may have none, and falls along a blend.
    axes = np.linalg.eigh(point.hessian).eigenvectors
    blend = np.random.default_rng(0).normal(size=len(at))
    directions = np.array([unit(axes[:, 0]), unit(blend)])
    tries = at + np.concatenate([step * directions for step in ESCAPE_STEPS])
    return next(iter(tries[loss.values(tries) < loss.values(at[None])]), None)
