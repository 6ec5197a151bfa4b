"""The higher-order test at a singular Hessian.

The curved coordinates c are eliminated: ∇_c L(c(z), z) = 0 is solved as a series in the flat
ones z. What remains, L(c(z), z), is the loss along the valley's floor, and its lowest terms decide.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.elimination import Elimination
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.precise import ONE, ZERO, Matrix, Vector
from precond_cli.landscape.arithmetic.series import Polynomial, Series, SeriesAlgebra, TooManyTerms
from precond_cli.landscape.classify.forms import LeadingForm, leading_forms
from precond_cli.landscape.losses.formula_loss import FormulaLoss

_ORDERS = (3, 4, 6, 8, 12)
_SECONDS = 1.0

Curve = Callable[[float], FloatArray]  # From a small t > 0 to a displacement.


class Evidence(NamedTuple):
    """What the loss is known to do in the flat directions, arbitrarily close to the point."""

    terms: str = ""  # Which terms show it.
    rises: bool = False
    way_down: Curve | None = None
    definite: bool = False  # It has the same sign in all of them.


def higher_order(
    loss: FormulaLoss, x: Vector, hessian: Matrix, curved: list[int], sign: int, budget: Budget
) -> Evidence:
    """`sign` is that of the nonzero eigenvalues, or 0 without any."""
    evidence = Evidence()
    with budget.portion(_SECONDS) as allowance, suppress(TooManyTerms):
        for order in _ORDERS:
            floor, profile = _along_the_floor(loss, x, hessian, curved, order, allowance)
            for form in leading_forms(profile, order):
                evidence = Evidence(
                    terms=_in_words(form),
                    rises=evidence.rises or form.rising is not None,
                    way_down=evidence.way_down or _way_down(floor, form),
                    definite=form.definite,
                )
                rises = evidence.rises or sign > 0
                falls = evidence.way_down is not None or sign < 0
                if (rises and falls) or form.definite:
                    return evidence
    return evidence


def _in_words(form: LeadingForm) -> str:
    if form.highest_degree > form.lowest_degree:
        return f"the terms of order {form.lowest_degree} to {form.highest_degree}"
    return f"the terms of order {form.lowest_degree}"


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
    passes = order // 2 if curved else 0
    for reached in range(1, passes + 1):
        algebra.order = reached
        gradient = loss.slopes.residuals.run(algebra, position)
        for i, row in zip(curved, inverse, strict=True):
            for j, entry in zip(curved, row, strict=True):
                position[i] += algebra.lift(-entry) * gradient[j]
    algebra.order = order
    [value] = loss.value_program.run(algebra, position)
    floor = [_terms(series, least_degree=1) for series in position]
    return floor, _terms(value, least_degree=3)


def _terms(series: Series, *, least_degree: int) -> Polynomial:
    return {exponents: c for exponents, c in series.terms.items() if sum(exponents) >= least_degree}


def _way_down(floor: list[Polynomial], form: LeadingForm) -> Curve | None:
    if form.falling is None:
        return None
    return partial(_displacement, floor, form.falling, form.weights)


def _displacement(
    floor: list[Polynomial], direction: FloatArray, weights: FloatArray, t: float
) -> FloatArray:
    z = direction * t**weights
    return np.array([sum(float(c) * np.prod(z**e) for e, c in terms.items()) for terms in floor])
