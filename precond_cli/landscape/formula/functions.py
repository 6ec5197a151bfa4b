"""The functions that a formula may call, in terms of the graph's few primitives."""

import re
from collections.abc import Callable
from fractions import Fraction

from precond_cli.landscape.arithmetic.graph import Graph
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES, Shape

_HALF = Fraction(1, 2)
Unary = Callable[[Graph, int], int]
Binary = Callable[[Graph, int, int], int]


def raise_to(g: Graph, base: int, exponent: int) -> int:
    if base == g.apply("exp", g.one):
        return g.apply("exp", exponent)
    number = g.rational(exponent)
    if number is not None:
        return g.power(base, number)
    return g.apply("exp", g.multiply(exponent, g.apply("log", base)))


def _primitive(name: str) -> Unary:
    return lambda g, u: g.apply(name, u)


def _logarithm(g: Graph, u: int, base: int) -> int:
    return g.divide(g.apply("log", u), g.apply("log", base))


def _asinh(g: Graph, u: int) -> int:
    return g.apply("log", g.add(u, g.power(g.add(g.power(u, 2), g.one), _HALF)))


def _sign(g: Graph, u: int) -> int:
    return g.subtract(g.scale(2, g.apply("step", u)), g.one)


def real_power(g: Graph, u: int, exponent: Fraction) -> int:
    """For an exponent with an odd denominator, and u of either sign."""
    size = g.power(g.apply("abs", u), exponent)
    return g.multiply(_sign(g, u), size) if exponent.numerator % 2 else size


def _gelu(g: Graph, u: int) -> int:
    erf = g.apply("erf", g.multiply(u, g.power(g.constant(2), -_HALF)))
    return g.scale(_HALF, g.multiply(u, g.add(g.one, erf)))


UNARY: dict[str, Unary] = {
    **{name: _primitive(name) for name, f in PRIMITIVES.items() if f.shape is not Shape.JUMP},
    "sqrt": lambda g, u: g.power(u, _HALF),
    "cbrt": lambda g, u: real_power(g, u, Fraction(1, 3)),
    "square": lambda g, u: g.power(u, 2),
    "tan": lambda g, u: g.divide(g.apply("sin", u), g.apply("cos", u)),
    "cot": lambda g, u: g.divide(g.apply("cos", u), g.apply("sin", u)),
    "sec": lambda g, u: g.power(g.apply("cos", u), -1),
    "csc": lambda g, u: g.power(g.apply("sin", u), -1),
    "acos": lambda g, u: g.subtract(g.scale(_HALF, g.pi()), g.apply("asin", u)),
    "asinh": _asinh,
    "atanh": lambda g, u: g.scale(
        _HALF, g.subtract(g.apply("log", g.add(g.one, u)), g.apply("log", g.subtract(g.one, u)))
    ),
    "log2": lambda g, u: _logarithm(g, u, g.constant(2)),
    "log10": lambda g, u: _logarithm(g, u, g.constant(10)),
    "log1p": lambda g, u: g.apply("log", g.add(g.one, u)),
    "expm1": lambda g, u: g.subtract(g.apply("exp", u), g.one),
    "sign": _sign,
    "silu": lambda g, u: g.multiply(u, g.apply("sigmoid", u)),
    "gelu": _gelu,
}
BINARY: dict[str, Binary] = {
    "max": lambda g, a, b: g.add(b, g.apply("relu", g.subtract(a, b))),
    "min": lambda g, a, b: g.subtract(a, g.apply("relu", g.subtract(a, b))),
    "pow": raise_to,
    "log": _logarithm,
    "hypot": lambda g, a, b: g.power(g.add(g.power(a, 2), g.power(b, 2)), _HALF),
}
INVERSES = {name: f"a{name}" for name in ("sin", "cos", "tan", "sinh", "tanh")}
_ALIASES = {
    "ln": "log",
    "arctan": "atan",
    "arcsin": "asin",
    "arccos": "acos",
    "arcsinh": "asinh",
    "arctanh": "atanh",
    "logistic": "sigmoid",
    "expit": "sigmoid",
    "swish": "silu",
    "sgn": "sign",
    "fabs": "abs",
    "maximum": "max",
    "minimum": "min",
    "power": "pow",
}


def function_named(name: str) -> str | None:
    """The function that a name stands for, in any case: ReLU, Sin, ln, log_2."""
    name = re.sub("^log_(?:[0-9]+|e)$", "log", name)
    known = _ALIASES.get(name.lower(), name.lower())
    return known if known in UNARY or known in BINARY else None
