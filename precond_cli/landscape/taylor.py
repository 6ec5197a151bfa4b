"""The higher-order test at a singular Hessian.

The curved coordinates c are eliminated: ∇_c L(c(z), z) = 0 is solved as a series in the flat
ones z. What remains, L(c(z), z), is the loss along the valley's floor, and its lowest terms decide.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from precond_cli.landscape.budget import Budget
from precond_cli.landscape.elimination import Elimination
from precond_cli.landscape.floats import Array
from precond_cli.landscape.forms import Leading, leading_parts
from precond_cli.landscape.loss import FormulaLoss
from precond_cli.landscape.precise import ONE, ZERO, Matrix, Vector
from precond_cli.landscape.series import Polynomial, Series, SeriesAlgebra, TooManyTerms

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


def _way_down(floor: list[Polynomial], part: Leading) -> Path | None:
    return (
        None if part.falling is None else partial(_displacement, floor, part.falling, part.weights)
    )


def _displacement(floor: list[Polynomial], direction: Array, weights: Array, t: float) -> Array:
    z = direction * t**weights
    return np.array([sum(float(c) * np.prod(z**e) for e, c in terms.items()) for terms in floor])
