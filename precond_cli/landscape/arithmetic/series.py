"""Truncated Taylor series in several variables, with high-precision coefficients."""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from operator import add
from typing import Any

from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.arithmetic.precise import ONE, ZERO, Precise, Scalars
from precond_cli.landscape.arithmetic.primitives import slope
from precond_cli.landscape.budget import Budget

Exponents = tuple[int, ...]
Polynomial = dict[Exponents, Precise]


class TooManyTerms(Exception):
    """The series have used up their budget."""


class SeriesAlgebra(Scalars):
    """Series in `variables` unknowns, without the terms above `order`."""

    def __init__(
        self, variables: int, order: int, budget: Budget, columns: Sequence[Array] = ()
    ) -> None:
        super().__init__(columns)
        self.order, self.budget = order, budget
        self.origin: Exponents = (0,) * variables

    def lift(self, value: Precise) -> "Series":
        return Series(self, {self.origin: value})

    def unknown(self, index: int) -> "Series":
        return Series(self, {tuple(int(i == index) for i in range(len(self.origin))): ONE})


class Series:
    def __init__(self, algebra: SeriesAlgebra, terms: Polynomial) -> None:
        self.algebra = algebra
        self.terms = {exponents: c for exponents, c in terms.items() if c}

    @property
    def constant(self) -> Precise:
        return self.terms.get(self.algebra.origin, ZERO)

    def __add__(self, other: "Series") -> "Series":
        terms = dict(self.terms)
        for exponents, c in other.terms.items():
            terms[exponents] = terms[exponents] + c if exponents in terms else c
        return Series(self.algebra, terms)

    def __mul__(self, other: "Series") -> "Series":
        if self.algebra.budget.exhausted:
            raise TooManyTerms
        terms: Polynomial = {}
        by_degree = sorted((sum(e), e) for e in other.terms)
        products = 1
        for left, a in self.terms.items():
            room = self.algebra.order - sum(left)
            for degree, right in by_degree:
                if degree > room:
                    break
                exponents, product = tuple(map(add, left, right)), a * other.terms[right]
                terms[exponents] = terms[exponents] + product if exponents in terms else product
                products += 1
        self.algebra.budget.spend_precise(2 * products)
        return Series(self.algebra, terms)

    def __pow__(self, exponent: Fraction) -> "Series":
        base, order = self.constant, self.algebra.order
        whole = exponent.denominator == 1 and exponent > 0
        coefficients, binomial = [], Fraction(1)
        for k in range(min(order, int(exponent)) + 1 if whole else order + 1):
            coefficients.append(
                Precise.of(binomial) * (ONE if k == exponent else base ** (exponent - k))
            )
            binomial *= Fraction(exponent - k, k + 1)
        return self._compose(coefficients)

    def apply(self, function: str) -> "Series":
        centre = self.constant
        return self._compose(_expansion(function, centre.raw, centre.error, self.algebra.order))

    def _compose(self, coefficients: Sequence[Precise]) -> "Series":
        """Σ cₖ·(self − constant)ᵏ"""
        offset = Series(self.algebra, self.terms | {self.algebra.origin: ZERO})
        total, power = self.algebra.lift(coefficients[0]), self.algebra.lift(ONE)
        for coefficient in coefficients[1:]:
            power = power * offset
            total = total + self.algebra.lift(coefficient) * power
        return total


@lru_cache(maxsize=4096)
def _expansion(function: str, raw: Any, error: float, order: int) -> tuple[Precise, ...]:
    """A function's Taylor coefficients at a number, by integrating its slope's."""
    centre = Precise(raw, error)
    if order == 0:
        return (centre.apply(function),)
    algebra = SeriesAlgebra(1, order - 1, Budget(float("inf")))
    rate = slope(algebra, function, algebra.lift(centre) + algebra.unknown(0))
    higher = (rate.terms.get((k,), ZERO) * Precise.of(Fraction(1, k + 1)) for k in range(order))
    return (_expansion(function, raw, error, 0)[0], *higher)
