"""Truncated Taylor series in several variables, with high-precision coefficients."""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from operator import add
from typing import Any

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.precise import ONE, ZERO, Precise, Scalars
from precond_cli.landscape.arithmetic.primitives import slope

Exponents = tuple[int, ...]  # Of a term: the power of each variable.
Polynomial = dict[Exponents, Precise]


class TooManyTerms(Exception):
    """The series have used up their budget."""


class SeriesAlgebra(Scalars):
    """Series in `variables` unknowns, without the terms above `order`."""

    def __init__(
        self, variables: int, order: int, budget: Budget, columns: Sequence[FloatArray] = ()
    ) -> None:
        super().__init__(columns)
        self.order = order
        self.budget = budget
        self.origin: Exponents = (0,) * variables  # The constant term's exponents.

    def lift(self, value: Precise) -> "Series":
        return Series(self, {self.origin: value})

    def unknown(self, index: int) -> "Series":
        exponents = list(self.origin)
        exponents[index] = 1
        return Series(self, {tuple(exponents): ONE})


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
                exponents = tuple(map(add, left, right))
                product = a * other.terms[right]
                terms[exponents] = terms[exponents] + product if exponents in terms else product
                products += 1
        self.algebra.budget.spend_precise(2 * products)  # Each is also added.
        return Series(self.algebra, terms)

    def __pow__(self, exponent: Fraction) -> "Series":
        """By the binomial series, which ends early for a whole exponent."""
        base = self.constant
        last = self.algebra.order
        if exponent.denominator == 1 and exponent > 0:
            last = min(last, int(exponent))
        coefficients = []
        binomial = Fraction(1)
        for k in range(last + 1):
            power = ONE if k == exponent else base ** (exponent - k)
            coefficients.append(Precise.of(binomial) * power)
            binomial *= Fraction(exponent - k, k + 1)
        return self._compose(coefficients)

    def apply(self, function: str) -> "Series":
        centre = self.constant
        return self._compose(_expansion(function, centre.raw, centre.error, self.algebra.order))

    def _compose(self, coefficients: Sequence[Precise]) -> "Series":
        """Σ cₖ·(self − constant)ᵏ"""
        offset = Series(self.algebra, self.terms | {self.algebra.origin: ZERO})
        total = self.algebra.lift(coefficients[0])
        power = self.algebra.lift(ONE)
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
    algebra = SeriesAlgebra(variables=1, order=order - 1, budget=Budget(float("inf")))
    rate = slope(algebra, function, algebra.lift(centre) + algebra.unknown(0))
    higher = (rate.terms.get((k,), ZERO) * Precise.of(Fraction(1, k + 1)) for k in range(order))
    [value] = _expansion(function, raw, error, 0)
    return (value, *higher)
