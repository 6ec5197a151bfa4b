"""Simpler equations with the same solutions.

`essential` factors each component of the gradient as far as its shape shows. Factors that cannot
vanish are dropped, and repeated ones are kept once: 8(x − 1)⁷ becomes x − 1. That turns many
multiple roots into simple ones, and removes tails, saturation and poles.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from precond_cli.landscape.arithmetic.graph import Graph
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES

# Past these, expanded products cost more, and enclose worse, than they gain.
_MAX_FACTORS = 24
_MAX_DENOMINATORS = 3
_MAX_DISTRIBUTED_POWER = 64

_Powers = dict[int, Fraction | int]  # From a node to its exponent.


class _Product(NamedTuple):
    coefficient: Fraction | int
    powers: _Powers

    def times(self, powers: _Powers) -> "_Product":
        merged = dict(self.powers)
        for base, power in powers.items():
            merged[base] = merged.get(base, 0) + power
        return _Product(self.coefficient, {base: power for base, power in merged.items() if power})

    def over(self, powers: _Powers) -> "_Product":
        return self.times({base: -power for base, power in powers.items()})

    def node(self, graph: Graph) -> int:
        result = graph.constant(self.coefficient)
        for base, power in sorted(self.powers.items()):
            result = graph.multiply(result, graph.power(base, power))
        return result


def essential(graph: Graph, outputs: Sequence[int]) -> list[int]:
    """For each output, a node that vanishes exactly where it does, wherever it is defined."""
    products: dict[int, _Product] = {}
    for index in graph.below(outputs):
        operands = [products[a] for a in graph.nodes[index].operands]
        product = _factor(graph, index, operands)
        products[index] = product if len(product.powers) <= _MAX_FACTORS else _unfactored(index)
    return [_vanishing_part(graph, products[output]).node(graph) for output in outputs]


def _vanishing_part(graph: Graph, product: _Product) -> _Product:
    """The factors that can be zero, each once."""
    powers: _Powers = {
        base: 1
        for base, power in product.powers.items()
        if power > 0 and not _never_zero(graph, base)
    }
    return _Product(0 if product.coefficient == 0 else 1, powers)


def _unfactored(index: int) -> _Product:
    return _Product(1, {index: 1})


def _never_zero(graph: Graph, index: int) -> bool:
    """Such as exp(u), or 1 − tanh(u), which floats and intervals round to zero."""
    if graph.nodes[index].op == "constant":
        return index != graph.zero
    # Read the node as shift + factor·core.
    shift, rest = _constant_term(graph, index)
    factor, core_index = graph.coefficient(rest)
    core = graph.nodes[core_index]
    if core.op != "apply":
        return core.op == "pi" and shift == 0
    low, high = PRIMITIVES[core.detail].between
    return not low < Fraction(-shift) / factor < high


def _constant_term(graph: Graph, index: int) -> tuple[Fraction | int, int]:
    """Split off a node's rational term."""
    node = graph.nodes[index]
    if node.op == "add":
        for term, rest in (node.operands, reversed(node.operands)):
            number = graph.rational(term)
            if number is not None:
                return number, rest
    return 0, index


def _factor(graph: Graph, index: int, operands: list[_Product]) -> _Product:
    """A node as a product, given its operands as such."""
    node = graph.nodes[index]
    if node.op == "constant":
        return _Product(node.detail, {})
    if node.op == "multiply":
        a, b = operands
        return _Product(a.coefficient * b.coefficient, a.powers).times(b.powers)
    if node.op == "power":
        [base] = operands
        return _factor_power(graph, base, node.detail) or _Product(1, {node.operand: node.detail})
    if node.op == "add":
        a, b = operands
        return _factor_sum(graph, a, b) or _unfactored(index)
    if node.op == "mean":  # Factors that are the same for all rows come out of it.
        [body] = operands
        shared = {a: power for a, power in body.powers.items() if not graph.per_row[a]}
        rest = graph.mean(body.over(shared).node(graph))
        return _Product(1, shared).times({rest: 1})
    return _unfactored(index)


def _factor_power(graph: Graph, base: _Product, exponent: Fraction) -> _Product | None:
    """The power of each factor. None where that would be wrong or too large."""
    if exponent.denominator == 1:
        if base.coefficient == 0 or abs(exponent) > _MAX_DISTRIBUTED_POWER:
            return None
        raised: _Powers = {node: power * exponent for node, power in base.powers.items()}
        return _Product(Fraction(base.coefficient) ** int(exponent), raised)
    # A root splits only as (c·u)ᵖ = cᵖ·uᵖ with c > 0, so that it can cancel other powers of u.
    if base.coefficient <= 0 or len(base.powers) != 1:
        return None
    [(node, power)] = base.powers.items()
    if abs(power) != 1:
        return None
    constant: _Powers = {}
    if base.coefficient != 1:
        constant[graph.constant(base.coefficient)] = exponent
    return _Product(1, constant).times({node: power * exponent})


def _factor_sum(graph: Graph, a: _Product, b: _Product) -> _Product | None:
    """a + b with their common factors, and a common denominator, taken out."""
    lowest = {
        base: min(a.powers.get(base, 0), b.powers.get(base, 0)) for base in a.powers | b.powers
    }
    common = {base: power for base, power in lowest.items() if power}
    if sum(power < 0 for power in common.values()) > _MAX_DENOMINATORS:
        return None
    rest = graph.add(a.over(common).node(graph), b.over(common).node(graph))
    number = graph.rational(rest)
    if number is not None:
        return _Product(number, common)
    return _Product(1, common).times({rest: 1})
