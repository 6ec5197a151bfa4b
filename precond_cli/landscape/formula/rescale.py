"""The same expressions, written so that no part overflows unless the whole does.

Each value is held as factor·exp(scale). The factor is of moderate size, and the scale takes what
exponentials and high powers add to it. A logarithm or a quotient then never forms the huge
number: log(eᵃ + eᵇ) becomes a + softplus(b − a). An equation needs only its factor.

These are identities between nodes of the graph, so they hold in every arithmetic.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from precond_cli.landscape.arithmetic.graph import Graph, Program

_HIGH_POWER = 16
_HALF = Fraction(1, 2)


class Scaled(NamedTuple):
    factor: int
    scale: int


def rescaled(graph: Graph, output: int, variables: int) -> int:
    """A node with the same value."""
    algebra = _Scaling(graph)
    [result] = algebra.run([output], variables)
    return algebra.whole(result)


def rescaled_equations(graph: Graph, outputs: Sequence[int], variables: int) -> list[int]:
    """For each output, a node with the same sign."""
    return [result.factor for result in _Scaling(graph).run(outputs, variables)]


class _Scaling:
    """An algebra whose values are pairs of nodes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def run(self, outputs: Sequence[int], variables: int) -> list[Scaled]:
        leaves = [self._plain(self._graph.variable(index)) for index in range(variables)]
        return Program(self._graph, outputs).run(self, leaves)

    def whole(self, a: Scaled) -> int:
        g = self._graph
        if a.scale == g.zero:
            return a.factor
        return g.multiply(a.factor, g.apply("exp", a.scale))

    def _plain(self, node: int) -> Scaled:
        return Scaled(factor=node, scale=self._graph.zero)

    def constant(self, value: Fraction) -> Scaled:
        return self._plain(self._graph.constant(value))

    def pi(self) -> Scaled:
        return self._plain(self._graph.pi())

    def column(self, index: int) -> Scaled:
        return self._plain(self._graph.column(index))

    def mean(self, a: Scaled) -> Scaled:
        return self._plain(self._graph.mean(self.whole(a)))

    def add(self, a: Scaled, b: Scaled) -> Scaled:
        """The scale is log(exp(a.scale) + exp(b.scale)), and each term has its share of that."""
        g = self._graph
        if a.scale == b.scale:
            return Scaled(factor=g.add(a.factor, b.factor), scale=a.scale)
        gap = g.subtract(b.scale, a.scale)
        from_a = g.multiply(a.factor, g.apply("sigmoid", g.scale(-1, gap)))
        from_b = g.multiply(b.factor, g.apply("sigmoid", gap))
        return Scaled(factor=g.add(from_a, from_b), scale=g.add(a.scale, g.apply("softplus", gap)))

    def multiply(self, a: Scaled, b: Scaled) -> Scaled:
        g = self._graph
        return Scaled(factor=g.multiply(a.factor, b.factor), scale=g.add(a.scale, b.scale))

    def power(self, a: Scaled, exponent: Fraction) -> Scaled:
        g = self._graph
        factor = a.factor
        scale = a.scale
        if abs(exponent) >= _HIGH_POWER:  # u is sin(atan u)·√(1 + u²).
            log_size = g.scale(_HALF, g.apply("log", g.add(g.one, g.power(factor, 2))))
            scale = g.add(scale, log_size)
            factor = g.apply("sin", g.apply("atan", factor))
        return Scaled(factor=g.power(factor, exponent), scale=g.scale(exponent, scale))

    def apply(self, function: str, a: Scaled) -> Scaled:
        g = self._graph
        if function == "log":
            return self._plain(g.add(g.apply("log", a.factor), a.scale))
        u = self.whole(a)
        minus_u = g.scale(-1, u)
        # cosh u is exp(u)·(1 + exp(−2u))/2.
        log_of_twice_cosh = g.add(u, g.apply("softplus", g.scale(-2, u)))
        match function:
            case "exp":
                return Scaled(factor=g.one, scale=u)
            case "sigmoid":
                return Scaled(factor=g.one, scale=g.scale(-1, g.apply("softplus", minus_u)))
            case "cosh":
                return Scaled(factor=g.constant(_HALF), scale=log_of_twice_cosh)
            case "sinh":
                return Scaled(factor=g.scale(_HALF, g.apply("tanh", u)), scale=log_of_twice_cosh)
            case "sech":
                return Scaled(factor=g.constant(2), scale=g.scale(-1, log_of_twice_cosh))
        return self._plain(g.apply(function, u))
