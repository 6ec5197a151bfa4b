"""A formula's text as tokens, from a keyboard, a slide, Python or LaTeX."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Literal, NamedTuple

from precond_cli.errors import InputError

MAX_LENGTH = 100_000

_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻"
_LOWER = str.maketrans(_RAISED, "0123456789+-")
_SPELLINGS = {
    **dict.fromkeys("−–—‐‑", "-"),
    **dict.fromkeys([*"·⋅×∗∙•", r"\cdot", r"\times"], "*"),
    **dict.fromkeys([*"÷∕⁄", r"\div"], "/"),
    **dict.fromkeys(["**", "ˆ"], "^"),
}
_NAMED = {"π": "pi", "√": "sqrt"}
_FRACTIONS = "½⅓⅔¼¾"
_LETTER = rf"(?![{_RAISED}{_FRACTIONS}πˆ])[^\W\d_]"
_TOKEN = re.compile(
    rf"""
      (?P<space>   \s+ | \$ | \\(?:left|right)(?![a-z]) | \\[,;!\ ] | [\u200b\u2061\u2062\ufeff] )
    | (?P<number>  (?:[0-9]+\.?[0-9]*|\.[0-9]+) (?:[eE][-+−]?[0-9]+)? )
    | (?P<raised>  [{_RAISED}]+ )
    | (?P<vulgar>  [{_FRACTIONS}] )
    | (?P<sign>    \*\* | \\(?:cdot|times|div)(?![a-z]) | [-+*/^()\[\]{{}}|,=−–—‐‑·⋅×∗∙•÷∕⁄ˆ] )
    | (?: \\ | (?:np|numpy|math|torch|jnp|sp|sympy|F)\. )?
      (?P<name>    [π√] | {_LETTER} (?: {_LETTER} | [0-9] | _\{{\w+\}} | _ | \[[0-9]+\] )* )
    """,
    re.VERBOSE,
)


class Token(NamedTuple):
    kind: Literal["number", "name", "sign", "end"]
    text: str
    position: int


def syntax_error(text: str, position: int, cause: str, advice: str = "") -> InputError:
    """An error whose hint shows the formula around `position`, with a caret under it."""
    start = max(0, position - 40)
    excerpt = "".join(c if c.isprintable() else " " for c in text[start : position + 30])
    lines = [advice or "look here:", f"  {excerpt}", f"  {' ' * (position - start)}^"]
    return InputError(f"{cause} at column {position + 1}", where="formula", hint="\n".join(lines))


def plain_name(name: str) -> str:
    """The spelling under which a variable is known: w₁ is w1, and w_{1} is w_1."""
    name = _NAMED.get(name, name)
    return unicodedata.normalize("NFKC", name).replace("{", "").replace("}", "")


def tokenize(text: str) -> list[Token]:
    if len(text) > MAX_LENGTH:
        raise InputError(f"the formula is longer than the limit of {MAX_LENGTH:,} characters")
    return [*_scan(text), Token("end", "", len(text.rstrip()))]


def _scan(text: str) -> Iterator[Token]:
    position = 0
    while position < len(text):
        match = _TOKEN.match(text, position)
        if not match:
            raise syntax_error(text, position, f"unexpected {text[position]!r}")
        if match["number"]:
            yield Token("number", match["number"].replace("−", "-"), position)
        elif match["name"]:
            yield Token("name", plain_name(match["name"]), position)
        elif match["sign"]:
            yield Token("sign", _SPELLINGS.get(match["sign"], match["sign"]), position)
        elif match["raised"] or match["vulgar"]:
            lowered = match[0].translate(_LOWER)
            spelled = f"^({lowered})" if match["raised"] else f"({plain_name(lowered)})"
            yield from (token._replace(position=position) for token in _scan(spelled))
        position = match.end()
