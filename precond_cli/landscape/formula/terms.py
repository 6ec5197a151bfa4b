"""The parts of a formula, each as a node of its graph and as the plain text that it was read as."""

from functools import partial, reduce
from typing import NamedTuple

from precond_cli.landscape.arithmetic.graph import Graph
from precond_cli.landscape.formula.functions import BINARY, UNARY, raise_to, real_power

# How tightly each kind of term binds.
SUM = 1
PRODUCT = 2
POWER = 3
ATOM = 4
BINDING = {"+": SUM, "-": SUM, "*": PRODUCT, "/": PRODUCT, "^": POWER}


class Term(NamedTuple):
    node: int
    text: str
    binding: int = ATOM  # Of its outermost operator.

    def within(self, binding: int) -> str:
        """The text as an operand, in brackets unless it binds at least this tightly."""
        return self.text if self.binding >= binding else f"({self.text})"


def combined(g: Graph, left: Term, operator: str, right: Term) -> Term:
    binding = BINDING[operator]
    if operator == "^":
        text = f"{left.within(ATOM)}^{right.within(ATOM)}"
        return Term(_power(g, left.node, right), text, POWER)
    combine = {"+": g.add, "-": g.subtract, "*": g.multiply, "/": g.divide}[operator]
    sign = f" {operator} " if binding == SUM else operator
    second = right.within(ATOM if right.text.startswith("-") else binding + 1)
    return Term(combine(left.node, right.node), left.within(binding) + sign + second, binding)


def _power(g: Graph, base: int, exponent: Term) -> int:
    """An odd root is real, as in textbooks. Nobody takes a decimal such as 0.2 for a root."""
    number = g.rational(exponent.node)
    if number is not None and "/" in exponent.text:
        is_odd_root = number.denominator > 1 and number.denominator % 2 == 1
        if is_odd_root and not _is_positive_constant(g, base):
            return real_power(g, base, number)
    return raise_to(g, base, exponent.node)


def _is_positive_constant(g: Graph, node: int) -> bool:
    is_e = node == g.apply("exp", g.one)
    number = g.rational(node)
    return is_e or (number is not None and number > 0)


def negated(g: Graph, term: Term) -> Term:
    return Term(g.scale(-1, term.node), f"-{term.within(PRODUCT)}", PRODUCT)


def called(g: Graph, function: str, arguments: list[Term]) -> Term | None:
    """None if the function does not take this many arguments."""
    nodes = [argument.node for argument in arguments]
    count = len(arguments)
    text = f"{function}({', '.join(argument.text for argument in arguments)})"
    if function == "pow" and count == 2:
        base, exponent = arguments
        return Term(_power(g, base.node, exponent), text)
    if count == 1 and function in UNARY:
        return Term(UNARY[function](g, nodes[0]), text)
    if function in BINARY and (count == 2 or (count > 2 and function in ("max", "min"))):
        return Term(reduce(partial(BINARY[function], g), nodes), text)
    return None
