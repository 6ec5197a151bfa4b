"""A formula's text as tokens, from a keyboard, a slide, Python, MATLAB or LaTeX."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Literal, NamedTuple

from precond_cli.errors import InputError

MAX_LENGTH = 100_000
_SHOWN_BEFORE = 40  # Characters around the place of an error.
_SHOWN_AFTER = 30
_LONGEST_ENDING = 60

_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻"
_LOWER = str.maketrans(_RAISED, "0123456789+-")
_SPELLINGS = {
    **dict.fromkeys("−–—‐‑", "-"),
    **dict.fromkeys([*"·⋅×∗∙•", ".*", r"\cdot", r"\times", r"\ast"], "*"),
    **dict.fromkeys([*"÷∕⁄", "./", r"\div"], "/"),
    **dict.fromkeys(["**", "ˆ", ".^"], "^"),
    **dict.fromkeys(["∣", r"\lvert", r"\rvert", r"\vert"], "|"),
    r"\{": "(",
    r"\}": ")",
    ":=": "=",
}
_NAMED = {"π": "pi", "Pi": "pi", "PI": "pi", "√": "sqrt", "∛": "cbrt"}
FRACTIONS = "½⅓⅔¼¾"
_LETTER = rf"(?![{_RAISED}{FRACTIONS}πˆ])[^\W\d_]"  # Unicode counts the former as letters.
_UPRIGHT = r"\\(?:text|mathrm|mathit|mathcal|operatorname)"
ACCENTS = ("hat", "bar", "tilde")
_ACCENT = rf"\\(?:wide)?({'|'.join(ACCENTS)})(?![a-zA-Z])"  # \hat, \widehat
_SYMBOL = rf"(?:\\[a-zA-Z]+|{_LETTER})"  # \alpha, x
_SUBSCRIPT = rf"_\{{\ *(?:\w+|{_UPRIGHT}\{{\w+\}})\ *\}}"  # _{12}, _{\text{max}}
_INDEX = rf"(?:{_SUBSCRIPT}|_[0-9]+|_[a-zA-Z])"
_BRACED = rf"\{{[ ]*{_SYMBOL}{_INDEX}?[ ]*\}}"  # {x_1}
_LIBRARY = r"(?:np|numpy|math|Math|torch|jnp|jax|tf|sp|sympy|scipy|special|nn|functional|F)\."
_LAYOUT = r"left|right|[bB]igg?[lr]?|(?:display|text)style|q?quad|nonumber"
_TOKEN = re.compile(
    rf"""
      (?P<space>   \s+ | [$`~] | &(?==) | \\(?:{_LAYOUT})(?![a-zA-Z]) | \\[,:;!\ ()\[\]]
                   | \\(?:begin|end)\{{(?:equation|align)\*?\}} | [\u200b\u2061\u2062\ufeff] )
    | (?P<number>  (?:[0-9]+\.?[0-9]*|\.[0-9]+) (?:[eE][-+−]?[0-9]+)? )
    | (?P<upright> (?: {_UPRIGHT}\{{ | \{{\\rm[ ]+ ) [a-zA-Z]+\}} {_INDEX}? )
    | (?P<raised>  [{_RAISED}]+ )
    | (?P<vulgar>  [{FRACTIONS}] )
    | (?P<sign>    \*\* | := | \.[*/^] | \\[{{}}] | \\(?:cdot|times|ast|div|[lr]?vert)(?![a-zA-Z])
                   | [-+*/^()\[\]{{}}|∣,=:@−–—‐‑·⋅×∗∙•÷∕⁄ˆ] )
    | \.(?P<method> [a-z]\w* ) (?=\()
    | (?P<command> (?:{_LIBRARY})+ \w+ )
    | (?P<accent>  {_ACCENT} [ ]* (?: {_SYMBOL} | {_BRACED} | \{{ [ ]* {_BRACED} [ ]* \}} )
                   {_INDEX}? )
    | (?P<tex>     \\[a-zA-Z]+ {_INDEX}? )
    | (?P<word>    [π√∛]
                   | {_LETTER} (?: {_LETTER} | [0-9] | _(?!\{{) | \[[0-9]+\] )* (?:{_SUBSCRIPT})? )
    """,
    re.VERBOSE,
)
# LaTeX's braces are invisible, and editors put them around brackets and before subscripts.
_IDLE_BRACES = re.compile(r"\{([()\[\]|])\}|(?<!\^)\{ *(\\?[a-zA-Z]+)\}(?=_)")
_BOLD = r"bf|mathbf|boldsymbol|bm"
# {\rm word} is left, since it holds the word together.
_FONT = re.compile(rf"\\(?:{_BOLD}|it|sf|cal|mathsf|rm(?! +[a-zA-Z]+\}}))(?![a-zA-Z])")
_TRANSPOSE = re.compile(r"\^\s*\{?\s*(?:\\[a-z]+[ {])?T(?![a-z])")  # ^T, ^{\mathsf T}
# Punctuation after which only spaces and the closing marks of Markdown or LaTeX follow.
_ENDING = re.compile(r"[.,;](?=(?:[\s$`}]|\\[\])]|\\end\{\w+\*?\})*$)")

TokenKind = Literal["number", "word", "name", "command", "method", "sign", "end"]


class Token(NamedTuple):
    """A word may be several names run together. A command is from LaTeX or from a library."""

    kind: TokenKind
    text: str
    position: int
    end: int

    @property
    def is_name(self) -> bool:
        return self.kind in ("word", "name", "command")


def syntax_error(text: str, position: int, cause: str, advice: str = "") -> InputError:
    """An error whose hint shows the formula around `position`, with a caret under it."""
    start = max(0, position - _SHOWN_BEFORE)
    excerpt = "".join(c if c.isprintable() else " " for c in text[start : position + _SHOWN_AFTER])
    lines = [advice or "look here:", f"  {excerpt}", f"  {' ' * (position - start)}^"]
    return InputError(f"{cause} at column {position + 1}", where="formula", hint="\n".join(lines))


def plain_name(name: str) -> str:
    """The spelling under which a name is known: w₁ is w1, w_{1} is w_1, and \\hat{y} is y_hat."""
    name = re.sub(rf"{_ACCENT}[ {{]*({_SYMBOL})", r"\2_\1", name)
    name = re.sub("log(?=[₀-₉])", "log_", name)
    name = re.sub(rf"{_UPRIGHT}|\\rm |[\\{{}} ]", "", name)
    return _NAMED.get(name) or unicodedata.normalize("NFKC", name)


def tokenize(text: str) -> list[Token]:
    if len(text) > MAX_LENGTH:
        raise InputError(f"the formula is longer than the limit of {MAX_LENGTH:,} characters")
    # Whatever is dropped leaves spaces, so that positions stay those of the typed text.
    bare = _without_fonts(text)
    bare = _without_idle_braces(bare)
    bare = _without_ending(bare)
    length = len(text.rstrip())
    return [*_scan(bare), Token("end", "", length, length)]


def _without_idle_braces(text: str) -> str:
    def unwrapped(found: re.Match[str]) -> str:
        bracket, name = found.groups()
        return (bracket or name).rjust(len(found.group()))

    return _IDLE_BRACES.sub(unwrapped, text)


def _without_ending(text: str) -> str:
    """Without the punctuation that ends the sentence or the statement that held the formula."""
    ending = _ENDING.search(text, pos=max(0, len(text) - _LONGEST_ENDING))
    if ending is None:
        return text
    return f"{text[: ending.start()]} {text[ending.end() :]}"


def _without_fonts(text: str) -> str:
    transpose = _TRANSPOSE.search(text)
    if transpose and re.search(rf"\\(?:{_BOLD})", text):
        advice = "variables are numbers, so write a product of vectors out:"
        raise syntax_error(text, transpose.start(), "this could be a transpose", advice)
    return _FONT.sub(lambda found: " " * len(found[0]), text)


def _scan(text: str) -> Iterator[Token]:
    position = 0
    while position < len(text):
        match = _TOKEN.match(text, position)
        if not match:
            raise syntax_error(text, position, f"unexpected {text[position]!r}")
        found = match.group()
        end = match.end()
        match match.lastgroup:
            case "number":
                yield Token("number", found.replace("−", "-"), position, end)
            case "word":
                yield Token("word", plain_name(found), position, end)
            case "upright" | "accent":
                yield Token("name", plain_name(found), position, end)
            case "command" | "tex":
                _library, _, name = found.rpartition(".")
                name = re.sub("^[dtc]frac$", "frac", plain_name(name))
                if found == r"\Pi":  # The capital letter, and not Mathematica's Pi.
                    name = "Pi"
                yield Token("command", name, position, end)
            case "method":
                yield Token("method", match["method"], position, end)
            case "sign":
                yield Token("sign", _SPELLINGS.get(found, found), position, end)
            case "raised" | "vulgar":  # ² is read as ^(2), and ½ as (1/2).
                lowered = found.translate(_LOWER)
                plain = f"^({lowered})" if match["raised"] else f"({plain_name(lowered)})"
                yield from (part._replace(position=position, end=end) for part in _scan(plain))
        position = end
