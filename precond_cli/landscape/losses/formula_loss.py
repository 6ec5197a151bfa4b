"""The loss that a formula gives: its values, its equations, and where it is smooth."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from precond_cli.errors import InputError
from precond_cli.landscape.arithmetic.floats import FloatArray, Mask, evaluate, row_count
from precond_cli.landscape.arithmetic.graph import Program
from precond_cli.landscape.arithmetic.intervals import Interval, enclose, outward
from precond_cli.landscape.arithmetic.precise import Precise, Vector, evaluate_precisely
from precond_cli.landscape.formula import derivatives
from precond_cli.landscape.formula.averaging import averaged
from precond_cli.landscape.formula.factoring import essential
from precond_cli.landscape.formula.parser import Formula, parse
from precond_cli.landscape.formula.rescale import rescaled
from precond_cli.landscape.losses.columns import check_accents, offered_columns, used_columns
from precond_cli.landscape.losses.equations import MAX_RESCALED_STEPS, Equations
from precond_cli.landscape.losses.loss import ALL_ROWS, Loss, RowSelection


class BoxDomains(NamedTuple):
    """For each box, what intervals prove of the loss there."""

    smooth: Mask  # It is smooth throughout.
    undefined: Mask  # It has no value anywhere.


def formula_loss(
    text: str, variables: Sequence[str] | None, arrays: Mapping[str, ArrayLike]
) -> "FormulaLoss":
    """A formula over these arrays. A 2-D array x has the columns x1, x2, … or x[0], x[1], …"""
    offered = offered_columns(arrays)
    formula = parse(text, variables, offered)
    if variables is None:
        check_accents(formula, offered)
    return FormulaLoss(formula, used_columns(formula, offered))


class FormulaLoss(Loss):
    """`root` is the loss's node in `graph`, and `columns` are the data that its programs need."""

    def __init__(self, formula: Formula, data: Mapping[str, FloatArray]) -> None:
        """`data` holds a 1-D array for each of the formula's columns, all of one length."""
        self.text = formula.text
        self.variables = formula.variables
        self.notes = formula.notes
        if not self.variables:
            hint = self.notes[0] if self.notes else None
            raise InputError("the formula has no variables", hint=hint)
        self.graph = formula.graph
        self._body = formula.root  # The loss of one row.
        self._formula = formula
        if formula.columns:
            self.notes += (f"taken from the data: {', '.join(formula.columns)}",)
        self._data = [data[name] for name in formula.columns]
        self.rows = row_count(self._data) if self._data else 0
        self._check_fixed_parts()
        self.guards = derivatives.guards(self.graph, self._body)
        self.has_edges = any(guard.kind == "root" for guard in self.guards)
        # Averaging ahead can cancel the very term that restricts the domain.
        is_defined_everywhere = all(guard.kind == "kink" for guard in self.guards)
        mean = averaged(self.graph, self._body, self._data) if is_defined_everywhere else None
        if mean is None:
            self.root = self.graph.mean(self._body)
            self.columns = self._data
        else:
            self.root = mean
            self.columns = []
        self.value_program = Program(self.graph, [self.root])

    def _check_fixed_parts(self) -> None:
        """Refuse a part without variables, such as log(−1), that has no finite value."""
        graph = self.graph
        varying = (graph.nodes[i] for i in graph.below([self._body]) if graph.varies[i])
        parts = {operand for node in varying for operand in node.operands}
        parts.add(self._body)
        fixed = Program(graph, [graph.mean(part) for part in parts if not graph.varies[part]])
        no_variables = np.empty((1, 0))
        if not np.isfinite(evaluate(fixed, no_variables, self._data)).all():
            where = " for some rows of the data" if self._data else ""
            raise InputError(f"a part of the formula is undefined or too large{where}")

    def on_rows(self, rows: RowSelection) -> "FormulaLoss":
        columns = zip(self._formula.columns, self._data, strict=True)
        return FormulaLoss(self._formula, {name: column[rows] for name, column in columns})

    def _gradient_of(self, node: int) -> list[int]:
        [gradient] = derivatives.jacobian(self.graph, [node], len(self.variables))
        return gradient

    def values(self, points: FloatArray) -> FloatArray:
        values = evaluate(self.value_program, points, self.columns)[:, 0]
        failed = ~np.isfinite(values)
        if failed.any() and self.rescaled:
            again = self.rescaled.values(points[failed])
            values[failed] = np.where(np.isfinite(again), again, values[failed])
        return values

    def precise_value(self, x: Vector) -> Precise:
        """Raises Undefined where the loss has none."""
        [value] = evaluate_precisely(self.value_program, x, self.columns)
        return value

    @cached_property
    def rescaled(self) -> "FormulaLoss | None":
        """The same loss, for where only a part of it overflows. None if that would not help."""
        if self.value_program.size > MAX_RESCALED_STEPS:
            return None
        body = rescaled(self.graph, self._body, len(self.variables))
        if body == self._body:
            return None
        columns = dict(zip(self._formula.columns, self._data, strict=True))
        twin = FormulaLoss(replace(self._formula, root=body), columns)
        twin.rescaled = None  # Once is enough.
        return twin

    @cached_property
    def _descent_program(self) -> Program:
        """The value and then the gradient, over whichever rows it is given."""
        outputs = [self._body, *self._gradient_of(self._body)]
        return Program(self.graph, [self.graph.mean(node) for node in outputs])

    def value_and_gradient(
        self, point: FloatArray, rows: RowSelection = ALL_ROWS
    ) -> tuple[float, FloatArray]:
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

    def is_smooth_at(self, point: FloatArray) -> bool:
        tiny_box = outward(point[None], point[None])
        return bool(self.domain(tiny_box).smooth.all())

    def underflows_at(self, point: FloatArray) -> bool:
        return self.stationary.leaves_range(point[None])

    def domain(self, boxes: Interval) -> BoxDomains:
        sure_shares = enclose(self._guard_shares, boxes, self.columns).low
        positive = sure_shares[:, 0::2]
        negative = sure_shares[:, 1::2]
        half_row = 0.5 / max(self.rows, 1)  # A share is a whole number of rows, but for rounding.
        one_sided = np.array([guard.kind in ("root", "log") for guard in self.guards], dtype=bool)
        allowed = positive + np.where(one_sided, 0, negative)
        smooth = (allowed > 1 - half_row).all(axis=1)
        if not smooth.all() and self.rescaled:  # A guard that underflows only seems to be zero.
            smooth[~smooth] = self.rescaled.domain(boxes.pick(~smooth)).smooth
        undefined = (one_sided & (negative > half_row)).any(axis=1)
        return BoxDomains(smooth, undefined)
