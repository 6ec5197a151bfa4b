"""The terms of a series that lead near the origin, and the signs that they take.

With weights w, put zᵢ = dᵢ·t^wᵢ. As t shrinks, the terms of the lowest weighted degree, a form,
decide the sign, wherever they do not cancel. Equal weights give the lowest Taylor form; weights
from the pure powers make x⁴ + y⁶ one form.

A form is judged in a direction d by its ratio there: its value over the sum of its terms' sizes.
"""

import itertools
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.precise import Precise, floats, top_exponent
from precond_cli.landscape.arithmetic.series import Polynomial

_CLEARLY = 0.02  # A form counts as definite only if its ratio stays above this.
_ROUNDING = 1e-9  # A ratio this small may be zero.
_MAX_CORNERS = 3**5
_RANDOM_WALKERS = 200


class LeadingForm(NamedTuple):
    lowest_degree: int  # Among its terms, without weights.
    highest_degree: int
    weights: FloatArray  # The smallest is 1.
    rising: FloatArray | None  # A direction d in which it is positive.
    falling: FloatArray | None
    definite: bool


def leading_forms(polynomial: Polynomial, order: int) -> list[LeadingForm]:
    """`polynomial` is a series without its constant, cut off above `order`."""
    if not polynomial:
        return []
    forms = []
    for weights in _weightings(polynomial, order):
        degrees = {e: sum(w * k for w, k in zip(weights, e, strict=True)) for e in polynomial}
        lowest = min(degrees.values())
        # The terms that were cut off have a weighted degree of order + 1 or more, and could lead.
        if lowest <= order + Fraction(99, 100):
            form = {e: c for e, c in polynomial.items() if degrees[e] == lowest}
            forms.append(_examine(form, np.array(weights, dtype=float)))
    return forms


def _weightings(polynomial: Polynomial, order: int) -> list[list[Fraction]]:
    """Equal weights, and those that give each variable's lowest pure power the same degree."""
    size = len(next(iter(polynomial)))
    pure_degrees = [
        min((e[i] for e in polynomial if e[i] == sum(e)), default=order + 1) for i in range(size)
    ]
    equal = [Fraction(1)] * size
    balanced = [Fraction(max(pure_degrees), degree) for degree in pure_degrees]
    return [equal] if balanced == equal else [equal, balanced]


def _examine(form: Polynomial, weights: FloatArray) -> LeadingForm:
    exponents = np.array(list(form))  # (terms, variables)
    into_range = Precise.of(Fraction(2) ** -int(top_exponent(list(form.values()))))
    coefficients = floats([c * into_range for c in form.values()])
    # Stretch each axis so that its pure power has coefficient ±1.
    stretch = np.ones(len(weights))
    has_pure_power = np.zeros(len(weights), dtype=bool)
    for powers, coefficient in zip(exponents, coefficients, strict=True):
        if powers.max() == powers.sum() and coefficient:
            stretch[powers.argmax()] = abs(coefficient) ** (-1 / powers.sum())
            has_pure_power[powers.argmax()] = True
    falling, least_ratio = _lowest(_FloatForm(exponents, coefficients), stretch)
    rising, least_of_negative = _lowest(_FloatForm(exponents, -coefficients), stretch)
    degrees = exponents.sum(axis=1)
    return LeadingForm(
        lowest_degree=int(degrees.min()),
        highest_degree=int(degrees.max()),
        weights=weights,
        rising=rising if least_of_negative < -_ROUNDING else None,
        falling=falling if least_ratio < -_ROUNDING else None,
        definite=bool(has_pure_power.all() and max(least_ratio, least_of_negative) > _CLEARLY),
    )


class _FloatForm(NamedTuple):
    exponents: NDArray[np.int_]  # (terms, variables)
    coefficients: FloatArray

    def values_and_ratios(self, directions: FloatArray) -> tuple[FloatArray, FloatArray]:
        variables = np.arange(directions.shape[1])
        powers = directions[:, :, None] ** np.arange(self.exponents.max() + 1)
        terms = self.coefficients * powers[:, variables, self.exponents].prod(axis=2)
        values = terms.sum(axis=1)
        sizes = abs(terms).sum(axis=1)
        return values, np.divide(values, sizes, out=np.ones(len(values)), where=sizes > 0)


def _lowest(form: _FloatForm, stretch: FloatArray) -> tuple[FloatArray, float]:
    """A direction in which the form is low, and the least ratio that was found."""
    size = len(stretch)
    # Plain directions come first, so that (1, 1, 1) is what a symmetric loss reports.
    axes = [*np.eye(size), *-np.eye(size)]
    corners = itertools.islice(itertools.product((1.0, 0.0, -1.0), repeat=size), _MAX_CORNERS)
    plain = _normalised(np.array([*axes, *(corner for corner in corners if any(corner))]))
    values, ratios = form.values_and_ratios(plain)
    is_lowest = values <= values.min() + _ROUNDING * abs(values.min())
    best = np.flatnonzero(is_lowest)[0]
    if ratios[best] < -_ROUNDING:
        return plain[best], float(ratios[best])
    is_sum_of_squares = (form.exponents % 2 == 0).all() and (form.coefficients > 0).all()
    if size == 1 or is_sum_of_squares:
        return plain[0], 1.0
    return _walk_down(form, plain[: len(axes)], stretch)


def _walk_down(
    form: _FloatForm, starts: FloatArray, stretch: FloatArray
) -> tuple[FloatArray, float]:
    """The same by random walks on the sphere, from these starts and from random ones."""
    size = len(stretch)
    rng = np.random.default_rng(0)
    walkers = _normalised(np.concatenate([starts, rng.normal(size=(_RANDOM_WALKERS, size))]))
    _, ratios = form.values_and_ratios(walkers * stretch)
    strides = np.full(len(walkers), 0.5)
    for _ in range(40 + 10 * size):
        trials = _normalised(walkers + strides[:, None] * rng.normal(size=walkers.shape))
        _, new_ratios = form.values_and_ratios(trials * stretch)
        better = new_ratios < ratios
        walkers[better] = trials[better]
        ratios[better] = new_ratios[better]
        strides = np.minimum(strides * np.where(better, 1.5, 0.9), 1)
        if ratios.min() < -_CLEARLY:
            break
    return _normalised(walkers * stretch)[ratios.argmin()], float(ratios.min())


def _normalised(directions: FloatArray) -> FloatArray:
    result: FloatArray = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    return result
