"""The parts of a formula, each as a node of its graph and as the plain text that it was read as."""

from fractions import Fraction
from functools import partial, reduce
from typing import NamedTuple

from precond_cli.landscape.formula.functions import BINARY, UNARY, raise_to, real_power
from precond_cli.landscape.formula.graph import Graph

SUM, PRODUCT, POWER, ATOM = 1, 2, 3, 4
BINDING = {"+": SUM, "-": SUM, "*": PRODUCT, "/": PRODUCT, "^": POWER}


class Term(NamedTuple):
    node: int
    text: str
    binding: int = ATOM  # Of its outermost operator.

    def within(self, binding: int) -> str:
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
    number = g.rational(exponent.node) or Fraction(1)
    is_odd_root = number.denominator % 2 and number.denominator > 1 and "/" in exponent.text
    is_positive = base == g.apply("exp", g.one) or (g.rational(base) or 0) > 0
    if is_odd_root and not is_positive:
        return real_power(g, base, number)
    return raise_to(g, base, exponent.node)


def negated(g: Graph, term: Term) -> Term:
    return Term(g.scale(-1, term.node), f"-{term.within(PRODUCT)}", PRODUCT)


def called(g: Graph, function: str, arguments: list[Term]) -> Term | None:
    """None if the function does not take this many arguments."""
    nodes, count = [argument.node for argument in arguments], len(arguments)
    text = f"{function}({', '.join(argument.text for argument in arguments)})"
    if function == "pow" and count == 2:
        return Term(_power(g, nodes[0], arguments[1]), text)
    if count == 1 and function in UNARY:
        return Term(UNARY[function](g, nodes[0]), text)
    if function in BINARY and (count == 2 or (count > 2 and function in ("max", "min"))):
        return Term(reduce(partial(BINARY[function], g), nodes), text)
    return None
