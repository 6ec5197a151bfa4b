"""What stands before a formula: `z = f(x, y) =`, `lambda x:`, `def f(x): return` or `@(x)`."""

import re
from typing import NamedTuple

from precond_cli.landscape.formula.tokens import Token

_KEYWORDS = {"lambda": "L", "def": "D", "return": "R"}
_LIST = "[nL](?:,[nL])*"
_BRACKETED = rf"\((\{{?{_LIST}\}}?)\)"
_PART = re.compile(rf"[nL](?:{_BRACKETED})?=|L({_LIST}):|Dn{_BRACKETED}:R|@{_BRACKETED}|R")
_LONGEST = 500


class Heading(NamedTuple):
    results: list[str]  # The names that are given to the formula's value.
    arguments: list[str]
    body: list[Token]


def split_heading(tokens: list[Token]) -> Heading:
    if _is_wrapped(tokens):
        tokens = [*tokens[1:-2], tokens[-1]]
    shape = "".join(
        _KEYWORDS.get(token.text, "n") if token.is_name else token.text[:1]
        for token in tokens[:_LONGEST]
    )
    results: list[str] = []
    arguments: list[str] = []
    start, is_matlab = 0, False
    while part := _PART.match(shape, start):
        if part.lastindex:
            listed = tokens[slice(*part.span(part.lastindex))]
            arguments = [token.text for token in listed if token.is_name]
        results += [tokens[start].text] * part[0].endswith("=")
        start, is_matlab = part.end(), is_matlab or part[0].startswith("@")
    body = tokens[start:]
    return Heading(results, arguments, _with_components(body, arguments) if is_matlab else body)


def _is_wrapped(tokens: list[Token]) -> bool:
    """Whether one pair of LaTeX's braces holds everything."""
    depth = 0
    for index, token in enumerate(tokens):
        depth += (token.text == "{") - (token.text == "}")
        if depth <= 0:
            return 0 < index == len(tokens) - 2
    return False


def _with_components(body: list[Token], arguments: list[str]) -> list[Token]:
    """MATLAB's x(1) becomes x_1."""
    result: list[Token] = []
    for token in body:
        result.append(token)
        match [last.text for last in result[-4:]]:
            case [name, "(", index, ")"] if name in arguments and index.isdecimal():
                result[-4:] = [Token("name", f"{name}_{index}", result[-4].position, token.end)]
    return result
