"""Coordinates as a textbook gives them. Floats suggest a form, and high precision confirms it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache

import numpy as np

from precond_cli.errors import InputError
from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.arithmetic.precise import Precise, Undefined, Vector, compute
from precond_cli.landscape.formula.graph import Program
from precond_cli.landscape.formula.parser import parse

_CLOSE = 2e-14
_LARGEST = 10**9


@lru_cache(maxsize=4096)
def coordinate(value: str | float) -> Precise:
    """A number, or a formula without variables such as 1/3 or pi/2. Decimals are exact."""
    if not isinstance(value, str):
        if math.isfinite(value):
            return Precise.of(Fraction(repr(float(value))))
    else:
        with suppress(InputError, Undefined):
            formula = parse(value)
            if not formula.variables:
                (number,) = compute(Program(formula.graph, [formula.root]), [])
                if math.isfinite(float(number)):
                    return number
    raise InputError(f"'{value}' is not a number")


def guessed(place: tuple[float, ...]) -> tuple[str, ...] | None:
    """Forms that agree with these floats, and are still to be confirmed."""
    forms = []
    for value in place:
        if (form := _form(value)) is None:
            return None
        forms.append(form)
    return tuple(forms)


def spelled(x: Vector) -> tuple[str, ...] | None:
    """Forms that agree with every digit that is known of x."""
    forms = guessed(tuple(map(float, x)))
    differs = forms and any(coordinate(form) - v for form, v in zip(forms, x, strict=True))
    return None if differs else forms


@lru_cache(maxsize=4096)
def _form(value: float) -> str | None:
    is_in_range = not value or 1 / _LARGEST < abs(value) < _LARGEST
    return next(_forms(value), None) if is_in_range else None


def _forms(value: float) -> Iterator[str]:
    sign, size = "-" * (value < 0), abs(value)
    if (ratio := _fraction(size, 10_000)) is not None:
        yield f"{sign}{ratio}"
    if ratio := _fraction(size**2, 2000):
        yield sign + _root(ratio)
    if ratio := _fraction(size / math.pi, 200):
        yield sign + _times(ratio, "pi")
    if ratio := _fraction(size**3, 200):
        yield f"{sign}{_grouped(ratio)}^(1/3)"
    if ratio := _fraction(size**3 * math.pi, 20):
        below = "pi" if ratio.denominator == 1 else f"({ratio.denominator}*pi)"
        yield f"{sign}({ratio.numerator}/{below})^(1/3)"
    if ratio := _fraction(math.log(size), 12):
        yield sign + ("e" if ratio == 1 else f"e^{_grouped(ratio)}")
    if size < 10 and (ratio := _fraction(math.exp(size), 30)):
        yield f"{sign}ln({ratio})"
    # The roots of a quadratic: a fraction, and a square root to either side.
    middles, places, scales = _middles()
    squares = (value - places) ** 2 * scales
    for i in np.flatnonzero(abs(squares - squares.round()) < 10 * _CLOSE * squares):
        if squares[i] < 1e7:
            root = _root(Fraction(round(squares[i]), int(scales[i])))
            yield f"{middles[i]} {'+' if value > middles[i] else '-'} {root}"


@cache
def _middles() -> tuple[list[Fraction], Array, Array]:
    """Also as floats, and with the factors that would make their squared distances whole."""
    middles = sorted({Fraction(p, q) for q in (*range(1, 11), 12) for p in range(-12 * q, 12 * q)})
    scales = np.array([middle.denominator**2 * 36 for middle in middles])
    return middles, np.array(middles, dtype=float), scales


def _fraction(value: float, most: int) -> Fraction | None:
    near = Fraction(value).limit_denominator(most)
    is_close = abs(near - value) <= _CLOSE * abs(value)
    return near if is_close and abs(near.numerator) < _LARGEST else None


def _grouped(number: Fraction) -> str:
    return str(number) if number.denominator == 1 and number > 0 else f"({number})"


def _times(factor: Fraction, symbol: str) -> str:
    above, below = factor.as_integer_ratio()
    return f"{above}*" * (above > 1) + symbol + f"/{below}" * (below > 1)


def _root(square: Fraction) -> str:
    inside, outside = square.numerator * square.denominator, Fraction(1, square.denominator)
    for factor in range(min(math.isqrt(inside), 2000), 1, -1):
        if inside % factor**2 == 0:
            inside, outside = inside // factor**2, outside * factor
    return _times(outside, f"sqrt({inside})")
