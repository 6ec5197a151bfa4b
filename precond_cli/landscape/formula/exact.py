"""Coordinates as a textbook gives them. Floats suggest a form, and high precision confirms it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from precond_cli.errors import InputError
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.graph import Program
from precond_cli.landscape.arithmetic.precise import Precise, Undefined, Vector, evaluate_precisely
from precond_cli.landscape.formula.parser import parse

_CLOSE = 2e-14  # A float this close to a form, for its size, suggests that form.
_LARGEST = 10**9
_LARGEST_SCALED_SQUARE = 1e7  # Larger ones are close to a whole number by chance.
_LARGEST_ROOT_FACTOR = 2000


@lru_cache(maxsize=4096)
def coordinate(value: str | float) -> Precise:
    """A number, or a formula without variables such as 1/3 or pi/2. Decimals are exact."""
    if isinstance(value, str):
        with suppress(InputError, Undefined):
            formula = parse(value)
            if not formula.variables:
                [number] = evaluate_precisely(Program(formula.graph, [formula.root]), [])
                if math.isfinite(float(number)):
                    return number
    elif math.isfinite(value):
        return Precise.of(Fraction(repr(float(value))))
    raise InputError(f"'{value}' is not a number")


def guessed_forms(place: tuple[float, ...]) -> tuple[str, ...] | None:
    """Forms that agree with these floats, and are still to be confirmed."""
    forms = []
    for value in place:
        form = _form(value)
        if form is None:
            return None
        forms.append(form)
    return tuple(forms)


def exact_forms(x: Vector) -> tuple[str, ...] | None:
    """Forms that agree with every digit that is known of x."""
    forms = guessed_forms(tuple(map(float, x)))
    if forms is None:
        return None
    differences = (coordinate(form) - value for form, value in zip(forms, x, strict=True))
    return None if any(differences) else forms


@lru_cache(maxsize=4096)
def _form(value: float) -> str | None:
    """The simplest form that agrees with this float."""
    is_in_range = value == 0 or 1 / _LARGEST < abs(value) < _LARGEST
    return next(_forms(value), None) if is_in_range else None


def _forms(value: float) -> Iterator[str]:
    """Each kind of form is undone, to see whether that leaves a simple fraction."""
    sign = "-" if value < 0 else ""
    size = abs(value)
    if (ratio := _fraction(size, max_denominator=10_000)) is not None:
        yield f"{sign}{ratio}"
    if ratio := _fraction(size**2, max_denominator=2000):
        yield sign + _root(ratio)
    if ratio := _fraction(size / math.pi, max_denominator=200):
        yield sign + _times(ratio, "pi")
    if ratio := _fraction(size**3, max_denominator=200):
        yield f"{sign}{_grouped(ratio)}^(1/3)"
    if ratio := _fraction(size**3 * math.pi, max_denominator=20):
        below = "pi" if ratio.denominator == 1 else f"({ratio.denominator}*pi)"
        yield f"{sign}({ratio.numerator}/{below})^(1/3)"
    if ratio := _fraction(math.log(size), max_denominator=12):
        yield sign + ("e" if ratio == 1 else f"e^{_grouped(ratio)}")
    if size < 10 and (ratio := _fraction(math.exp(size), max_denominator=30)):
        yield f"{sign}ln({ratio})"
    yield from _quadratic_roots(value)


def _quadratic_roots(value: float) -> Iterator[str]:
    """Forms m ± √r, with fractions m and r. The two roots have m as their middle."""
    middles = _middles()
    squares = (value - middles.floats) ** 2 * middles.scales
    is_whole = abs(squares - squares.round()) < 10 * _CLOSE * squares
    for i in np.flatnonzero(is_whole):
        if squares[i] < _LARGEST_SCALED_SQUARE:
            middle = middles.fractions[i]
            root = _root(Fraction(round(squares[i]), int(middles.scales[i])))
            yield f"{middle} {'+' if value > middle else '-'} {root}"


class _Middles(NamedTuple):
    fractions: list[Fraction]
    floats: FloatArray
    scales: FloatArray  # For each m, the factor that makes a usual r a whole number.


@cache
def _middles() -> _Middles:
    """The simple fractions from −12 to 12."""
    denominators = [*range(1, 11), 12]
    middles = sorted({Fraction(p, q) for q in denominators for p in range(-12 * q, 12 * q)})
    scales = np.array([(6 * middle.denominator) ** 2 for middle in middles])
    return _Middles(middles, np.array(middles, dtype=float), scales)


def _fraction(value: float, *, max_denominator: int) -> Fraction | None:
    near = Fraction(value).limit_denominator(max_denominator)
    is_close = abs(near - value) <= _CLOSE * abs(value)
    return near if is_close and abs(near.numerator) < _LARGEST else None


def _grouped(number: Fraction) -> str:
    return str(number) if number.denominator == 1 and number > 0 else f"({number})"


def _times(factor: Fraction, symbol: str) -> str:
    """As in 3*pi/4."""
    text = symbol
    if factor.numerator > 1:
        text = f"{factor.numerator}*{text}"
    if factor.denominator > 1:
        text = f"{text}/{factor.denominator}"
    return text


def _root(square: Fraction) -> str:
    """√(p/q) as √(pq)/q, with square factors taken out of the root."""
    inside = square.numerator * square.denominator
    outside = Fraction(1, square.denominator)
    for factor in range(min(math.isqrt(inside), _LARGEST_ROOT_FACTOR), 1, -1):
        if inside % factor**2 == 0:
            inside //= factor**2
            outside *= factor
    return _times(outside, f"sqrt({inside})")
