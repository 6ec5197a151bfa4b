"""Exact derivatives of a graph's nodes, and the places where they fail to exist."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from precond_cli.landscape.arithmetic.graph import Graph, Node
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES, Domain, slope


def jacobian(graph: Graph, outputs: Sequence[int], variables: int) -> list[list[int]]:
    """Each output's derivative by each variable. A node carries only its nonzero partials."""
    partials: dict[int, dict[int, int]] = {}  # By node, and then by variable.
    for index in graph.below(outputs):
        node = graph.nodes[index]
        found = {node.detail: graph.one} if node.op == "variable" else {}
        for position, operand in enumerate(node.operands):
            if not partials[operand]:
                continue
            local = _local_slope(graph, node, position)
            for variable, inner in partials[operand].items():
                term = inner if local == graph.one else graph.multiply(local, inner)
                if node.op == "mean":
                    term = graph.mean(term)
                found[variable] = graph.add(found[variable], term) if variable in found else term
        partials[index] = found
    return [[partials[out].get(i, graph.zero) for i in range(variables)] for out in outputs]


def _local_slope(graph: Graph, node: Node, position: int) -> int:
    """The node's derivative by its operand at this position."""
    if node.op == "multiply":
        first, second = node.operands
        return second if position == 0 else first
    if node.op == "power":
        exponent = node.detail
        return graph.scale(exponent, graph.power(node.operand, exponent - 1))
    if node.op == "apply":
        return slope(graph, node.detail, node.operand)
    return graph.one


class Guard(NamedTuple):
    """The loss is smooth only where `node` is not zero.

    At zero it has a kink, a root's edge or a pole. Roots and logarithms also need it positive.
    A negative power that is also a root counts as a logarithm: it has no value at zero either.
    """

    node: int
    kind: Literal["kink", "root", "log", "pole"]


def guards(graph: Graph, output: int) -> list[Guard]:
    """Those of the output that depend on a variable, each once."""
    found = [_guard_of(graph, graph.nodes[index]) for index in graph.below([output])]
    return [guard for guard in dict.fromkeys(found) if guard and graph.varies[guard.node]]


def _guard_of(graph: Graph, node: Node) -> Guard | None:
    if node.op == "power":
        exponent = node.detail
        if exponent.denominator != 1:
            return Guard(node.operand, "root" if exponent > 0 else "log")
        if exponent < 0:
            return Guard(node.operand, "pole")
    elif node.op == "apply":
        function = PRIMITIVES[node.detail]
        if function.has_kink:
            return Guard(node.operand, "kink")
        if function.domain is Domain.POSITIVE:
            return Guard(node.operand, "log")
        if function.domain is Domain.UNIT:
            return Guard(graph.subtract(graph.one, graph.power(node.operand, 2)), "root")
    return None
