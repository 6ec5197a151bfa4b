"""The signs that the leading part of a polynomial takes near the origin.

With weights w, put zᵢ = dᵢ·t^wᵢ. As t shrinks, the terms of the lowest weighted degree decide the
sign, wherever they do not cancel. Equal weights give the lowest Taylor form; weights from the
pure powers make x⁴ + y⁶ one form.
"""

import itertools
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.landscape.floats import Array
from precond_cli.landscape.precise import Precise, floats, largest
from precond_cli.landscape.series import Polynomial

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
