"""Systems of equations F(x) = 0, with their Jacobians."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from precond_cli.landscape.calculus import jacobian
from precond_cli.landscape.floats import Array, Floats, evaluate, row_count
from precond_cli.landscape.graph import Graph, Program

# Beyond these, one step in high precision takes over a few hundredths of a second.
_MAX_PRECISE_OPERATIONS = 60_000
_MAX_PRECISE_ROWS = 64
_MAX_PRECISE_UNKNOWNS = 24


class System(Protocol):
    @property
    def cost(self) -> tuple[int, int]:
        """Of `linearize`: NumPy calls, and cells of array work per point."""

    def linearize(self, points: Array) -> tuple[Array, Array]:
        """F (points, equations) and its Jacobian (points, equations, unknowns)."""


class Equations:
    """A system of graph nodes, which also runs over intervals and in high precision."""

    def __init__(
        self, graph: Graph, nodes: list[int], unknowns: int, columns: Sequence[Array]
    ) -> None:
        self.graph, self.nodes, self.unknowns, self.columns = graph, nodes, unknowns, columns
        self.residuals = Program(graph, nodes)

    @cached_property
    def with_jacobian(self) -> Program:
        """F, then the Jacobian row by row."""
        rows = jacobian(self.graph, self.nodes, self.unknowns)
        return Program(self.graph, [*self.nodes, *(entry for row in rows for entry in row)])

    @property
    def cost(self) -> tuple[int, int]:
        program = self.with_jacobian
        entries = len(program.outputs)
        calls = program.size + len(program.distinct) + entries // 20
        return calls, program.effort(self.columns) + entries

    @property
    def affords_precision(self) -> bool:
        small = self.unknowns <= _MAX_PRECISE_UNKNOWNS and self.cost[1] <= _MAX_PRECISE_OPERATIONS
        return small and row_count(self.columns) <= _MAX_PRECISE_ROWS

    def underflows(self, point: Array) -> bool:
        try:
            with np.errstate(all="ignore", under="raise"):
                self.residuals.run(Floats(self.columns), list(point[:, None, None]))
        except FloatingPointError:
            return True
        return False

    def linearize(self, points: Array) -> tuple[Array, Array]:
        result, count = evaluate(self.with_jacobian, points, self.columns), len(self.nodes)
        return result[:, :count], result[:, count:].reshape(len(points), count, self.unknowns)
