"""Cheaper forms of a loss and of its equations, with the same solutions.

`essential` factors each component of the gradient as far as its shape shows. Factors that cannot
vanish are dropped, and repeated ones are kept once: 8(x − 1)⁷ becomes x − 1. That turns many
multiple roots into simple ones, and removes tails, saturation and poles.

`averaged` takes the mean over the rows once: mean((y − w·x)²) is mean(y²) − 2w·mean(xy) +
w²·mean(x²). The means are exact fractions, so the function is the same, at no cost per row.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES
from precond_cli.landscape.formula.graph import Graph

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
    if op == "constant":
        return index != graph.zero
    if op == "add":
        for first, second in (operands, operands[::-1]):
            if (number := graph.rational(first)) is not None:
                shift, index = number, second
    factor, index = graph.coefficient(index)
    op, _, function = graph.nodes[index]
    if op != "apply":
        return op == "pi" and not shift
    low, high = PRIMITIVES[function].between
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
        if detail.denominator != 1 and coefficient > 0 and list(powers.values()) in ([1], [-1]):
            # (c·u)ᵖ is cᵖ·uᵖ, so that it can cancel against other powers of u.
            [(base, sign)] = powers.items()
            constant = {graph.constant(coefficient): detail} if coefficient != 1 else {}
            return _times(_Product(1, constant), {base: sign * detail})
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


_MAX_TERMS = 120
_MAX_DEGREE = 16
_MAX_PRODUCTS = 10_000_000

# From a product of columns, as their sorted indices, to the node that multiplies it.
_Terms = dict[tuple[int, ...], int]


def averaged(graph: Graph, body: int, columns: Sequence[Array]) -> int | None:
    """The mean of `body` as a node without data; None unless it is a small polynomial in them."""
    if not graph.per_row[body]:
        return body
    expansions: dict[int, _Terms] = {}
    for index in graph.below([body]):
        terms = _expand(graph, index, expansions)
        if terms is None or len(terms) > _MAX_TERMS or max(map(len, terms)) > _MAX_DEGREE:
            return None
        expansions[index] = terms
    if sum(map(len, expansions[body])) * len(columns[0]) > _MAX_PRODUCTS:
        return None
    integers = [_as_integers(column) for column in columns]
    total = graph.zero
    for product, factor in expansions[body].items():
        rows, scale = np.ones(len(columns[0]), dtype=object), Fraction(1, len(columns[0]))
        for column in product:
            rows, scale = rows * integers[column][0], scale * integers[column][1]
        total = graph.add(total, graph.scale(rows.sum() * scale, factor))
    return total


def _as_integers(column: Array) -> tuple[Array, Fraction]:
    """Python integers, and the power of two that scales them back to the column."""
    mantissas, exponents = np.frexp(column)
    lowest = int(exponents.min())
    whole = np.ldexp(mantissas, 53).astype(np.int64).astype(object)
    return whole << (exponents - lowest).astype(object), Fraction(2) ** (lowest - 53)


def _expand(graph: Graph, index: int, known: dict[int, _Terms]) -> _Terms | None:
    op, operands, detail = graph.nodes[index]
    if not graph.per_row[index]:
        return {(): index}
    if op == "column":
        return {(detail,): graph.one}
    first = known[operands[0]]
    if op == "add":
        second = known[operands[1]]
        return second | {p: graph.add(a, second.get(p, graph.zero)) for p, a in first.items()}
    if op == "multiply":
        return _multiply(graph, first, known[operands[1]])
    if op == "power" and detail.denominator == 1 and 0 < detail <= _MAX_DEGREE:
        result = first
        for _ in range(int(detail) - 1):
            result = _multiply(graph, result, first)
            if len(result) > _MAX_TERMS:
                return None
        return result
    return None


def _multiply(graph: Graph, a: _Terms, b: _Terms) -> _Terms:
    result: _Terms = {}
    for left, p in a.items():
        for right, q in b.items():
            product = tuple(sorted(left + right))
            result[product] = graph.add(result.get(product, graph.zero), graph.multiply(p, q))
    return result
