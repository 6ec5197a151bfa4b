"""A loss as the search and gradient descent see it, its equations, and the loss of a formula."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from precond_cli.errors import InputError, parameter
from precond_cli.landscape.arithmetic.floats import Array, Floats, Mask, evaluate, row_count
from precond_cli.landscape.arithmetic.intervals import Interval, enclose, outward
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES
from precond_cli.landscape.formula import derivatives
from precond_cli.landscape.formula.derivatives import jacobian
from precond_cli.landscape.formula.graph import Graph, Program
from precond_cli.landscape.formula.parser import Formula, parse
from precond_cli.landscape.formula.rescale import rescaled, rescaled_equations
from precond_cli.landscape.formula.simplify import averaged, essential
from precond_cli.landscape.formula.tokens import ACCENTS

# Beyond these, one step in high precision takes over a few hundredths of a second.
_MAX_PRECISE_OPERATIONS = 60_000
_MAX_PRECISE_ROWS = 64
_MAX_PRECISE_UNKNOWNS = 24
_MAX_EXPONENT = 30
_MAX_RESCALED_STEPS = 1000  # Rescaling makes a program several times as long.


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

    def leaves_range(self, points: Array) -> bool:
        """Whether some step overflows or underflows at one of the points."""
        try:
            with np.errstate(all="ignore", under="raise", over="raise"):
                self.residuals.run(Floats(self.columns), list(points.T[:, :, None]))
        except FloatingPointError:
            return True
        return False

    @cached_property
    def rescaled(self) -> "Equations | None":
        """Equations with the same solutions, which stay in range. None if these are too long."""
        if self.with_jacobian.size > _MAX_RESCALED_STEPS:
            return None
        nodes = rescaled_equations(self.graph, self.nodes, self.unknowns)
        return Equations(self.graph, nodes, self.unknowns, self.columns)

    def is_tame(self, points: Array) -> Mask:
        """Far out, an exponential swamps the terms beside it, and the rest can cancel falsely."""
        g = self.graph
        nodes = (g.nodes[i] for i in g.below(self.nodes))
        steep = [a[0] for op, a, f in nodes if op == "apply" and PRIMITIVES[f].is_exponential]
        sizes = Program(g, [g.mean(g.apply("abs", node)) for node in steep])
        return np.asarray((evaluate(sizes, points, self.columns) < _MAX_EXPONENT).all(axis=1))

    def linearize(self, points: Array) -> tuple[Array, Array]:
        result, count = evaluate(self.with_jacobian, points, self.columns), len(self.nodes)
        return result[:, :count], result[:, count:].reshape(len(points), count, self.unknowns)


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

    @abstractmethod
    def on_rows(self, rows: Rows) -> "Loss":
        """The same loss over a part of the data."""

    @property
    @abstractmethod
    def slopes(self) -> System:
        """The gradient, whose Jacobian is the Hessian."""

    @property
    def stationary(self) -> System:
        """Equations whose solutions are the critical points."""
        return self.slopes

    def is_smooth_at(self, point: Array) -> bool:
        return True

    def underflows_at(self, point: Array) -> bool:
        """Whether the equations may look solved only because floats cannot hold them."""
        return False

    def random_point(self, rng: np.random.Generator) -> Array:
        return rng.normal(size=len(self.variables))


class FormulaLoss(Loss):
    def __init__(self, formula: Formula, data: Mapping[str, Array]) -> None:
        """`data` holds a 1-D array for each of the formula's columns, all of one length."""
        self.text = formula.text
        self.variables = formula.variables
        self.notes = formula.notes
        if not self.variables:
            raise InputError("the formula has no variables", hint=next(iter(self.notes), None))
        self.graph = formula.graph
        self._body = formula.root
        self._formula = formula
        if formula.columns:
            self.notes += (f"taken from the data: {', '.join(formula.columns)}",)
        self._data = [data[name] for name in formula.columns]
        self.rows = row_count(self._data) if self._data else 0
        self._check_fixed_parts()
        self.guards = derivatives.guards(self.graph, self._body)
        self.has_edges = any(guard.kind == "root" for guard in self.guards)
        # Averaging ahead can cancel the very term that restricts the domain.
        is_total = all(guard.kind == "kink" for guard in self.guards)
        collapsed = averaged(self.graph, self._body, self._data) if is_total else None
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

    def on_rows(self, rows: Rows) -> "FormulaLoss":
        columns = zip(self._formula.columns, self._data, strict=True)
        return FormulaLoss(self._formula, {name: column[rows] for name, column in columns})

    def _gradient_of(self, node: int) -> list[int]:
        return derivatives.jacobian(self.graph, [node], len(self.variables))[0]

    def values(self, points: Array) -> Array:
        values = evaluate(self.value_program, points, self.columns)[:, 0]
        failed = ~np.isfinite(values)
        if failed.any() and self.rescaled:
            again = evaluate(self.rescaled.value_program, points[failed], self.rescaled.columns)
            values[failed] = np.where(np.isfinite(again[:, 0]), again[:, 0], values[failed])
        return values

    @cached_property
    def rescaled(self) -> "FormulaLoss | None":
        """The same loss, for where only a part of it overflows. None if that would not help."""
        if self.value_program.size > _MAX_RESCALED_STEPS:
            return None
        body = rescaled(self.graph, self._body, len(self.variables))
        if body == self._body:
            return None
        columns = dict(zip(self._formula.columns, self._data, strict=True))
        twin = FormulaLoss(replace(self._formula, root=body), columns)
        twin.rescaled = None
        return twin

    @cached_property
    def _descent_program(self) -> Program:
        outputs = [self._body, *self._gradient_of(self._body)]
        return Program(self.graph, [self.graph.mean(node) for node in outputs])

    def value_and_gradient(self, point: Array, rows: Rows = ALL_ROWS) -> tuple[float, Array]:
        columns = [column[rows] for column in self._data]
        [result] = evaluate(self._descent_program, point[None], columns)
        if not np.isfinite(result).all() and self.rescaled:
            [again] = evaluate(self.rescaled._descent_program, point[None], columns)
            if np.isfinite(again).all():
                result = again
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

    def is_smooth_at(self, point: Array) -> bool:
        return bool(self.domain(outward(point[None], point[None]))[0][0])

    def underflows_at(self, point: Array) -> bool:
        return self.stationary.leaves_range(point[None])

    def domain(self, boxes: Interval) -> tuple[Mask, Mask]:
        """Whether the loss is smooth throughout each box, and whether it is nowhere defined."""
        shares = enclose(self._guard_shares, boxes, self.columns).low
        positive, negative = shares[:, 0::2], shares[:, 1::2]
        half_row = 0.5 / max(self.rows, 1)
        one_sided = np.array([guard.kind in ("root", "log") for guard in self.guards], dtype=bool)
        smooth = (positive + np.where(one_sided, 0, negative) > 1 - half_row).all(axis=1)
        if not smooth.all() and self.rescaled:  # A guard that underflows only seems to be zero.
            smooth[~smooth], _ = self.rescaled.domain(boxes.pick(~smooth))
        return smooth, (one_sided & (negative > half_row)).any(axis=1)


_MAX_COLUMNS = 1000


def checked(name: str, values: ArrayLike) -> Array:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} does not hold real numbers")
    if not array.size:
        raise InputError(f"{name} is empty")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinite values")
    return array.astype(float)


def formula_loss(
    text: str, variables: Sequence[str] | None, arrays: Mapping[str, ArrayLike]
) -> FormulaLoss:
    """A formula over these arrays. A 2-D array x has the columns x1, x2, … or x[0], x[1], …"""
    offered: dict[str, ArrayLike] = {}
    for name, values in arrays.items():
        if np.ndim(values) == 2:
            for i, column in enumerate(np.asarray(values).T[:_MAX_COLUMNS]):
                offered |= dict.fromkeys(
                    [f"{name}{i + 1}", f"{name}_{i + 1}", f"{name}[{i}]"], column
                )
    offered |= arrays
    formula = parse(text, variables, offered)
    if variables is None:
        _check_accents(formula, offered)
    columns = {name: _as_column(name, checked(name, offered[name])) for name in formula.columns}
    lengths = {name: len(column) for name, column in columns.items() if column.ndim}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise InputError(f"the data's arrays differ in their numbers of rows: {counts}")
    rows = max(lengths.values(), default=1)
    return FormulaLoss(formula, {name: np.broadcast_to(c, rows) for name, c in columns.items()})


def _check_accents(formula: Formula, offered: Collection[str]) -> None:
    """Some write ŷ for the data's y, and others for a variable beside it."""
    for name in formula.variables:
        letter, _, accent = name.partition("_")
        if accent not in ACCENTS:
            continue
        for column in (letter + accent, "ŷ" if name == "y_hat" else name, letter):
            if column in offered and column not in formula.columns:
                raise InputError(
                    f"{name} could be a variable, or the data's {column}",
                    where="formula",
                    hint=f"write {column}, or list {name} in {parameter('variables')}",
                )


def _as_column(name: str, array: Array) -> Array:
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim > 1:
        hint = f"write {name}1, {name}2, ... for its columns" if array.ndim == 2 else None
        raise InputError(f"{name} has shape {array.shape}, not one number to a row", hint=hint)
    return array
