"""Exact derivatives of a graph's nodes, and the places where they fail to exist."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

from precond_cli.landscape.formula.graph import Algebra, Graph, T


def slope(algebra: Algebra[T], function: str, u: T) -> T:
    """f′(u). Saturating functions go through sech, because 1 − tanh² cancels to a false zero."""
    add, multiply, apply = algebra.add, algebra.multiply, algebra.apply

    def times(factor: float, a: T) -> T:
        return multiply(algebra.constant(Fraction(factor)), a)

    def power(a: T, exponent: float) -> T:
        return algebra.power(a, Fraction(exponent))

    def plus(term: int, a: T) -> T:
        return add(algebra.constant(Fraction(term)), a)

    match function:
        case "log":
            return power(u, -1)
        case "cos":
            return times(-1, apply("sin", u))
        case "tanh":
            return power(apply("sech", u), 2)
        case "sech":
            return times(-1, multiply(apply("sech", u), apply("tanh", u)))
        case "sigmoid":
            return times(0.25, power(apply("sech", times(0.5, u)), 2))
        case "atan":
            return power(plus(1, power(u, 2)), -1)
        case "asin":
            return power(plus(1, times(-1, power(u, 2))), -0.5)
        case "erf":
            return times(
                2, multiply(power(algebra.pi(), -0.5), apply("exp", times(-1, power(u, 2))))
            )
        case "abs":
            return plus(-1, times(2, apply("step", u)))
        case "step":
            return algebra.constant(Fraction(0))
    return apply(_PLAIN_SLOPES[function], u)


_PLAIN_SLOPES = {
    "exp": "exp",
    "sin": "cos",
    "sinh": "cosh",
    "cosh": "sinh",
    "softplus": "sigmoid",
    "relu": "step",
}


def jacobian(graph: Graph, outputs: Sequence[int], variables: int) -> list[list[int]]:
    """Each output's derivative by each variable. A node carries only its nonzero partials."""
    partials: dict[int, dict[int, int]] = {}
    for index in graph.below(outputs):
        op, operands, detail = graph.nodes[index]
        found = partials[index] = {detail: graph.one} if op == "variable" else {}
        for position, operand in enumerate(operands):
            if not partials[operand]:
                continue
            local = _local_slope(graph, index, position)
            for variable, inner in partials[operand].items():
                term = inner if local == graph.one else graph.multiply(local, inner)
                if op == "mean":
                    term = graph.mean(term)
                found[variable] = graph.add(found[variable], term) if variable in found else term
    return [[partials[out].get(i, graph.zero) for i in range(variables)] for out in outputs]


def _local_slope(graph: Graph, index: int, position: int) -> int:
    op, operands, detail = graph.nodes[index]
    if op == "multiply":
        return operands[1 - position]
    if op == "power":
        return graph.scale(detail, graph.power(operands[0], detail - 1))
    return slope(graph, detail, operands[0]) if op == "apply" else graph.one


class Guard(NamedTuple):
    """The loss is smooth only where `node` is not zero.

    At zero it has a kink, a root's edge or a pole. Roots and logarithms also need it positive.
    """

    node: int
    kind: Literal["kink", "root", "log", "pole"]


def guards(graph: Graph, output: int) -> list[Guard]:
    found = []
    for index in graph.below([output]):
        op, operands, detail = graph.nodes[index]
        if op == "power" and detail.denominator != 1:
            found.append(Guard(operands[0], "root" if detail > 0 else "log"))
        elif op == "power" and detail < 0:
            found.append(Guard(operands[0], "pole"))
        elif op == "apply" and detail in ("abs", "relu", "step"):
            found.append(Guard(operands[0], "kink"))
        elif op == "apply" and detail == "log":
            found.append(Guard(operands[0], "log"))
        elif op == "apply" and detail == "asin":
            found.append(Guard(graph.subtract(graph.one, graph.power(operands[0], 2)), "root"))
    return [guard for guard in dict.fromkeys(found) if graph.varies[guard.node]]
