"""Expressions as a graph with shared subexpressions, and programs that evaluate them.

A node is an index into the graph, and its operands always come before it, so nothing here
recurses. One program runs over any `Algebra`: floats, intervals, high-precision numbers, Taylor
series, or the graph itself, which substitutes.
"""

from collections.abc import Iterable, Mapping, Sequence, Sized
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, TypeVar

from precond_cli.errors import InputError

T = TypeVar("T")

MAX_NODES = 250_000
MAX_EXPONENT = 10_000
_MAX_CONSTANT_BITS = 20_000
_SLOW_STEP = 8  # A function or a general power takes as long as this many additions.


class Algebra(Protocol[T]):
    def constant(self, value: Fraction) -> T: ...
    def pi(self) -> T: ...
    def column(self, index: int) -> T: ...
    def add(self, a: T, b: T) -> T: ...
    def multiply(self, a: T, b: T) -> T: ...
    def power(self, a: T, exponent: Fraction) -> T: ...
    def apply(self, function: str, a: T) -> T: ...
    def mean(self, a: T) -> T: ...


class Node(NamedTuple):
    op: str  # "variable", or the name of a method of Algebra.
    operands: tuple[int, ...] = ()
    detail: Any = None  # The constant, the index, the exponent or the function's name.

    @property
    def operand(self) -> int:
        """The only one, of a power, a function or a mean."""
        [only] = self.operands
        return only


class Graph:
    """An algebra whose values are nodes. It folds rational constants exactly."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.per_row: list[bool] = []  # Whether the node differs between the data's rows.
        self.varies: list[bool] = []  # Whether it depends on a variable.
        self._known: dict[Node, int] = {}
        self.zero = self.constant(0)
        self.one = self.constant(1)

    def _intern(self, op: str, operands: tuple[int, ...] = (), detail: Any = None) -> int:
        """The index of this node, which is added if it is new."""
        node = Node(op, operands, detail)
        index = self._known.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            if index >= MAX_NODES:
                raise InputError(f"the loss and its derivatives need over {MAX_NODES:,} operations")
            self.nodes.append(node)
            by_row = op == "column" or any(self.per_row[a] for a in operands)
            self.per_row.append(by_row and op != "mean")
            self.varies.append(op == "variable" or any(self.varies[a] for a in operands))
        return index

    def rational(self, a: int) -> Fraction | None:
        """The node's value, if it is a constant."""
        node = self.nodes[a]
        return node.detail if node.op == "constant" else None

    def constant(self, value: Fraction | int) -> int:
        return self._intern("constant", detail=Fraction(value))

    def pi(self) -> int:
        return self._intern("pi")

    def variable(self, index: int) -> int:
        return self._intern("variable", detail=index)

    def column(self, index: int) -> int:
        return self._intern("column", detail=index)

    def add(self, a: int, b: int) -> int:
        p, q = self.rational(a), self.rational(b)
        if p is not None and q is not None:
            return self.constant(p + q)
        if self.zero in (a, b):
            return b if a == self.zero else a
        a_factor, a_rest = self.coefficient(a)
        b_factor, b_rest = self.coefficient(b)
        if a_rest == b_rest:
            return self.scale(a_factor + b_factor, a_rest)
        return self._intern("add", (min(a, b), max(a, b)))

    def subtract(self, a: int, b: int) -> int:
        return self.add(a, self.scale(-1, b))

    def coefficient(self, a: int) -> tuple[Fraction | int, int]:
        """Split off a node's rational factor, which a product holds as its first operand."""
        op, operands, detail = self.nodes[a]
        if op == "constant":
            return detail, self.one
        if op == "multiply":
            first, rest = operands
            factor = self.rational(first)
            if factor is not None:
                return factor, rest
        return 1, a

    def scale(self, factor: Fraction | int, a: int) -> int:
        inner, a = self.coefficient(a)
        factor *= inner
        if factor == 0 or a == self.one:
            return self.constant(factor)
        return a if factor == 1 else self._intern("multiply", (self.constant(factor), a))

    def multiply(self, a: int, b: int) -> int:
        a_factor, a = self.coefficient(a)
        b_factor, b = self.coefficient(b)
        if self.one in (a, b):
            product = b if a == self.one else a
        elif a == b:  # An interval knows that a square is never negative.
            product = self.power(a, 2)
        else:
            product = self._intern("multiply", (min(a, b), max(a, b)))
        return self.scale(a_factor * b_factor, product)

    def divide(self, a: int, b: int) -> int:
        return self.multiply(a, self.power(b, -1))

    def power(self, a: int, exponent: Fraction | int) -> int:
        if exponent == 0:
            return self.one
        if exponent == 1:
            return a
        if not -MAX_EXPONENT <= exponent <= MAX_EXPONENT:
            raise InputError(f"an exponent is beyond the limit of {MAX_EXPONENT:,}")
        if a == self.zero:
            if exponent < 0:
                raise InputError("division by zero")
            return a
        if exponent.denominator == 1:
            base = self.nodes[a]
            if base.op == "constant":
                return self.constant(_whole_power(base.detail, int(exponent)))
            if base.op == "power" and base.detail.denominator == 1 and base.detail > 0:
                return self.power(base.operand, base.detail * exponent)
            if base.op == "apply" and base.detail == "abs" and exponent % 2 == 0:
                return self.power(base.operand, exponent)
        return self._intern("power", (a,), Fraction(exponent))

    def apply(self, function: str, a: int) -> int:
        return self._intern("apply", (a,), function)

    def mean(self, a: int) -> int:
        return self._intern("mean", (a,)) if self.per_row[a] else a

    def below(self, outputs: Iterable[int]) -> list[int]:
        """The nodes that the outputs need, operands first."""
        needed = set(outputs)
        pending = list(needed)
        while pending:
            fresh = set(self.nodes[pending.pop()].operands) - needed
            needed |= fresh
            pending += fresh
        return sorted(needed)


def _whole_power(number: Fraction, exponent: int) -> Fraction:
    bits = max(number.numerator.bit_length(), number.denominator.bit_length()) - 1
    if bits * abs(exponent) > _MAX_CONSTANT_BITS:
        raise InputError("a power of a number has too many digits")
    return number**exponent


class Program:
    """The steps that compute some nodes of a graph."""

    def __init__(self, graph: Graph, outputs: Sequence[int]) -> None:
        self.outputs = list(outputs)
        # A large Hessian is mostly one node, zero, so arrays are filled once for each node:
        # `distinct` are the outputs to fill, and `sources` says which of those each one copies.
        places = {node: place for place, node in enumerate(self.outputs)}
        self.distinct = list(places.values())
        self.sources = [places[node] for node in self.outputs]

        order = graph.below(outputs)
        last_use = {a: index for index in order for a in graph.nodes[index].operands}
        kept = set(outputs)
        self.size = len(order)
        self._steps = []
        self._effort_once = 0
        self._effort_per_row = 0
        for index in order:
            op, operands, detail = graph.nodes[index]
            spent = {a for a in operands if last_use[a] == index} - kept  # Freed after this step.
            self._steps.append((index, op, operands, detail, spent))
            is_slow = op == "apply" or (op == "power" and detail != 2)
            effort = _SLOW_STEP if is_slow else 1
            if graph.per_row[index]:
                self._effort_per_row += effort
            else:
                self._effort_once += effort

    def effort(self, columns: Sequence[Sized]) -> int:
        """The work of a run at one point over this data, counted in additions."""
        rows = len(columns[0]) if columns else 0
        return self._effort_once + self._effort_per_row * rows

    def run(
        self, algebra: Algebra[T], variables: Sequence[T], replaced: Mapping[int, T] | None = None
    ) -> list[T]:
        """The outputs. The nodes in `replaced` take the values given there."""
        values: dict[int, T] = {}
        for index, op, operands, detail, spent in self._steps:
            if replaced and index in replaced:
                value = replaced[index]
            elif op == "multiply":
                value = algebra.multiply(values[operands[0]], values[operands[1]])
            elif op == "add":
                value = algebra.add(values[operands[0]], values[operands[1]])
            elif op == "constant":
                value = algebra.constant(detail)
            elif op == "power":
                value = algebra.power(values[operands[0]], detail)
            elif op == "variable":
                value = variables[detail]
            elif op == "apply":
                value = algebra.apply(detail, values[operands[0]])
            elif op == "column":
                value = algebra.column(detail)
            elif op == "mean":
                value = algebra.mean(values[operands[0]])
            else:
                value = algebra.pi()
            values[index] = value
            for operand in spent:
                del values[operand]
        return [values[index] for index in self.outputs]
