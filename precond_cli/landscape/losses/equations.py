"""Systems of equations F = 0, such as "the gradient vanishes", as the solvers see them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from precond_cli.landscape.arithmetic.floats import (
    FloatArray,
    Floats,
    Mask,
    as_variables,
    evaluate,
    row_count,
)
from precond_cli.landscape.arithmetic.graph import Graph, Program
from precond_cli.landscape.arithmetic.intervals import Interval, enclose
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES
from precond_cli.landscape.formula.derivatives import jacobian
from precond_cli.landscape.formula.rescale import rescaled_equations

# Beyond these, one step in high precision takes over a few hundredths of a second.
_MAX_PRECISE_OPERATIONS = 60_000
_MAX_PRECISE_ROWS = 64
_MAX_PRECISE_UNKNOWNS = 24
_MAX_TAME_ARGUMENT = 30
MAX_RESCALED_STEPS = 1000  # Rescaling makes a program several times as long.


class SystemCost(NamedTuple):
    """Work, in the units of a `Budget`."""

    calls: int  # To NumPy, however many points there are.
    cells: int  # Of array work, for each point.


class System(Protocol):
    @property
    def cost(self) -> SystemCost:
        """Of `linearize`."""

    def linearize(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """F (points, equations) and its Jacobian (points, equations, unknowns)."""


class Equations:
    """A system of graph nodes, which also runs over intervals and in high precision."""

    def __init__(
        self, graph: Graph, nodes: list[int], unknowns: int, columns: Sequence[FloatArray]
    ) -> None:
        self.graph = graph
        self.nodes = nodes
        self.unknowns = unknowns
        self.columns = columns
        self.residuals = Program(graph, nodes)

    @cached_property
    def with_jacobian(self) -> Program:
        """F, then the Jacobian row by row."""
        rows = jacobian(self.graph, self.nodes, self.unknowns)
        return Program(self.graph, [*self.nodes, *(entry for row in rows for entry in row)])

    @cached_property
    def cost(self) -> SystemCost:
        program = self.with_jacobian
        entries = len(program.outputs)
        return SystemCost(
            calls=program.size + len(program.distinct) + entries // 20,
            cells=program.effort(self.columns) + entries,
        )

    @property
    def affords_precision(self) -> bool:
        """Whether the system is small enough to be solved in high precision."""
        return (
            self.unknowns <= _MAX_PRECISE_UNKNOWNS
            and self.cost.cells <= _MAX_PRECISE_OPERATIONS
            and row_count(self.columns) <= _MAX_PRECISE_ROWS
        )

    def leaves_range(self, points: FloatArray) -> bool:
        """Whether some step overflows or underflows at one of the points."""
        try:
            with np.errstate(all="ignore", under="raise", over="raise"):
                self.residuals.run(Floats(self.columns), as_variables(points))
        except FloatingPointError:
            return True
        return False

    @cached_property
    def rescaled(self) -> "Equations | None":
        """Equations with the same solutions, which stay in range. None if these are too long."""
        if self.with_jacobian.size > MAX_RESCALED_STEPS:
            return None
        nodes = rescaled_equations(self.graph, self.nodes, self.unknowns)
        return Equations(self.graph, nodes, self.unknowns, self.columns)

    def is_tame(self, points: FloatArray) -> Mask:
        """At which points every exponential function has a moderate argument.

        Far out, an exponential swamps the terms beside it, and the rest can cancel falsely.
        """
        g = self.graph
        nodes = (g.nodes[i] for i in g.below(self.nodes))
        arguments = [
            node.operand
            for node in nodes
            if node.op == "apply" and PRIMITIVES[node.detail].is_exponential
        ]
        program = Program(g, [g.mean(g.apply("abs", argument)) for argument in arguments])
        sizes = evaluate(program, points, self.columns)
        return np.asarray((sizes < _MAX_TAME_ARGUMENT).all(axis=1))

    def linearize(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        result = evaluate(self.with_jacobian, points, self.columns)
        count = len(self.nodes)
        return result[:, :count], result[:, count:].reshape(len(points), count, self.unknowns)

    def enclose_residuals(self, boxes: Interval) -> Interval:
        """The range of F over each box: (boxes, equations)."""
        return enclose(self.residuals, boxes, self.columns)

    def enclose_jacobian(self, boxes: Interval) -> Interval:
        """The range of the Jacobian over each box: (boxes, equations, unknowns)."""
        count = len(self.nodes)
        entries = enclose(self.with_jacobian, boxes, self.columns).pick(np.s_[:, count:])
        return entries.reshape(len(boxes.low), count, self.unknowns)

    def may_vanish(self, boxes: Interval) -> Mask:
        """The boxes in which intervals do not rule out a solution."""
        possible: Mask = self.enclose_residuals(boxes).holds_zero().all(axis=1)
        return possible
