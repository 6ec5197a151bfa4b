"""A Pratt parser from a formula's text to a graph. The text is never evaluated."""

import difflib
import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce

from precond_cli.errors import InputError, parameter
from precond_cli.landscape.formula.functions import BINARY, UNARY, function_named, raise_to
from precond_cli.landscape.formula.graph import Graph
from precond_cli.landscape.formula.tokens import Token, plain_name, syntax_error, tokenize

MAX_DEPTH = 150  # Each level takes up to five of Python's 1000 frames.
MAX_VARIABLES = 100
_MAX_DIGITS = 400

_SUM, _PRODUCT, _POWER = 1, 2, 3
_BINDING = {"+": _SUM, "-": _SUM, "*": _PRODUCT, "/": _PRODUCT, "^": _POWER}
_CLOSERS = {"(": ")", "[": "]", "{": "}", "|": "|"}
_SHORT_NAME = re.compile(r"[^\W\d_]_?\d*")
_GREEK = "alpha beta gamma delta epsilon eta theta lambda mu nu rho sigma tau phi psi omega"


@dataclass(frozen=True)
class Formula:
    text: str
    graph: Graph
    root: int
    variables: tuple[str, ...]
    columns: tuple[str, ...]  # The names that stand for data.
    notes: tuple[str, ...]  # The readings that the user may not have meant.


def natural_order(name: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,30})", name))]


def parse(text: str, variables: Sequence[str] | None = None, data: Collection[str] = ()) -> Formula:
    """`variables` fixes their order. Names in `data` stand for columns of data instead."""
    declared = [plain_name(name) for name in variables or ()]
    notes: list[str] = []
    tokens = _without_left_side(tokenize(text))
    if len(tokens) == 1:
        raise InputError("the formula is empty", hint='try: precond hessian "x^2 - y^2"')
    reserved = {*declared, *data}
    tokens = _split_products(tokens, reserved, notes)
    names = sorted(_free_names(tokens, reserved), key=natural_order)
    columns = [name for name in names if name in data and name not in declared]
    found = [name for name in names if name not in columns]
    if len(declared or found) > MAX_VARIABLES:
        raise InputError(f"the formula has more than the limit of {MAX_VARIABLES} variables")
    graph = Graph()
    leaves = {name: graph.variable(i) for i, name in enumerate(declared or found)}
    leaves |= {name: graph.column(i) for i, name in enumerate(columns)}
    if variables is not None:
        _check_declared(declared, found)
    root = _Parser(text, tokens, graph, leaves, notes).formula()
    ordered = tuple(declared or found)
    shown = " ".join(text.split())
    return Formula(shown, graph, root, ordered, tuple(columns), tuple(dict.fromkeys(notes)))


def _check_declared(declared: list[str], found: list[str]) -> None:
    where = parameter("variables")
    for name in declared:
        if [token.kind for token in tokenize(name)] != ["name", "end"]:
            raise InputError(f"{name!r} is not a variable's name", where=where)
        if declared.count(name) > 1:
            raise InputError(f"{name} is listed twice", where=where)
    if missing := [name for name in found if name not in declared]:
        raise InputError(f"the formula also has {', '.join(missing)}", where=where)


def _without_left_side(tokens: list[Token]) -> list[Token]:
    """Drop a leading `L =` or `f(x, y) =`."""
    shape = "".join("n" if token.kind == "name" else token.text[:1] for token in tokens[:250])
    left = re.match(r"n(\(n(,n)*\))?=", shape)
    return tokens[left.end() :] if left else tokens


def _free_names(tokens: list[Token], reserved: set[str]) -> set[str]:
    names = {token.text for token in tokens if token.kind == "name"}
    built_in = {name for name in names if function_named(name) or name in ("pi", "e", "frac")}
    return names - (built_in - reserved)


def _split_products(tokens: list[Token], reserved: set[str], notes: list[str]) -> list[Token]:
    """Read `w1w2` as a product, and `xy` too where x and y are variables in their own right."""
    names = _free_names(tokens, reserved)
    known = names | reserved
    result = []
    for token in tokens:
        parts = _SHORT_NAME.findall(token.text) if token.text in names - reserved else []
        whole = len(parts) > 1 and "".join(parts) == token.text
        if whole and (known.issuperset(parts) or all(part[-1].isdigit() for part in parts)):
            notes.append(f"{token.text} was read as {'*'.join(parts)}")
            result += [token._replace(text=part) for part in parts]
        else:
            result.append(token)
    return result


class _Parser:
    def __init__(
        self, text: str, tokens: list[Token], graph: Graph, leaves: dict[str, int], notes: list[str]
    ) -> None:
        self.text, self.graph, self.leaves, self.notes = text, graph, leaves, notes
        self.unread = tokens[::-1]
        self.open: list[str] = []
        self.depth = 0
        self.last = tokens[0]

    @property
    def next(self) -> Token:
        return self.unread[-1]

    def take(self) -> Token:
        self.last = self.unread.pop()
        return self.last

    def error(self, token: Token, cause: str, advice: str = "") -> InputError:
        return syntax_error(self.text, token.position, cause, advice)

    def formula(self) -> int:
        try:
            root = self.expression()
        except InputError as error:  # The graph refuses without knowing the place.
            raise (error if error.where else self.error(self.last, error.cause)) from None
        if self.next.kind != "end":
            raise self.error(self.next, f"unexpected {self.next.text!r}")
        return root

    def starts_factor(self) -> bool:
        if self.next.text == "|":
            return self.open[-1:] != ["|"]
        return self.next.kind == "name" or self.next.text in _CLOSERS

    def expression(self, above: int = 0) -> int:
        """Read on while the operators bind tighter than `above`."""
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self.error(self.next, f"nesting deeper than the limit of {MAX_DEPTH}")
        g, left, operator = self.graph, self.operand(), ""
        while True:
            if self.next.kind == "number":
                raise self.error(self.next, "an operator is missing", "write * or ^ before it:")
            implied = self.starts_factor()
            if (_PRODUCT if implied else _BINDING.get(self.next.text, 0)) <= above:
                break
            if implied and operator == "/":
                self.notes.append("a/b c was read as (a/b)*c")
            operator = "*" if implied else self.take().text
            right = self.expression(_PRODUCT if operator == "^" else _BINDING[operator])
            combine = {"+": g.add, "-": g.subtract, "*": g.multiply, "/": g.divide}.get(operator)
            if not combine and self._is_cube_root(left, right):
                self.notes.append("a fractional power needs a base ≥ 0; cbrt(x) takes either sign")
            left = combine(left, right) if combine else raise_to(g, left, right)
            if (number := g.rational(left)) and abs(number) > sys.float_info.max:
                raise self.error(self.last, "a number is too large")
        self.depth -= 1
        return left

    def _is_cube_root(self, base: int, exponent: int) -> bool:
        """Such as x^(2/3), which textbooks define for negative x too."""
        number = self.graph.rational(exponent)
        return number is not None and number.denominator == 3 and self.graph.varies[base]

    def operand(self) -> int:
        token = self.take()
        if token.kind == "number":
            return self.number(token)
        if token.kind == "name":
            return self.name(token)
        if token.text in ("-", "+"):
            return self.graph.scale(-1 if token.text == "-" else 1, self.expression(_PRODUCT))
        if token.text in _CLOSERS:
            inner = self.bracketed(token, most=1)[0]
            return self.graph.apply("abs", inner) if token.text == "|" else inner
        cause = "the formula ends early" if token.kind == "end" else f"unexpected {token.text!r}"
        raise self.error(token, cause, "a number, a name or a bracket belongs here:")

    def number(self, token: Token) -> int:
        digits, _, exponent = token.text.lower().partition("e")
        if len(token.text) > _MAX_DIGITS:
            raise self.error(token, f"a number has more than {_MAX_DIGITS} digits")
        if abs(int(exponent or 0)) > 999 or (
            float(digits) and not 1e-307 < float(token.text) < 1e308
        ):
            raise self.error(token, "a number is outside 1e-307 to 1e308")
        return self.graph.constant(Fraction(token.text))

    def bracketed(self, opener: Token, most: int) -> list[int]:
        self.open.append(opener.text)
        items = [self.expression()]
        while self.next.text == "," and len(items) < most:
            self.take()
            items.append(self.expression())
        if self.next.kind == "end":
            raise self.error(opener, f"{opener.text!r} is never closed")
        if self.take().text != _CLOSERS[self.open.pop()]:
            raise self.error(self.last, f"unexpected {self.last.text!r}")
        return items

    def name(self, token: Token) -> int:
        if token.text in self.leaves:
            if self.next.text == "(":
                self.check_not_a_call(token)
            return self.leaves[token.text]
        if token.text == "pi":
            return self.graph.pi()
        if token.text == "e":
            self.notes.append("e is Euler's number; list it in --vars to make it a variable")
            return self.graph.apply("exp", self.graph.one)
        if token.text == "frac":
            return self.graph.divide(self.expression(_POWER), self.expression(_POWER))
        return self.call(token, function_named(token.text) or "")

    def check_not_a_call(self, token: Token) -> None:
        if _SHORT_NAME.fullmatch(token.text) or token.text.rstrip("_0123456789") in _GREEK.split():
            self.notes.append(f"{token.text}(…) was read as {token.text}*(…)")
            return
        similar = difflib.get_close_matches(token.text, [*UNARY, *BINARY], n=1)
        advice = f"did you mean {similar[0]}?" if similar else "for a product, write a *:"
        raise self.error(token, f"unknown function {token.text!r}", advice)

    def call(self, token: Token, function: str) -> int:
        g, exponent = self.graph, self.graph.one
        if self.next.text == "^":  # sin^2(x)
            self.take()
            exponent = self.expression(_PRODUCT)
            if (g.rational(exponent) or 0) <= 0:
                raise self.error(token, "an ambiguous power", "write asin(x), or sin(x)^-1:")
        if self.next.text in ("(", "[", "{"):
            arguments = self.bracketed(self.take(), most=MAX_VARIABLES)
        elif self.next.kind == "number" or self.starts_factor():  # sin 2x
            arguments = [self.expression(_PRODUCT)]
            while self.next.text in self.leaves or self.next.text == "pi":
                arguments = [g.multiply(arguments[0], self.expression(_PRODUCT))]
        else:
            raise self.error(token, f"{token.text} needs an argument", f"write {token.text}(x):")
        count = len(arguments)
        if count == 1 and function in UNARY:
            result = UNARY[function](g, arguments[0])
        elif function in BINARY and (count == 2 or (count > 2 and function in ("max", "min"))):
            result = reduce(partial(BINARY[function], g), arguments)
        else:
            wanted = "one argument" if function in UNARY else "two arguments"
            raise self.error(token, f"{token.text} takes {wanted}, not {count},")
        return raise_to(g, result, exponent)
