"""Proofs that a loss has no critical point beyond some distance, however far.

Polynomial equations are reduced to one in a single variable, whose roots have a known bound.
Any others are tried over intervals that reach to infinity.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import NoReturn

import numpy as np

from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.arithmetic.intervals import Interval, enclose
from precond_cli.landscape.losses.loss import FormulaLoss

Polynomial = dict[tuple[int, ...], Fraction]

_MAX_PRODUCTS = 20_000
_MAX_BITS = 4000
_MAX_ELIMINATED = 12
_MAX_GRIDDED = 3


class _OutOfReach(Exception):
    """The equations are no polynomials, or too large ones."""


class _Polynomials:
    """An algebra with exact coefficients."""

    def __init__(self, variables: int) -> None:
        self._origin, self._products = (0,) * variables, 0

    def monomial(self, variable: int, power: int) -> Polynomial:
        return {tuple(power * (i == variable) for i in range(len(self._origin))): Fraction(1)}

    def constant(self, value: Fraction) -> Polynomial:
        return {self._origin: value} if value else {}

    def add(self, a: Polynomial, b: Polynomial) -> Polynomial:
        total = a | {powers: a.get(powers, 0) + c for powers, c in b.items()}
        return {powers: c for powers, c in total.items() if c}

    def multiply(self, a: Polynomial, b: Polynomial) -> Polynomial:
        self._products += len(a) * len(b)
        sizes = (sum(map(int.bit_length, c.as_integer_ratio())) for c in a.values())
        if self._products > _MAX_PRODUCTS or max(sizes, default=0) > _MAX_BITS:
            raise _OutOfReach
        product: Polynomial = defaultdict(Fraction)
        for (left, p), (right, q) in itertools.product(a.items(), b.items()):
            product[tuple(map(sum, zip(left, right, strict=True)))] += p * q
        return self.add(product, {})

    def power(self, a: Polynomial, exponent: Fraction) -> Polynomial:
        if exponent.denominator != 1 or exponent < 0:
            raise _OutOfReach
        result = a
        for _ in range(int(exponent) - 1):
            result = self.multiply(result, a)
        return result

    def _refuse(self, *operands: object) -> NoReturn:
        raise _OutOfReach

    pi = column = apply = mean = _refuse

    def without(self, equations: list[Polynomial], v: int) -> list[Polynomial]:
        """Equations without variable v, which hold wherever these do: Euclid's algorithm."""
        while True:
            equations = sorted(filter(None, equations), key=lambda p: (_degree(p, v), len(p)))
            free = [p for p in equations if not _degree(p, v)]
            if len(equations) - len(free) < 2:
                return free
            divisor, *others = equations[len(free) :]
            equations = [*free, divisor, *(self._remainder(p, divisor, v) for p in others)]

    def _remainder(self, p: Polynomial, divisor: Polynomial, v: int) -> Polynomial:
        while (excess := _degree(p, v) - _degree(divisor, v)) >= 0:
            lead = {powers: -c for powers, c in _leading(p, v).items()}
            shifted = self.multiply(self.multiply(lead, self.monomial(v, excess)), divisor)
            p = self.add(self.multiply(p, _leading(divisor, v)), shifted)
        first = next(iter(p.values()), 1)
        return {powers: c / first for powers, c in p.items()}


def _degree(p: Polynomial, v: int) -> int:
    return max((powers[v] for powers in p), default=0)


def _leading(p: Polynomial, v: int) -> Polynomial:
    top = _degree(p, v)
    return {(*powers[:v], 0, *powers[v + 1 :]): c for powers, c in p.items() if powers[v] == top}


def _root_bound(p: Polynomial, v: int) -> float:
    """Fujiwara's, for a polynomial in v alone."""
    (top, lead), *rest = sorted(((e[v], _log_size(c)) for e, c in p.items()), reverse=True)
    largest = max(((size - lead) / (top - power) for power, size in rest), default=-math.inf)
    return 2.001 * math.exp(min(largest, 700))


def _log_size(number: Fraction) -> float:
    return math.log(abs(number.numerator)) - math.log(number.denominator)


def algebraic_bounds(loss: FormulaLoss) -> Array:
    """For each variable, the most that its size is at any critical point. Infinite if unknown."""
    n = len(loss.variables)
    bounds, algebra = np.full(n, np.inf), _Polynomials(n)
    if n > _MAX_ELIMINATED:
        return bounds
    with suppress(_OutOfReach):
        system = loss.stationary.residuals.run(algebra, [algebra.monomial(i, 1) for i in range(n)])
        for kept in range(n):
            equations = list(filter(None, system))
            for other in set(range(n)) - {kept}:
                equations = algebra.without(equations, other)
            bounds[kept] = min((_root_bound(p, kept) for p in equations), default=np.inf)
    return bounds


def none_beyond(loss: FormulaLoss, reach: float, bounds: Array) -> bool:
    """Whether it is proven that no coordinate of a critical point is larger than `reach`."""
    n = len(loss.variables)
    cuts = [-np.inf, -reach, -1, -1e-3, 1e-3, 1, reach, np.inf]
    for v in np.flatnonzero(bounds > reach):
        sides: list[Sequence[tuple[float, float]]] = [
            [(-bound, bound)]
            if bound < np.inf or n > _MAX_GRIDDED
            else list(itertools.pairwise(cuts))
            for bound in bounds
        ]
        sides[v] = [(-np.inf, -reach), (reach, np.inf)]
        boxes = Interval(*np.array(list(itertools.product(*sides))).transpose(2, 0, 1))
        possible = enclose(loss.stationary.residuals, boxes, loss.columns).holds_zero().all(axis=1)
        if (possible & ~loss.domain(boxes)[1]).any():
            return False
    return True
