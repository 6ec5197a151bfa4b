"""What stands before a formula: `z = f(x, y) =`, `lambda x:`, `def f(x): return` or `@(x)`."""

import re
from typing import NamedTuple

from precond_cli.landscape.formula.tokens import Token

# Headings are matched in an outline of the formula, which has one character for each token:
# L, D and R for these keywords, n for any other name, and else the token's first character.
_KEYWORDS = {"lambda": "L", "def": "D", "return": "R"}
_NAME = "[nL]"  # lambda may also be the Greek letter.
_LIST = f"{_NAME}(?:,{_NAME})*"
_BRACKETED = rf"\((\{{?{_LIST}\}}?)\)"
_PART = re.compile(  # Each form has at most one group: its list of arguments.
    rf"""
      {_NAME} (?:{_BRACKETED})? =   # z =   or   f(x, y) =
    | L ({_LIST}) :                 # lambda x, y:
    | D n {_BRACKETED} : R          # def f(x, y): return
    | @ {_BRACKETED}                # @(x, y)
    | R                             # return
    """,
    re.VERBOSE,
)
_LONGEST = 500  # In tokens.


class Heading(NamedTuple):
    results: list[str]  # The names that are given to the formula's value.
    arguments: list[str]
    body: list[Token]


def split_heading(tokens: list[Token]) -> Heading:
    """The last of the tokens marks the end, and stays in the body."""
    if _is_wrapped(tokens):
        _opener, *inside, _closer, end = tokens
        tokens = [*inside, end]
    outline = "".join(
        _KEYWORDS.get(token.text, "n") if token.is_name else token.text[:1]
        for token in tokens[:_LONGEST]
    )
    results: list[str] = []
    arguments: list[str] = []
    start = 0
    is_matlab = False
    while part := _PART.match(outline, start):
        if part.lastindex:
            listed = tokens[part.start(part.lastindex) : part.end(part.lastindex)]
            arguments = [token.text for token in listed if token.is_name]
        if part.group().endswith("="):
            results.append(tokens[start].text)
        if part.group().startswith("@"):
            is_matlab = True
        start = part.end()
    body = tokens[start:]
    if is_matlab:
        body = _with_components(body, arguments)
    return Heading(results, arguments, body)


def _is_wrapped(tokens: list[Token]) -> bool:
    """Whether one pair of LaTeX's braces holds everything."""
    if tokens[0].text != "{":
        return False
    depth = 0
    for index, token in enumerate(tokens):
        if token.text == "{":
            depth += 1
        elif token.text == "}":
            depth -= 1
        if depth == 0:
            return tokens[index + 1].kind == "end"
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
