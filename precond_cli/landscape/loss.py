"""A loss as the search and gradient descent see it, and the loss that a formula defines."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.landscape import calculus
from precond_cli.landscape.equations import Equations, System
from precond_cli.landscape.factors import essential
from precond_cli.landscape.floats import Array, Mask, evaluate, row_count
from precond_cli.landscape.graph import Program
from precond_cli.landscape.intervals import Interval, enclose
from precond_cli.landscape.moments import averaged
from precond_cli.landscape.parser import Formula

Rows = NDArray[np.integer[Any]] | slice
ALL_ROWS = slice(None)


class Loss(ABC):
    """A function of named variables; with data, the mean of one over the rows."""

    text: str
    variables: tuple[str, ...]
    rows: int  # 0 without data.
    notes: tuple[str, ...] = ()
    never_negative = False
    has_edges = False  # A root ends its domain, and the loss may be lowest there.

    @abstractmethod
    def values(self, points: Array) -> Array:
        """(points, variables) to (points,). NaN where undefined."""

    @abstractmethod
    def value_and_gradient(self, point: Array, rows: Rows = ALL_ROWS) -> tuple[float, Array]:
        """At one point, over these rows of the data."""

    @property
    @abstractmethod
    def slopes(self) -> System:
        """The gradient, whose Jacobian is the Hessian."""

    @property
    def stationary(self) -> System:
        """Equations whose solutions are the critical points."""
        return self.slopes


class FormulaLoss(Loss):
    def __init__(self, formula: Formula, data: Mapping[str, Array]) -> None:
        """`data` holds a 1-D array for each of the formula's columns, all of one length."""
        self.text, self.variables, self.notes = formula.text, formula.variables, formula.notes
        if not self.variables:
            raise InputError("the formula has no variables", hint=next(iter(self.notes), None))
        self.graph, self._body = formula.graph, formula.root
        if formula.columns:
            self.notes += (f"taken from the data: {', '.join(formula.columns)}",)
        self._data = [data[name] for name in formula.columns]
        self.rows = row_count(self._data) if self._data else 0
        self._check_fixed_parts()
        self.guards = calculus.guards(self.graph, self._body)
        self.has_edges = any(guard.kind == "root" for guard in self.guards)
        # Averaging ahead can cancel the very term that restricts the domain.
        collapsed = None if self.guards else averaged(self.graph, self._body, self._data)
        self.root = self.graph.mean(self._body) if collapsed is None else collapsed
        self.columns = self._data if collapsed is None else []
        self.value_program = Program(self.graph, [self.root])

    def _check_fixed_parts(self) -> None:
        graph = self.graph
        used = [a for i in graph.below([self._body]) if graph.varies[i] for a in graph.nodes[i][1]]
        fixed = [graph.mean(a) for a in {*used, self._body} if not graph.varies[a]]
        if not np.isfinite(evaluate(Program(graph, fixed), np.empty((1, 0)), self._data)).all():
            where = " for some rows of the data" if self._data else ""
            raise InputError(f"a part of the formula is undefined or too large{where}")

    def _gradient_of(self, node: int) -> list[int]:
        return calculus.jacobian(self.graph, [node], len(self.variables))[0]

    def values(self, points: Array) -> Array:
        return evaluate(self.value_program, points, self.columns)[:, 0]

    @cached_property
    def _descent_program(self) -> Program:
        outputs = [self._body, *self._gradient_of(self._body)]
        return Program(self.graph, [self.graph.mean(node) for node in outputs])

    def value_and_gradient(self, point: Array, rows: Rows = ALL_ROWS) -> tuple[float, Array]:
        result = evaluate(self._descent_program, point[None], [c[rows] for c in self._data])[0]
        return float(result[0]), result[1:]

    @cached_property
    def slopes(self) -> Equations:
        return self.equations(self._gradient_of(self.root))

    @cached_property
    def stationary(self) -> Equations:
        return self.equations(essential(self.graph, self.slopes.nodes))

    def equations(self, nodes: list[int], extra_unknowns: int = 0) -> Equations:
        return Equations(self.graph, nodes, len(self.variables) + extra_unknowns, self.columns)

    @cached_property
    def _guard_shares(self) -> Program:
        """For each guard, the shares of the data's rows where it is positive, and negative."""
        g = self.graph
        sides = [g.scale(side, guard.node) for guard in self.guards for side in (1, -1)]
        return Program(g, [g.mean(g.apply("step", node)) for node in sides])

    def domain(self, boxes: Interval) -> tuple[Mask, Mask]:
        """Whether the loss is smooth throughout each box, and whether it is nowhere defined."""
        shares = enclose(self._guard_shares, boxes, self.columns).low
        positive, negative, half_row = shares[:, 0::2], shares[:, 1::2], 0.5 / max(self.rows, 1)
        one_sided = np.array([guard.kind in ("root", "log") for guard in self.guards], dtype=bool)
        smooth = positive + np.where(one_sided, 0, negative) > 1 - half_row
        return smooth.all(axis=1), (one_sided & (negative > half_row)).any(axis=1)
