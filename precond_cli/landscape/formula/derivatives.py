"""Exact derivatives of a graph's nodes, and the places where they fail to exist."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from precond_cli.landscape.arithmetic.primitives import PRIMITIVES, Domain, slope
from precond_cli.landscape.formula.graph import Graph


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
        elif op == "apply" and PRIMITIVES[detail].has_kink:
            found.append(Guard(operands[0], "kink"))
        elif op == "apply" and PRIMITIVES[detail].domain is Domain.POSITIVE:
            found.append(Guard(operands[0], "log"))
        elif op == "apply" and PRIMITIVES[detail].domain is Domain.UNIT:
            found.append(Guard(graph.subtract(graph.one, graph.power(operands[0], 2)), "root"))
    return [guard for guard in dict.fromkeys(found) if graph.varies[guard.node]]
