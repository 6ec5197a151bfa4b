"""A Pratt parser, which refuses what readers would take in two ways."""

import difflib
import re
import sys
from collections.abc import Collection
from fractions import Fraction
from itertools import pairwise

from precond_cli.errors import InputError
from precond_cli.landscape.formula.functions import BINARY, INVERSES, UNARY, function_named
from precond_cli.landscape.formula.graph import Graph
from precond_cli.landscape.formula.names import is_letter, stem
from precond_cli.landscape.formula.terms import BINDING, PRODUCT, Term, called, combined, negated
from precond_cli.landscape.formula.tokens import FRACTIONS, Token, syntax_error

MAX_DEPTH = 150  # Each level takes up to six of Python's 1000 frames.
_MAX_DIGITS = 400
_CLOSERS = {"(": ")", "[": "]", "{": "}", "|": "|"}
_FUNCTION_LETTERS = ("f", "g", "h", "sigma", "σ", "phi", "φ", "gamma", "γ")


class Grammar:
    def __init__(
        self,
        text: str,
        tokens: list[Token],
        graph: Graph,
        leaves: dict[str, int],
        declared: Collection[str],
    ) -> None:
        self.text = text
        self.graph = graph
        self.leaves = leaves
        self.declared = declared
        self.notes: list[str] = []
        self.unread, self.last = tokens[::-1], tokens[0]
        self.open: list[str] = []
        self.depth = 0
        # The names that are certainly not those of functions.
        self.values = {*declared, *(a.text for a, b in pairwise(tokens) if b.text != "(")}

    @property
    def next(self) -> Token:
        return self.unread[-1]

    def take(self) -> Token:
        self.last = self.unread.pop()
        return self.last

    def error(self, token: Token, cause: str, advice: str = "") -> InputError:
        return syntax_error(self.text, token.position, cause, advice)

    def in_doubt(self, one: str, other: str) -> InputError:
        return self.error(self.next, "this can be read in two ways", f"write as {one} or {other}:")

    def formula(self) -> Term:
        try:
            whole = self.expression()
        except InputError as error:  # The graph refuses without knowing the place.
            raise (error if error.where else self.error(self.last, error.cause)) from None
        if self.next.kind != "end":
            raise self.error(self.next, f"unexpected {self.next.text!r}")
        return whole

    def starts_factor(self) -> bool:
        if self.next.text == "|":
            return self.open[-1:] != ["|"]
        return self.next.is_name or self.next.text in _CLOSERS

    def is_constant(self, term: Term) -> bool:
        return not (self.graph.varies[term.node] or self.graph.per_row[term.node])

    def expression(self, above: int = 0) -> Term:
        """Read on while the operators bind tighter than `above`."""
        left = self.operand()
        operator = ""
        was_constant = False
        self.depth += 1
        while True:
            if self.next.kind == "number":
                raise self.error(self.next, "an operator is missing", "write * or ^ before it:")
            implied = self.starts_factor()
            if operator == "^":
                self.check_end_of_exponent(was_constant)
            if (PRODUCT if implied else BINDING.get(self.next.text, 0)) <= above:
                break
            if implied and operator == "/" and self.graph.rational(left.node) is None:
                raise self.in_doubt("a/(b*c)", "(a/b)*c")
            if implied and self.last.kind == "number" and self.starts_number_fraction():
                raise self.in_doubt("2 + 1/2", "2*(1/2)")
            operator, was_constant = "*" if implied else self.take().text, self.is_constant(left)
            right = self.expression(PRODUCT if operator == "^" else BINDING[operator])
            left = combined(self.graph, left, operator, right)
            if (number := self.graph.rational(left.node)) and abs(number) > sys.float_info.max:
                raise self.error(self.last, "a number is too large")
        self.depth -= 1
        return left

    def check_end_of_exponent(self, has_constant_base: bool) -> None:
        if self.last.text in _CLOSERS.values():
            return
        if has_constant_base and self.next.text in self.leaves and self.touches_next():
            raise self.in_doubt("e^(2*x)", "e^2*x")
        if self.last.text == "1" and self.next.text == "/" and self.touches_next():
            raise self.in_doubt("x^(1/2)", "x/2")

    def touches_next(self) -> bool:
        return self.last.end == self.next.position

    def starts_number_fraction(self) -> bool:
        ahead = "".join(token.text for token in self.unread[:-8:-1] if token.text not in "{}")
        is_latex = re.match(r"frac\d\d", ahead) is not None
        return is_latex or self.text[self.next.position] in FRACTIONS

    def operand(self) -> Term:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self.error(self.next, f"nesting deeper than the limit of {MAX_DEPTH}")
        token = self.take()
        if token.kind == "number":
            term = self.number(token)
        elif token.is_name:
            term = self.name(token)
        elif token.text in ("-", "+"):
            term = self.expression(PRODUCT)
            term = negated(self.graph, term) if token.text == "-" else term
        elif token.text in _CLOSERS:
            [term] = self.bracketed(token, is_list=False)
            term = self.called(token, "abs", [term]) if token.text == "|" else term
        else:
            cause = f"unexpected {token.text!r}" if token.text else "the formula ends early"
            raise self.error(token, cause, "a number, a name or a bracket belongs here:")
        while self.next.kind == "method":  # x.pow(2)
            method, opener = self.take(), self.take()
            more = [] if self.next.text == ")" and self.take() else self.bracketed(opener)
            term = self.called(method, self.known_function(method), [term, *more])
        self.depth -= 1
        return term

    def number(self, token: Token) -> Term:
        digits, _, exponent = token.text.lower().partition("e")
        if len(token.text) > _MAX_DIGITS:
            raise self.error(token, f"a number has more than {_MAX_DIGITS} digits")
        if abs(int(exponent or 0)) > 999 or (
            float(digits) and not 1e-307 < float(token.text) < 1e308
        ):
            raise self.error(token, "a number is outside 1e-307 to 1e308")
        return Term(self.graph.constant(Fraction(token.text)), token.text)

    def bracketed(self, opener: Token, *, is_list: bool = True) -> list[Term]:
        self.open.append(opener.text)
        items = [self.expression()]
        while is_list and self.next.text == ",":
            self.take()
            items.append(self.expression())
        if self.next.kind == "end":
            raise self.error(opener, f"{opener.text!r} is never closed")
        if self.take().text != _CLOSERS[self.open.pop()]:
            raise self.error(self.last, f"unexpected {self.last.text!r}")
        return items

    def name(self, token: Token) -> Term:
        g = self.graph
        if token.text in self.leaves:
            if self.next.text == "(":
                self.check_not_a_call(token)
            elif token.text not in self.declared:
                self.check_not_a_symbol(token)
            return Term(self.leaves[token.text], token.text)
        if token.text == "pi":
            return Term(g.pi(), "pi")
        if token.text == "e":
            self.notes.append("e is Euler's number; list it in --vars to make it a variable")
            return Term(g.apply("exp", g.one), "e")
        if token.text == "frac":
            return combined(g, self.latex_argument(), "/", self.latex_argument())
        if token[:2] == ("command", "sqrt") and self.next.text == "[":
            [degree] = self.bracketed(self.take(), is_list=False)
            exponent = combined(g, Term(g.one, "1"), "/", degree)
            return combined(g, self.latex_argument(), "^", exponent)
        return self.call(token)

    def latex_argument(self) -> Term:
        """Without braces it is one character, so \\frac12 is a half."""
        token = self.next
        if token.kind == "number" and token.text[1:].isdigit():
            rest = token._replace(text=token.text[1:], position=token.position + 1)
            self.unread[-1:] = rest, token._replace(text=token.text[0], end=rest.position)
        return self.operand()

    def check_not_a_call(self, token: Token) -> None:
        name, inside = token.text, self.unread[-2:-4:-1]
        if not is_letter(name) and name not in self.values:
            self.known_function(token)
        is_lone = inside[-1].text == ")"
        if is_lone and inside[0].kind == "number":
            raise self.in_doubt(f"{name}_{inside[0].text}", f"{name}*{inside[0].text}")
        if name not in self.values and (is_lone or stem(name).lower() in _FUNCTION_LETTERS):
            advice = "write the function out, or a * for a product:"
            raise self.error(token, f"{name} could be a function or a variable", advice)

    def check_not_a_symbol(self, token: Token) -> None:
        """E^x is Mathematica's exponential, and Δx is usually one quantity."""
        if token.text == "E" and self.next.text == "^" and self.unread[-2].kind != "number":
            raise self.in_doubt("e^x", "pow(E, x)")
        if token.text in ("Delta", "Δ") and self.next.is_name:
            raise self.in_doubt("Delta_x", "Delta*x")

    def known_function(self, token: Token) -> str:
        if function := function_named(token.text):
            return function
        similar = difflib.get_close_matches(token.text, [*UNARY, *BINARY], n=1)
        advice = f"did you mean {similar[0]}?" if similar else "for a product, write a *:"
        raise self.error(token, f"unknown function {token.text!r}", advice)

    def call(self, token: Token) -> Term:
        function, exponent = self.known_function(token), None
        if self.next.text == "^":  # sin^2(x)
            self.take()
            exponent = self.operand()
            number = self.graph.rational(exponent.node) or 0
            if number == -1 and function in INVERSES:
                function, exponent = INVERSES[function], None
            elif number <= 0:
                raise self.error(token, "an ambiguous power", "write asin(x), or sin(x)^-1:")
        if self.next.text in ("(", "[", "{"):
            arguments = self.bracketed(self.take())
            if self.last.text == "}" and self.next.text == "^" and function != "sqrt":
                raise self.in_doubt(f"{function}(x^2)", f"{function}(x)^2")
        elif self.next.kind == "number" or self.starts_factor():
            arguments = [self.bare_argument(function)]
        else:
            raise self.error(token, f"{token.text} needs an argument", f"write {token.text}(x):")
        if (base := token.text.partition("_")[2]).isdigit():  # log_2
            arguments.append(self.number(token._replace(text=base)))
        if function == "log" and len(arguments) == 2 and not base:
            result = self.logarithm_with_base(token, *arguments)
        else:
            result = self.called(token, function, arguments)
        return combined(self.graph, result, "^", exponent) if exponent else result

    def logarithm_with_base(self, token: Token, first: Term, second: Term) -> Term:
        """Python has the base last. Mathematica, Julia and SQL have it first."""

        def to_base(value: Term, base: Term) -> Term:
            above, below = (self.called(token, "log", [term]) for term in (value, base))
            return combined(self.graph, above, "/", below)

        base_last, base_first = to_base(first, second), to_base(second, first)
        is_mathematica = self.last.text == "]"
        if is_mathematica and token.text == "Log":
            return base_first
        seems_first = self.is_constant(first) and not self.is_constant(second)
        if token.kind != "command" and (is_mathematica or seems_first):
            advice = f"write as {base_first.text} or {base_last.text}:"
            raise self.error(token, "the base can be read in two ways", advice)
        return base_last

    def bare_argument(self, function: str) -> Term:
        """As in sin 2x cos y."""
        is_attached = self.touches_next()
        argument = self.expression(PRODUCT)
        while self.next.text in self.leaves or self.next.text == "pi":
            is_apart = is_attached and self.last.kind == "number" and not self.touches_next()
            if is_apart or function in ("sqrt", "cbrt"):
                raise self.in_doubt(f"{function}(2*x)", f"{function}(2)*x")
            argument = combined(self.graph, argument, "*", self.expression(PRODUCT))
        if self.is_constant(argument):
            if self.next.text == "(":
                raise self.in_doubt(f"{function}(2*(x + 1))", f"{function}(2)*(x + 1)")
        elif self.next.text == "/" and self.unread[-2].kind == "number" and function != "sqrt":
            raise self.in_doubt(f"{function}(x/2)", f"{function}(x)/2")
        return argument

    def called(self, token: Token, function: str, arguments: list[Term]) -> Term:
        if result := called(self.graph, function, arguments):
            return result
        wanted = "one argument" if function in UNARY else "two arguments"
        raise self.error(token, f"{token.text} takes {wanted}, not {len(arguments)},")
