"""Simpler equations with the same solutions as gradient = 0.

Each component is factored as far as its shape shows. Factors that cannot vanish are dropped, and
repeated ones are kept once: 8(x − 1)⁷ becomes x − 1, and (1 − 2x²)·exp(−x²) becomes 1 − 2x². That
turns many multiple roots into simple ones, and removes tails, saturation and poles.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from precond_cli.landscape.graph import Graph

# Each function stays strictly between these.
_NEVER_REACHED = {
    **dict.fromkeys(("exp", "sech", "cosh", "softplus"), (0, math.inf)),
    **dict.fromkeys(("tanh", "erf"), (-1, 1)),
    "sigmoid": (0, 1),
}
# Past these, expanded products cost more, and enclose worse, than they gain.
_MAX_FACTORS = 24
_MAX_DENOMINATORS = 3


class _Product(NamedTuple):
    coefficient: Fraction | int
    powers: dict[int, Fraction | int]


def essential(graph: Graph, outputs: Sequence[int]) -> list[int]:
    """For each output, a node that vanishes exactly where it does, wherever it is defined."""
    products: dict[int, _Product] = {}
    for index in graph.below(outputs):
        operands = [products[a] for a in graph.nodes[index].operands]
        product = _factor(graph, index, operands)
        products[index] = product if len(product.powers) <= _MAX_FACTORS else _atom(index)
    reduced = []
    for coefficient, powers in (products[output] for output in outputs):
        vanishing = [a for a, power in powers.items() if power > 0 and not _never_zero(graph, a)]
        reduced.append(_build(graph, _Product(int(coefficient != 0), dict.fromkeys(vanishing, 1))))
    return reduced


def _atom(index: int) -> _Product:
    return _Product(1, {index: 1})


def _never_zero(graph: Graph, index: int) -> bool:
    """Such as exp(u), or 1 − tanh(u), which floats and intervals round to zero."""
    op, operands, _ = graph.nodes[index]
    shift: Fraction | int = 0
    for first, second in (operands, operands[::-1]) if op == "add" else ():
        if (number := graph.rational(first)) is not None:
            shift, index = number, second
    factor, index = graph.coefficient(index)
    op, _, function = graph.nodes[index]
    if op != "apply" or function not in _NEVER_REACHED:
        return op == "pi" and not shift
    low, high = _NEVER_REACHED[function]
    return not low < Fraction(-shift) / factor < high


def _build(graph: Graph, product: _Product) -> int:
    result = graph.constant(product.coefficient)
    for base, power in sorted(product.powers.items()):
        result = graph.multiply(result, graph.power(base, power))
    return result


def _times(a: _Product, powers: dict[int, Fraction | int], sign: int = 1) -> _Product:
    merged = dict(a.powers)
    for base, power in powers.items():
        merged[base] = merged.get(base, 0) + sign * power
    return _Product(a.coefficient, {base: power for base, power in merged.items() if power})


def _factor(graph: Graph, index: int, operands: list[_Product]) -> _Product:
    op, inner, detail = graph.nodes[index]
    if op == "constant":
        return _Product(detail, {})
    if op == "multiply":
        a, b = operands
        return _times(_Product(a.coefficient * b.coefficient, a.powers), b.powers)
    if op == "power":
        coefficient, powers = operands[0]
        if detail.denominator != 1 or not coefficient or abs(detail) > 64:
            return _Product(1, {inner[0]: detail})
        raised = {base: power * detail for base, power in powers.items()}
        return _Product(Fraction(coefficient) ** int(detail), raised)
    if op == "add":
        return _factor_sum(graph, *operands) or _atom(index)
    if op == "mean":
        shared = {a: power for a, power in operands[0].powers.items() if not graph.per_row[a]}
        rest = graph.mean(_build(graph, _times(operands[0], shared, -1)))
        return _times(_Product(1, shared), {rest: 1})
    return _atom(index)


def _factor_sum(graph: Graph, a: _Product, b: _Product) -> _Product | None:
    lowest = {
        base: min(a.powers.get(base, 0), b.powers.get(base, 0)) for base in a.powers | b.powers
    }
    common = {base: power for base, power in lowest.items() if power}
    if sum(power < 0 for power in common.values()) > _MAX_DENOMINATORS:
        return None
    rest = graph.add(_build(graph, _times(a, common, -1)), _build(graph, _times(b, common, -1)))
    if (number := graph.rational(rest)) is not None:
        return _Product(number, common)
    return _times(_Product(1, common), {rest: 1})
