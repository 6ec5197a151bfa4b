"""The mean over the data's rows, taken once and for all.

mean((y − w·x)²) is mean(y²) − 2w·mean(xy) + w²·mean(x²). The means are exact fractions, so the
function is the same, at no cost per row.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.graph import Graph

_MAX_TERMS = 120
_MAX_DEGREE = 16
_MAX_PRODUCTS = 10_000_000
_MANTISSA_BITS = 53

# From a product of columns, as their sorted indices, to the node that multiplies it.
_Terms = dict[tuple[int, ...], int]


class _ExactColumn(NamedTuple):
    integers: NDArray[np.object_]  # Python's, which never overflow.
    scale: Fraction  # The power of two that turns them back into the column.


def averaged(graph: Graph, body: int, columns: Sequence[FloatArray]) -> int | None:
    """The mean of `body` as a node without data; None unless it is a small polynomial in them."""
    if not graph.per_row[body]:
        return body
    expansions: dict[int, _Terms] = {}
    for index in graph.below([body]):
        terms = _expand(graph, index, expansions)
        if terms is None or len(terms) > _MAX_TERMS or max(map(len, terms)) > _MAX_DEGREE:
            return None
        expansions[index] = terms
    rows = len(columns[0])
    if sum(map(len, expansions[body])) * rows > _MAX_PRODUCTS:
        return None
    exact_columns = [_exact_column(column) for column in columns]
    total = graph.zero
    for product, factor in expansions[body].items():
        integers = np.ones(rows, dtype=object)
        scale = Fraction(1, rows)
        for column in product:
            integers *= exact_columns[column].integers
            scale *= exact_columns[column].scale
        total = graph.add(total, graph.scale(integers.sum() * scale, factor))
    return total


def _exact_column(column: FloatArray) -> _ExactColumn:
    mantissas, exponents = np.frexp(column)
    lowest = int(exponents.min())
    whole = np.ldexp(mantissas, _MANTISSA_BITS).astype(np.int64).astype(object)
    shifts = (exponents - lowest).astype(object)
    return _ExactColumn(whole << shifts, scale=Fraction(2) ** (lowest - _MANTISSA_BITS))


def _expand(graph: Graph, index: int, known: dict[int, _Terms]) -> _Terms | None:
    """A node as a polynomial in the columns, given its operands as such. None if it is none."""
    if not graph.per_row[index]:
        return {(): index}
    node = graph.nodes[index]
    operands = [known[operand] for operand in node.operands]
    if node.op == "column":
        return {(node.detail,): graph.one}
    if node.op == "add":
        return _add(graph, *operands)
    if node.op == "multiply":
        return _multiply(graph, *operands)
    if node.op == "power" and node.detail.denominator == 1 and 0 < node.detail <= _MAX_DEGREE:
        [base] = operands
        result = base
        for _ in range(int(node.detail) - 1):
            result = _multiply(graph, result, base)
            if len(result) > _MAX_TERMS:
                return None
        return result
    return None


def _add(graph: Graph, a: _Terms, b: _Terms) -> _Terms:
    result = dict(b)
    for product, factor in a.items():
        result[product] = graph.add(factor, b.get(product, graph.zero))
    return result


def _multiply(graph: Graph, a: _Terms, b: _Terms) -> _Terms:
    result: _Terms = {}
    for left, p in a.items():
        for right, q in b.items():
            product = tuple(sorted(left + right))
            result[product] = graph.add(result.get(product, graph.zero), graph.multiply(p, q))
    return result
