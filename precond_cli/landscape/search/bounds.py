"""Proofs that a loss has no critical point beyond some distance, however far.

Polynomial equations are reduced to one in a single variable, whose roots have a known bound.
Any others are tried over intervals that reach to infinity.
"""

import itertools
import math
import operator
from collections import defaultdict
from contextlib import suppress
from fractions import Fraction
from typing import NoReturn

import numpy as np

from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.intervals import Interval
from precond_cli.landscape.losses.formula_loss import FormulaLoss

ExactPolynomial = dict[tuple[int, ...], Fraction]  # From a term's powers to its coefficient.

_MAX_PRODUCTS = 20_000
_MAX_BITS = 4000
_MAX_ELIMINATED = 12  # Variables.
_MAX_GRIDDED = 3  # Variables, for cutting each unbounded side into pieces.
_MAX_LOG = 700  # exp overflows soon after.


class _OutOfReach(Exception):
    """The equations are no polynomials, or too large ones."""


class _Polynomials:
    """An algebra with exact coefficients."""

    def __init__(self, variables: int) -> None:
        self._origin = (0,) * variables  # The constant term's powers.
        self._products = 0

    def monomial(self, variable: int, power: int) -> ExactPolynomial:
        powers = list(self._origin)
        powers[variable] = power
        return {tuple(powers): Fraction(1)}

    def constant(self, value: Fraction) -> ExactPolynomial:
        return {self._origin: value} if value else {}

    def add(self, a: ExactPolynomial, b: ExactPolynomial) -> ExactPolynomial:
        total = a | {powers: a.get(powers, 0) + c for powers, c in b.items()}
        return _without_zeros(total)

    def multiply(self, a: ExactPolynomial, b: ExactPolynomial) -> ExactPolynomial:
        self._products += len(a) * len(b)
        bits = (c.numerator.bit_length() + c.denominator.bit_length() for c in a.values())
        if self._products > _MAX_PRODUCTS or max(bits, default=0) > _MAX_BITS:
            raise _OutOfReach
        product: ExactPolynomial = defaultdict(Fraction)
        for (left, p), (right, q) in itertools.product(a.items(), b.items()):
            product[tuple(map(operator.add, left, right))] += p * q
        return _without_zeros(product)

    def power(self, a: ExactPolynomial, exponent: Fraction) -> ExactPolynomial:
        if exponent.denominator != 1 or exponent < 0:
            raise _OutOfReach
        result = a
        for _ in range(int(exponent) - 1):
            result = self.multiply(result, a)
        return result

    def _refuse(self, *operands: object) -> NoReturn:
        raise _OutOfReach

    pi = column = apply = mean = _refuse

    def without(self, equations: list[ExactPolynomial], v: int) -> list[ExactPolynomial]:
        """Equations without variable v, which hold wherever these do: Euclid's algorithm."""
        while True:
            nonzero = [p for p in equations if p]
            nonzero.sort(key=lambda p: (_degree(p, v), len(p)))
            without_v = [p for p in nonzero if _degree(p, v) == 0]
            with_v = nonzero[len(without_v) :]
            if len(with_v) < 2:
                return without_v
            divisor, *others = with_v
            equations = [*without_v, divisor, *(self._remainder(p, divisor, v) for p in others)]

    def _remainder(self, p: ExactPolynomial, divisor: ExactPolynomial, v: int) -> ExactPolynomial:
        """A multiple of p less a multiple of the divisor, of a lower degree in v than that."""
        while (excess := _degree(p, v) - _degree(divisor, v)) >= 0:
            minus_lead = {powers: -c for powers, c in _leading(p, v).items()}
            shifted = self.multiply(self.multiply(minus_lead, self.monomial(v, excess)), divisor)
            p = self.add(self.multiply(p, _leading(divisor, v)), shifted)
        first = next(iter(p.values()), 1)  # Dividing by a coefficient keeps them all short.
        return {powers: c / first for powers, c in p.items()}


def _without_zeros(p: ExactPolynomial) -> ExactPolynomial:
    return {powers: c for powers, c in p.items() if c}


def _degree(p: ExactPolynomial, v: int) -> int:
    return max((powers[v] for powers in p), default=0)


def _leading(p: ExactPolynomial, v: int) -> ExactPolynomial:
    """What multiplies the highest power of v."""
    top = _degree(p, v)
    return {(*powers[:v], 0, *powers[v + 1 :]): c for powers, c in p.items() if powers[v] == top}


def _root_bound(p: ExactPolynomial, v: int) -> float:
    """Fujiwara's, for a polynomial in v alone: twice the largest |cₖ/cₙ|^(1/(n − k))."""
    log_sizes = {powers[v]: _log_size(c) for powers, c in p.items()}
    degree = max(log_sizes)
    lead = log_sizes.pop(degree)
    logs = [(size - lead) / (degree - power) for power, size in log_sizes.items()]
    log_bound = max(logs, default=-math.inf)
    return 2.001 * math.exp(min(log_bound, _MAX_LOG))  # A little over 2, for rounding.


def _log_size(number: Fraction) -> float:
    return math.log(abs(number.numerator)) - math.log(number.denominator)


def algebraic_bounds(loss: FormulaLoss) -> FloatArray:
    """For each variable, the most that its size is at any critical point. Infinite if unknown."""
    n = len(loss.variables)
    bounds = np.full(n, np.inf)
    if n > _MAX_ELIMINATED:
        return bounds
    algebra = _Polynomials(n)
    variables = [algebra.monomial(i, power=1) for i in range(n)]
    with suppress(_OutOfReach):
        system = loss.stationary.residuals.run(algebra, variables)
        for kept in range(n):
            equations = [p for p in system if p]
            for other in set(range(n)) - {kept}:
                equations = algebra.without(equations, other)
            bounds[kept] = min((_root_bound(p, kept) for p in equations), default=np.inf)
    return bounds


def none_beyond(loss: FormulaLoss, reach: float, bounds: FloatArray) -> bool:
    """Whether it is proven that no coordinate of a critical point is larger than `reach`."""
    sides = [_pieces(bound, reach, variables=len(bounds)) for bound in bounds]
    outside = [(-np.inf, -reach), (reach, np.inf)]
    for v in np.flatnonzero(bounds > reach):
        # Boxes that cover every place where variable v is beyond the reach.
        ranges = np.array(list(itertools.product(*sides[:v], outside, *sides[v + 1 :])))
        boxes = Interval(low=ranges[:, :, 0], high=ranges[:, :, 1])
        if (loss.stationary.may_vanish(boxes) & ~loss.domain(boxes).undefined).any():
            return False
    return True


def _pieces(bound: float, reach: float, *, variables: int) -> list[tuple[float, float]]:
    """One variable's range. Intervals prove more on an endless one if it is cut up."""
    if bound < np.inf or variables > _MAX_GRIDDED:
        return [(-bound, bound)]
    return list(itertools.pairwise([-np.inf, -reach, -1, -1e-3, 1e-3, 1, reach, np.inf]))
