"""The higher-order test at a singular Hessian.

The curved coordinates c are eliminated: ∇_c L(c(z), z) = 0 is solved as a series in the flat
ones z. What remains, L(c(z), z), is the loss along the valley's floor, and its lowest terms decide.

With weights w, put zᵢ = dᵢ·t^wᵢ. As t shrinks, the terms of the lowest weighted degree decide the
sign, wherever they do not cancel. Equal weights give the lowest Taylor form; weights from the
pure powers make x⁴ + y⁶ one form.
"""

import itertools
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.arithmetic.precise import (
    ONE,
    ZERO,
    Elimination,
    Matrix,
    Precise,
    Vector,
    floats,
    largest,
)
from precond_cli.landscape.arithmetic.series import Polynomial, Series, SeriesAlgebra, TooManyTerms
from precond_cli.landscape.budget import Budget
from precond_cli.landscape.losses.loss import FormulaLoss

_ORDERS = (3, 4, 6, 8, 12)
_SECONDS = 1.0

Path = Callable[[float], Array]  # From a small t > 0 to a displacement.


class Evidence(NamedTuple):
    """What the loss is known to do in the flat directions, arbitrarily close to the point."""

    terms: str = ""  # Which terms show it.
    rises: bool = False
    way_down: Path | None = None
    definite: bool = False


def higher_order(
    loss: FormulaLoss, x: Vector, hessian: Matrix, curved: list[int], sign: int, budget: Budget
) -> Evidence:
    """`sign` is that of the nonzero eigenvalues, or 0 without any."""
    evidence = Evidence()
    with budget.portion(_SECONDS) as allowance, suppress(TooManyTerms):
        for order in _ORDERS:
            floor, profile = _along_the_floor(loss, x, hessian, curved, order, allowance)
            for part in leading_parts(profile, order) if profile else ():
                low, high = part.degrees
                evidence = Evidence(
                    f"the terms of order {low}" + (f" to {high}" if high > low else ""),
                    evidence.rises or part.rising is not None,
                    evidence.way_down or _way_down(floor, part),
                    part.definite,
                )
                both = (evidence.rises or sign > 0) and (evidence.way_down or sign < 0)
                if both or part.definite:
                    return evidence
    return evidence


def _along_the_floor(
    loss: FormulaLoss, x: Vector, hessian: Matrix, curved: list[int], order: int, budget: Budget
) -> tuple[list[Polynomial], Polynomial]:
    """Each coordinate's displacement, and the loss's change, as series in the flat coordinates."""
    flat = [i for i in range(len(x)) if i not in curved]
    block = Elimination([[hessian[i][j] for j in curved] for i in curved])
    inverse = [block.solve([ONE if i == j else ZERO for i in curved]) for j in curved]
    algebra = SeriesAlgebra(len(flat), order, budget, loss.columns)
    position = [algebra.lift(value) for value in x]
    for k, i in enumerate(flat):
        position[i] += algebra.unknown(k)
    # Each pass gains one order of c, and an error of order k in c is one of order 2k in L.
    for reached in range(1, order // 2 + 1 if curved else 0):
        algebra.order = reached
        gradient = loss.slopes.residuals.run(algebra, position)
        for i, row in zip(curved, inverse, strict=True):
            for j, entry in zip(curved, row, strict=True):
                position[i] += algebra.lift(-entry) * gradient[j]
    algebra.order = order
    value = loss.value_program.run(algebra, position)[0]
    return [_from_degree(1, series) for series in position], _from_degree(3, value)


def _from_degree(lowest: int, series: Series) -> Polynomial:
    return {exponents: c for exponents, c in series.terms.items() if sum(exponents) >= lowest}


def _way_down(floor: list[Polynomial], part: "Leading") -> Path | None:
    return (
        None if part.falling is None else partial(_displacement, floor, part.falling, part.weights)
    )


def _displacement(floor: list[Polynomial], direction: Array, weights: Array, t: float) -> Array:
    z = direction * t**weights
    return np.array([sum(float(c) * np.prod(z**e) for e, c in terms.items()) for terms in floor])


# A form counts as definite only if it stays above this share of its terms' absolute sum.
_CLEARLY = 0.02


class Leading(NamedTuple):
    degrees: tuple[int, int]  # The lowest and highest ordinary degree among its terms.
    weights: Array  # The smallest is 1.
    rising: Array | None  # A direction d in which it is positive.
    falling: Array | None
    definite: bool


def leading_parts(polynomial: Polynomial, order: int) -> list[Leading]:
    """`polynomial` is a series without its constant, cut off above `order`."""
    size = len(next(iter(polynomial)))
    pure = [
        min((e[i] for e in polynomial if e[i] == sum(e)), default=order + 1) for i in range(size)
    ]
    parts = []
    for weights in dict.fromkeys(
        [(Fraction(1),) * size, tuple(Fraction(max(pure), d) for d in pure)]
    ):
        levels = {e: sum(w * k for w, k in zip(weights, e, strict=True)) for e in polynomial}
        if (lowest := min(levels.values())) <= order + Fraction(99, 100):  # Or cut terms may lead.
            form = {e: c for e, c in polynomial.items() if levels[e] == lowest}
            parts.append(_examine(form, np.array(weights, dtype=float)))
    return parts


def _examine(form: Polynomial, weights: Array) -> Leading:
    exponents = np.array(list(form))
    scale = Precise.of(Fraction(2) ** -int(largest(list(form.values()))))
    coefficients = floats([c * scale for c in form.values()])
    # Stretch each axis so that its pure power has coefficient ±1.
    stretch = np.ones(len(weights))
    anchored = np.zeros(len(weights), dtype=bool)
    for row, coefficient in zip(exponents, coefficients, strict=True):
        if row.max() == row.sum() and coefficient:
            stretch[row.argmax()] = abs(coefficient) ** (-1 / row.sum())
            anchored[row.argmax()] = True
    falling, lowest = _lowest(exponents, coefficients, stretch)
    rising, highest = _lowest(exponents, -coefficients, stretch)
    degrees = exponents.sum(axis=1)
    return Leading(
        (int(degrees.min()), int(degrees.max())),
        weights,
        rising if highest < -1e-9 else None,
        falling if lowest < -1e-9 else None,
        bool(anchored.all() and max(lowest, highest) > _CLEARLY),
    )


def _lowest(
    exponents: NDArray[np.int_], coefficients: Array, stretch: Array
) -> tuple[Array, float]:
    """A direction in which the form is low, and its least ratio to its terms' absolute sum."""
    size = len(stretch)

    def measure(directions: Array) -> tuple[Array, Array]:
        powers = directions[:, :, None] ** np.arange(exponents.max() + 1)
        terms = coefficients * powers[:, np.arange(size), exponents].prod(axis=2)
        total, bulk = terms.sum(axis=1), abs(terms).sum(axis=1)
        return total, np.divide(total, bulk, out=np.ones(len(total)), where=bulk > 0)

    def normalised(directions: Array) -> Array:
        result: Array = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        return result

    # Plain directions come first, so that (1, 1, 1) is what a symmetric loss reports.
    corners = itertools.islice(itertools.product((1.0, 0.0, -1.0), repeat=size), 243)
    plain = normalised(np.array([*np.eye(size), *-np.eye(size), *filter(any, corners)]))
    values, ratios = measure(plain)
    if ratios[best := np.flatnonzero(values <= values.min() + 1e-9 * abs(values.min()))[0]] < -1e-9:
        return plain[best], float(ratios[best])
    if size == 1 or (not (exponents % 2).any() and (coefficients > 0).all()):
        return plain[0], 1.0
    rng = np.random.default_rng(0)
    walkers = normalised(np.concatenate([plain[: 2 * size], rng.normal(size=(200, size))]))
    ratios = measure(walkers * stretch)[1]
    strides = np.full(len(walkers), 0.5)
    for _ in range(40 + 10 * size):
        trials = normalised(walkers + strides[:, None] * rng.normal(size=walkers.shape))
        found = measure(trials * stretch)[1]
        better = found < ratios
        walkers[better], ratios[better] = trials[better], found[better]
        strides = np.minimum(strides * np.where(better, 1.5, 0.9), 1)
        if ratios.min() < -_CLEARLY:
            break
    return normalised(walkers * stretch)[ratios.argmin()], float(ratios.min())
