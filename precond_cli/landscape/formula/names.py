"""Whether a word is one variable, or several names run together, as in `xy` and `xlnx`.

A word that could well be either is refused.
"""

import re
from collections.abc import Collection, Iterator
from functools import cached_property

from precond_cli.errors import InputError, parameter
from precond_cli.landscape.formula.functions import function_named
from precond_cli.landscape.formula.tokens import Token, syntax_error

CONSTANTS = ("pi", "e")
_GREEK = (
    "alpha beta gamma delta epsilon varepsilon zeta eta theta vartheta iota kappa lambda mu nu xi "
    "rho sigma tau upsilon phi varphi chi psi omega ell"
)
_USUAL = "lr wd bias eps lam reg mse err loss logit logits"
# Those that books set without brackets. The longest come first.
_RUN_IN = r"(?:arc)?(?:sin|cos|tan)h?|sech|cot|sec|csc|exp|ln|log(?:_[0-9]+|_e)?|sqrt|cbrt|abs|relu"
_INDEX = r"(?:_?[0-9]+|_[a-z](?=[a-z]_[a-z](?![a-z]))|_[^\W\d_][^\W_]*$|\[[0-9]+\])"
_SHORT = re.compile(rf"[^\W\d_]{_INDEX}?")
_NOT_PRODUCTS = re.compile("o[nfr]|i[nfs]|at|to|d[a-z]")  # Prose, and differentials.
_FAMILIES = "abc", "pq", "st", "uvw", "wxyz"


def is_built_in(name: str) -> bool:
    return bool(function_named(name)) or name in (*CONSTANTS, "frac")


def is_letter(name: str) -> bool:
    """Latin or Greek, with or without an index."""
    return bool(_SHORT.fullmatch(name)) or stem(name).lower() in _GREEK.split()


def stem(name: str) -> str:
    return re.split(r"[_\[0-9]", name)[0]


def with_sigmoids(tokens: list[Token], declared: Collection[str]) -> list[Token]:
    """σ is the sigmoid if it is always called, as in σ(w) or σ²(w), and else a variable."""
    places = [at for at, token in enumerate(tokens) if token.text in ("sigma", "σ")]
    if any(tokens[at].text in declared for at in places):
        return tokens
    following = ["".join(token.text for token in tokens[at + 1 : at + 6]) for at in places]
    if not all(re.match(r"(\^[({]?\d[)}]?)?\{?\(", text) for text in following):
        return tokens
    if all(text.startswith("^") for text in following):  # σ²(x + 1) alone is mostly a product.
        return tokens
    tokens = tokens.copy()
    for at in places:
        tokens[at] = tokens[at]._replace(kind="name", text="sigmoid")
    return tokens


class Words:
    """The `declared` names stay whole. If `is_closed`, the formula may have no others."""

    def __init__(
        self, text: str, tokens: list[Token], declared: Collection[str], *, is_closed: bool
    ) -> None:
        self._text = text
        self._tokens = tokens
        self._declared = declared
        self._is_closed = is_closed
        alone = {t.text for t in tokens if t.is_name and is_letter(t.text)} - {*CONSTANTS}
        self._known = alone | {*declared}
        long = sorted((name for name in declared if not is_letter(name)), key=len, reverse=True)
        greek = "|".join(name for name in _GREEK.split() if len(name) > 3 or name == "phi")
        self._piece = re.compile(
            "|".join([*map(re.escape, long), _RUN_IN, "pi", rf"(?:{greek}){_INDEX}?"])
            + rf"|{_SHORT.pattern}|[0-9]+"
        )

    def split(self) -> Iterator[Token]:
        for at, token in enumerate(self._tokens):
            name = token.text
            if token.kind == "command" and not (is_built_in(name) or self._is_greek(token)):
                typed = self._text[token.position : token.end]
                raise self._error(token, f"{typed} is not understood")
            if token.kind != "word" or name in self._declared or is_built_in(name):
                yield token
                continue
            position = token.position
            for piece in self._pieces(at):
                end = token.end if name == piece else min(position + len(piece), token.end)
                yield Token("number" if piece.isdigit() else "name", piece, position, end)
                self._check_index(token, piece)
                position, name = end, name[len(piece) :]

    def _is_greek(self, token: Token) -> bool:
        return self._text[token.position] == "\\" and stem(token.text).lower() in _GREEK.split()

    def _error(self, token: Token, cause: str, advice: str = "") -> InputError:
        return syntax_error(self._text, token.position, cause, advice)

    def _check_index(self, token: Token, name: str) -> None:
        """Pasting turns x³ into x3."""
        found, typed = re.fullmatch(r"([a-z])([2-9])", name), self._text[token.position : token.end]
        if not found or name in self._declared or name not in typed:
            return
        letter, digit = found.groups()
        if (letter in "xyzt" or letter in self._known) and not re.search(
            f"{letter}[01]", self._text
        ):
            advice = f"write {letter}^{digit} for the power, or {letter}_{digit} for a variable:"
            raise self._error(token, f"{name} could be a power or a variable", advice)

    def _pieces(self, at: int) -> list[str]:
        token, word = self._tokens[at], self._tokens[at].text
        pieces = self._piece.findall(word)
        if is_letter(word) or "".join(pieces) != word:
            return [word]
        if re.search("log[0-9]", word):
            advice = "write log_2(x) for a base, or log(2x):"
            raise self._error(token, f"the number in {word} could be a base or a factor", advice)
        is_product = self._is_product(at, pieces) if len(pieces) > 1 else False
        if is_product is None:
            advice = f"write {' '.join(pieces)}, or list {word} in {parameter('variables')}:"
            raise self._error(token, f"{word} could be one variable or a product", advice)
        beside = self._tokens[max(at - 1, 0) : at + 2]
        is_prose = not is_product and stem(word) not in _USUAL.split()
        if is_prose and sum(other.kind == "word" for other in beside) > 1:
            advice = "leave out any words, or write a * for a product:"
            raise self._error(token, f"{word} could be a word or a variable", advice)
        return pieces if is_product else [word]

    def _is_product(self, at: int, pieces: list[str]) -> bool | None:
        """None if in doubt."""
        word, after = self._tokens[at].text, self._tokens[at + 1 : at + 3]
        is_exponential = pieces[-1] == "e" and after[0].text == "^"
        factors = pieces[:-1] if is_exponential else pieces
        letters = [piece for piece in factors if is_letter(piece) or piece in self._known]
        unlikely = [letter for letter in letters if not self._is_likely(letter)]
        if self._known.issuperset(letters) and not self._is_differential(word):
            return True
        if stem(word) in _USUAL.split():
            return False
        if self._is_closed:
            return len(letters) <= 3  # Either way, a name is then refused as undeclared.
        if self._is_differential(word):
            return None
        if not unlikely or (len(letters) == 1 and is_exponential and after[1].kind != "number"):
            return True
        if any(map(function_named, pieces)):
            ends_well = pieces[-1] not in unlikely or (pieces[-1] in "tuv" and word != "cost")
            if len({*unlikely}) == 1 and "e" not in unlikely and (ends_well or unlikely[1:]):
                return True
            return None if len(unlikely) <= 2 else False
        return self._are_letters_a_product(at, letters)

    def _are_letters_a_product(self, at: int, letters: list[str]) -> bool | None:
        token, before = self._tokens[at], self._tokens[max(at - 1, 0)]
        if len({*letters}) > 1 and any({*letters} <= {*family} for family in _FAMILIES):
            return True
        if len(letters) > 3:
            return False
        if _NOT_PRODUCTS.fullmatch(token.text) or any(len(stem(each)) > 1 for each in letters):
            return None
        if self._is_latex or (before.kind == "number" and before.end == token.position):
            return (len(letters) <= 2 and "e" not in letters) or None
        is_hinted = any(letter in self._known or letter in "xyz" for letter in letters)
        return False if not is_hinted and (len(letters) > 2 or "*" in self._text) else None

    def _is_differential(self, word: str) -> bool:
        return len(word) == 2 and word[0] == "d" and "d" not in self._declared and self._is_latex

    def _is_likely(self, letter: str) -> bool:
        return letter in self._known or letter in "xyz" or len(letter) > 1 or not letter.isascii()

    @cached_property
    def _is_latex(self) -> bool:
        return "\\" in self._text or "^{" in self._text
