"""A Pratt parser, which refuses what readers would take in two ways.

`expression` reads operands and the operators between them, and calls itself for whatever binds
tighter. `in_doubt` makes the error for an ambiguity, from an example of each reading.
"""

import difflib
import re
import sys
from collections.abc import Collection
from fractions import Fraction
from itertools import pairwise

from precond_cli.errors import InputError
from precond_cli.landscape.arithmetic.graph import Graph
from precond_cli.landscape.formula.functions import BINARY, INVERSES, UNARY, function_named
from precond_cli.landscape.formula.names import is_letter, stem
from precond_cli.landscape.formula.terms import BINDING, PRODUCT, Term, called, combined, negated
from precond_cli.landscape.formula.tokens import FRACTIONS, Token, syntax_error

MAX_DEPTH = 150  # Each level takes up to six of Python's 1000 frames.
_MAX_DIGITS = 400
_MAX_DECIMAL_EXPONENT = 999
_CLOSERS = {"(": ")", "[": "]", "{": "}", "|": "|"}
_FUNCTION_LETTERS = ("f", "g", "h", "sigma", "σ", "phi", "φ", "gamma", "γ")


class Grammar:
    """`leaves` gives the node of each variable and column. The `declared` ones are surely such."""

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
        self.unread = tokens[::-1]  # A stack, with the next token on top.
        self.last = tokens[0]  # The token that was taken last.
        self.open: list[str] = []  # The brackets that are still to be closed.
        self.depth = 0
        # The names that are certainly not those of functions.
        never_called = (token.text for token, after in pairwise(tokens) if after.text != "(")
        self.values = {*declared, *never_called}

    @property
    def next(self) -> Token:
        return self.unread[-1]

    @property
    def after_next(self) -> Token:
        return self.unread[-2]

    def upcoming(self, count: int) -> list[Token]:
        """The next tokens in reading order; fewer if the formula ends."""
        return list(reversed(self.unread[-count:]))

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
        except InputError as error:
            if error.where:
                raise
            # The graph refuses without knowing the place.
            raise self.error(self.last, error.cause) from None
        if self.next.kind != "end":
            raise self.error(self.next, f"unexpected {self.next.text!r}")
        return whole

    def starts_factor(self) -> bool:
        if self.next.text == "|":
            is_closing = bool(self.open) and self.open[-1] == "|"
            return not is_closing
        return self.next.is_name or self.next.text in _CLOSERS

    def is_constant(self, term: Term) -> bool:
        return not (self.graph.varies[term.node] or self.graph.per_row[term.node])

    def expression(self, above: int = 0) -> Term:
        """Read on while the operators bind tighter than `above`."""
        left = self.operand()
        operator = ""  # The last one that was applied.
        was_constant = False  # Whether its left side was a constant.
        self.depth += 1
        while True:
            if self.next.kind == "number":
                raise self.error(self.next, "an operator is missing", "write * or ^ before it:")
            if operator == "^":
                self.check_end_of_exponent(has_constant_base=was_constant)
            is_implied_product = self.starts_factor()  # As in 2x.
            binding = PRODUCT if is_implied_product else BINDING.get(self.next.text, 0)
            if binding <= above:
                break
            if is_implied_product:
                self.check_implied_product(left, operator)
                operator = "*"
            else:
                operator = self.take().text
            was_constant = self.is_constant(left)
            # An exponent takes in further powers, so that a^b^c is a^(b^c).
            right = self.expression(above=PRODUCT if operator == "^" else binding)
            left = combined(self.graph, left, operator, right)
            number = self.graph.rational(left.node)
            if number and abs(number) > sys.float_info.max:
                raise self.error(self.last, "a number is too large")
        self.depth -= 1
        return left

    def check_implied_product(self, left: Term, last_operator: str) -> None:
        """1/2x is half of x, but a/bc and 2½ are in doubt."""
        if last_operator == "/" and self.graph.rational(left.node) is None:
            raise self.in_doubt("a/(b*c)", "(a/b)*c")
        if self.last.kind == "number" and self.starts_number_fraction():
            raise self.in_doubt("2 + 1/2", "2*(1/2)")

    def check_end_of_exponent(self, *, has_constant_base: bool) -> None:
        """Without brackets, the exponent of e^2x or of x^1/2 may be meant to go on."""
        if self.last.text in _CLOSERS.values():
            return
        if has_constant_base and self.next.text in self.leaves and self.touches_next():
            raise self.in_doubt("e^(2*x)", "e^2*x")
        if self.last.text == "1" and self.next.text == "/" and self.touches_next():
            raise self.in_doubt("x^(1/2)", "x/2")

    def touches_next(self) -> bool:
        return self.last.end == self.next.position

    def starts_number_fraction(self) -> bool:
        # \frac{1}{2} has seven tokens.
        ahead = "".join(token.text for token in self.upcoming(7) if token.text not in ("{", "}"))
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
        elif token.text == "+":
            term = self.expression(above=PRODUCT)
        elif token.text == "-":
            term = negated(self.graph, self.expression(above=PRODUCT))
        elif token.text in _CLOSERS:
            [term] = self.bracketed(token, is_list=False)
            if token.text == "|":
                term = self.called(token, "abs", [term])
        else:
            cause = f"unexpected {token.text!r}" if token.text else "the formula ends early"
            raise self.error(token, cause, "a number, a name or a bracket belongs here:")
        while self.next.kind == "method":
            term = self.method_call(term)
        self.depth -= 1
        return term

    def method_call(self, receiver: Term) -> Term:
        """As in x.pow(2), or x.exp()."""
        method = self.take()
        opener = self.take()
        arguments = [receiver]
        if self.next.text == ")":
            self.take()
        else:
            arguments += self.bracketed(opener)
        return self.called(method, self.known_function(method), arguments)

    def number(self, token: Token) -> Term:
        digits, _, exponent = token.text.lower().partition("e")
        if len(token.text) > _MAX_DIGITS:
            raise self.error(token, f"a number has more than {_MAX_DIGITS} digits")
        is_zero = float(digits) == 0
        is_in_range = is_zero or 1e-307 < float(token.text) < 1e308
        if not is_in_range or abs(int(exponent or 0)) > _MAX_DECIMAL_EXPONENT:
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
        closer = _CLOSERS[self.open.pop()]
        if self.take().text != closer:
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
        if token.kind == "command" and token.text == "sqrt" and self.next.text == "[":  # \sqrt[3]x
            [degree] = self.bracketed(self.take(), is_list=False)
            exponent = combined(g, Term(g.one, "1"), "/", degree)
            return combined(g, self.latex_argument(), "^", exponent)
        return self.call(token)

    def latex_argument(self) -> Term:
        """Without braces it is one character, so \\frac12 is a half."""
        token = self.next
        first_digit, other_digits = token.text[:1], token.text[1:]
        if token.kind == "number" and other_digits.isdigit():
            split = token.position + 1
            self.unread.pop()
            self.unread.append(token._replace(text=other_digits, position=split))
            self.unread.append(token._replace(text=first_digit, end=split))
        return self.operand()

    def check_not_a_call(self, token: Token) -> None:
        """A name before a bracket is a factor, unless it may be a function or have an index."""
        name = token.text
        if not is_letter(name) and name not in self.values:
            self.known_function(token)  # A longer name is refused as an unknown function.
        inside = self.after_next
        is_lone = self.upcoming(3)[-1].text == ")"  # The bracket holds one token.
        if is_lone and inside.kind == "number":
            raise self.in_doubt(f"{name}_{inside.text}", f"{name}*{inside.text}")
        if name not in self.values and (is_lone or stem(name).lower() in _FUNCTION_LETTERS):
            advice = "write the function out, or a * for a product:"
            raise self.error(token, f"{name} could be a function or a variable", advice)

    def check_not_a_symbol(self, token: Token) -> None:
        """E^x is Mathematica's exponential, and Δx is usually one quantity."""
        if token.text == "E" and self.next.text == "^" and self.after_next.kind != "number":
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
        function = self.known_function(token)
        exponent = None
        if self.next.text == "^":  # sin^2(x), or sin^-1(x)
            self.take()
            exponent = self.operand()
            number = self.graph.rational(exponent.node)
            if number == -1 and function in INVERSES:
                function = INVERSES[function]
                exponent = None
            elif number is None or number <= 0:
                raise self.error(token, "an ambiguous power", "write asin(x), or sin(x)^-1:")
        arguments = self.arguments(token, function)
        _, _, base = token.text.partition("_")  # As in log_2 and log_e.
        if base.isdigit():
            arguments.append(self.number(token._replace(text=base)))
        if function == "log" and len(arguments) == 2 and not base:
            result = self.logarithm_with_base(token, *arguments)
        else:
            result = self.called(token, function, arguments)
        return combined(self.graph, result, "^", exponent) if exponent else result

    def arguments(self, token: Token, function: str) -> list[Term]:
        if self.next.text in ("(", "[", "{"):
            arguments = self.bracketed(self.take())
            if self.last.text == "}" and self.next.text == "^" and function != "sqrt":
                raise self.in_doubt(f"{function}(x^2)", f"{function}(x)^2")  # Braces do not show.
            return arguments
        if self.next.kind == "number" or self.starts_factor():
            return [self.bare_argument(function)]
        raise self.error(token, f"{token.text} needs an argument", f"write {token.text}(x):")

    def logarithm_with_base(self, token: Token, first: Term, second: Term) -> Term:
        """Python has the base last. Mathematica, Julia and SQL have it first."""

        def to_base(value: Term, base: Term) -> Term:
            above, below = (self.called(token, "log", [term]) for term in (value, base))
            return combined(self.graph, above, "/", below)

        base_last = to_base(value=first, base=second)
        base_first = to_base(value=second, base=first)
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
        argument = self.expression(above=PRODUCT)
        while self.next.text in self.leaves or self.next.text == "pi":
            # As in "sin2 x".
            is_apart = is_attached and self.last.kind == "number" and not self.touches_next()
            if is_apart or function in ("sqrt", "cbrt"):
                raise self.in_doubt(f"{function}(2*x)", f"{function}(2)*x")
            argument = combined(self.graph, argument, "*", self.expression(above=PRODUCT))
        if self.is_constant(argument):
            if self.next.text == "(":
                raise self.in_doubt(f"{function}(2*(x + 1))", f"{function}(2)*(x + 1)")
        elif self.next.text == "/" and self.after_next.kind == "number" and function != "sqrt":
            raise self.in_doubt(f"{function}(x/2)", f"{function}(x)/2")
        return argument

    def called(self, token: Token, function: str, arguments: list[Term]) -> Term:
        if result := called(self.graph, function, arguments):
            return result
        wanted = "one argument" if function in UNARY else "two arguments"
        raise self.error(token, f"{token.text} takes {wanted}, not {len(arguments)},")
