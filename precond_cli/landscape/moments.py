"""The mean over the rows, taken once, where a loss is a sum of (data) × (variables) terms.

mean((y − w·x)²) is mean(y²) − 2w·mean(xy) + w²·mean(x²). The means are exact fractions, so the
result is the same function, and searching it costs nothing per row.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from precond_cli.landscape.floats import Array
from precond_cli.landscape.graph import Graph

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
