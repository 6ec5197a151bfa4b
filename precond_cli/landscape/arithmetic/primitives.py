"""The elementary functions, each described once. Every arithmetic reads what it needs from here.

A proof of completeness rests on these records, so none has a default for its shape.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from fractions import Fraction
from typing import Any, Generic, NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.graph import Algebra, T


class Shape(Enum):
    RISING = auto()
    RAMP = auto()  # Zero up to zero, and then rising.
    VALLEY = auto()  # Even, and rising with |u|.
    PEAK = auto()  # Even, and falling with |u|.
    WAVE = auto()  # Between ±1, with a period of 2π.
    JUMP = auto()  # From 0 to 1, at zero.


class Domain(Enum):
    ALL = -math.inf, math.inf
    POSITIVE = 0.0, math.inf
    UNIT = -1.0, 1.0


class Shorthand(Generic[T]):
    """An algebra, with the short names that slopes are written in: `t` in the table below."""

    def __init__(self, algebra: Algebra[T]) -> None:
        self._algebra = algebra
        self.of = algebra.apply
        self.product = algebra.multiply
        self.pi = algebra.pi

    def number(self, value: float) -> T:
        return self._algebra.constant(Fraction(value))

    def times(self, factor: float, a: T) -> T:
        return self.product(self.number(factor), a)

    def plus(self, term: float, a: T) -> T:
        return self._algebra.add(self.number(term), a)

    def power(self, a: T, exponent: float) -> T:
        return self._algebra.power(a, Fraction(exponent))


class Growth(Enum):
    """What bounds |f′(u)|, by which a number's error passes to f(u)."""

    VALUE = auto()  # |f(u)|
    VALUE_OR_ONE = auto()
    RECIPROCAL = auto()  # 1/|u|
    VANISHING = auto()  # exp(−|u|)


class Primitive(NamedTuple):
    shape: Shape
    numpy: Callable[[Any], Any]
    mpmath: Callable[[Any, Any], Any]  # From mpmath's context and a number.
    # f′(u). Saturating functions go through sech, because 1 − tanh² cancels to a false zero.
    slope: Callable[[Shorthand[Any], Any], Any]
    growth: Growth = Growth.VALUE_OR_ONE
    domain: Domain = Domain.ALL
    between: tuple[float, float] = (-math.inf, math.inf)  # Bounds that it never reaches.
    has_kink: bool = False  # At zero. It is linear on each side, so floats compute it exactly.
    crest: float = 0  # Where a wave is highest, in turns.

    @property
    def is_exponential(self) -> bool:
        """Whether it grows, or nears its bound, as fast as exp does."""
        is_slow = self.shape is Shape.WAVE or self.has_kink or self.domain is not Domain.ALL
        return not is_slow and self.numpy is not np.arctan


_POSITIVE = 0, math.inf

PRIMITIVES = {
    "sin": Primitive(
        Shape.WAVE, np.sin, lambda mp, u: mp.sin(u), lambda t, u: t.of("cos", u), crest=0.25
    ),
    "cos": Primitive(
        Shape.WAVE, np.cos, lambda mp, u: mp.cos(u), lambda t, u: t.times(-1, t.of("sin", u))
    ),
    "exp": Primitive(
        Shape.RISING,
        np.exp,
        lambda mp, u: mp.exp(u),
        lambda t, u: t.of("exp", u),
        Growth.VALUE,
        between=_POSITIVE,
    ),
    "log": Primitive(
        Shape.RISING,
        np.log,
        lambda mp, u: mp.log(u),
        lambda t, u: t.power(u, -1),
        Growth.RECIPROCAL,
        Domain.POSITIVE,
    ),
    "sinh": Primitive(
        Shape.RISING, np.sinh, lambda mp, u: mp.sinh(u), lambda t, u: t.of("cosh", u)
    ),
    "cosh": Primitive(
        Shape.VALLEY,
        np.cosh,
        lambda mp, u: mp.cosh(u),
        lambda t, u: t.of("sinh", u),
        between=_POSITIVE,
    ),
    "tanh": Primitive(
        Shape.RISING,
        np.tanh,
        lambda mp, u: mp.tanh(u),
        lambda t, u: t.power(t.of("sech", u), 2),
        Growth.VANISHING,
        between=(-1, 1),
    ),
    "sech": Primitive(
        Shape.PEAK,
        lambda u: 2 * np.exp(-abs(u)) / (1 + np.exp(-2 * abs(u))),
        lambda mp, u: mp.sech(u),
        lambda t, u: t.times(-1, t.product(t.of("sech", u), t.of("tanh", u))),
        Growth.VALUE,
        between=_POSITIVE,
    ),
    "sigmoid": Primitive(
        Shape.RISING,
        lambda u: np.exp(np.minimum(u, 0)) / (1 + np.exp(-abs(u))),
        lambda mp, u: 1 / (1 + mp.exp(-u)),
        lambda t, u: t.times(0.25, t.power(t.of("sech", t.times(0.5, u)), 2)),
        Growth.VANISHING,
        between=(0, 1),
    ),
    "softplus": Primitive(
        Shape.RISING,
        lambda u: np.logaddexp(0, u),
        lambda mp, u: max(u, 0) + mp.log1p(mp.exp(-abs(u))),
        lambda t, u: t.of("sigmoid", u),
        Growth.VALUE,
        between=_POSITIVE,
    ),
    "atan": Primitive(
        Shape.RISING,
        np.arctan,
        lambda mp, u: mp.atan(u),
        lambda t, u: t.power(t.plus(1, t.power(u, 2)), -1),
    ),
    "asin": Primitive(
        Shape.RISING,
        np.arcsin,
        lambda mp, u: mp.asin(u),
        lambda t, u: t.power(t.plus(1, t.times(-1, t.power(u, 2))), -0.5),
        domain=Domain.UNIT,
    ),
    "erf": Primitive(
        Shape.RISING,
        np.vectorize(math.erf, otypes=[float]),
        lambda mp, u: mp.erf(u),
        lambda t, u: t.times(
            2, t.product(t.power(t.pi(), -0.5), t.of("exp", t.times(-1, t.power(u, 2))))
        ),
        Growth.VANISHING,
        between=(-1, 1),
    ),
    "abs": Primitive(
        Shape.VALLEY,
        np.abs,
        lambda mp, u: abs(u),
        lambda t, u: t.plus(-1, t.times(2, t.of("step", u))),
        has_kink=True,
    ),
    "relu": Primitive(
        Shape.RAMP,
        lambda u: np.maximum(u, 0),
        lambda mp, u: max(u, mp.zero),
        lambda t, u: t.of("step", u),
        has_kink=True,
    ),
    "step": Primitive(
        Shape.JUMP,
        lambda u: np.heaviside(u, 0.5),
        lambda mp, u: (1 + mp.sign(u)) / 2,
        lambda t, u: t.number(0),
        has_kink=True,
    ),
}


def slope(algebra: Algebra[T], function: str, u: T) -> T:
    """The function's derivative at u."""
    derivative: T = PRIMITIVES[function].slope(Shorthand(algebra), u)
    return derivative
