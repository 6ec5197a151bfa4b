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
_USUAL = "lr wd bias eps lam reg mse err loss logit logits"  # As names of single variables.
# The functions that books set without brackets. The longest come first.
_RUN_IN = r"(?:arc)?(?:sin|cos|tan)h?|sech|cot|sec|csc|exp|ln|log(?:_[0-9]+|_e)?|sqrt|cbrt|abs|relu"
_LETTER = r"[^\W\d_]"
_INDEX_FORMS = (
    r"_?[0-9]+",  # x1, x_1
    r"_[a-z](?=[a-z]_[a-z](?![a-z]))",  # The first index of x_iy_j.
    rf"_{_LETTER}[^\W_]*$",  # x_max, at the end of the word.
    r"\[[0-9]+\]",  # x[1]
)
_INDEX = f"(?:{'|'.join(_INDEX_FORMS)})"
_SHORT = re.compile(f"{_LETTER}{_INDEX}?")
_NOT_PRODUCTS = re.compile("o[nfr]|i[nfs]|at|to|d[a-z]")  # Prose, and differentials.
_FAMILIES = "abc", "pq", "st", "uvw", "wxyz"  # Letters that tend to be variables together.
# What follows a function's name: perhaps a power, as in σ^2 or σ^(2), and then a bracket.
_CALL = re.compile(r"(\^[({]?\d[)}]?)?\{?\(")


def is_built_in(name: str) -> bool:
    return bool(function_named(name)) or name in (*CONSTANTS, "frac")


def is_letter(name: str) -> bool:
    """Latin or Greek, with or without an index."""
    return bool(_SHORT.fullmatch(name)) or stem(name).lower() in _GREEK.split()


def stem(name: str) -> str:
    """The name without its index."""
    return re.split(r"[_\[0-9]", name)[0]


def with_sigmoids(tokens: list[Token], declared: Collection[str]) -> list[Token]:
    """σ is the sigmoid if it is always called, as in σ(w) or σ²(w), and else a variable."""
    places = [at for at, token in enumerate(tokens) if token.text in ("sigma", "σ")]
    if any(tokens[at].text in declared for at in places):
        return tokens
    following = ["".join(token.text for token in tokens[at + 1 : at + 6]) for at in places]
    if not all(_CALL.match(text) for text in following):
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
        alone = {t.text for t in tokens if t.is_name and is_letter(t.text)} - set(CONSTANTS)
        self._known = alone | set(declared)  # The names that are surely variables or data.
        self._piece = _piece_pattern(declared)

    def split(self) -> Iterator[Token]:
        """The tokens, with each word replaced by the names and numbers in it."""
        for at, token in enumerate(self._tokens):
            name = token.text
            if token.kind == "command" and not (is_built_in(name) or self._is_greek(token)):
                raise self._error(token, f"{self._typed(token)} is not understood")
            if token.kind != "word" or name in self._declared or is_built_in(name):
                yield token
                continue
            pieces = self._pieces(at)
            position = token.position
            for count, piece in enumerate(pieces, 1):
                # The word may have been typed with more characters, or fewer, than it has now.
                is_last = count == len(pieces)
                end = token.end if is_last else min(position + len(piece), token.end)
                yield Token("number" if piece.isdigit() else "name", piece, position, end)
                self._check_index(token, piece)
                position = end

    def _typed(self, token: Token) -> str:
        return self._text[token.position : token.end]

    def _is_greek(self, token: Token) -> bool:
        return self._text[token.position] == "\\" and stem(token.text).lower() in _GREEK.split()

    def _error(self, token: Token, cause: str, advice: str = "") -> InputError:
        return syntax_error(self._text, token.position, cause, advice)

    def _check_index(self, token: Token, name: str) -> None:
        """Pasting turns x³ into x3."""
        found = re.fullmatch(r"([a-z])([2-9])", name)
        if not found or name in self._declared or name not in self._typed(token):
            return
        letter, digit = found.groups()
        is_variable = letter in "xyzt" or letter in self._known
        has_lower_index = re.search(f"{letter}[01]", self._text)
        if is_variable and not has_lower_index:
            advice = f"write {letter}^{digit} for the power, or {letter}_{digit} for a variable:"
            raise self._error(token, f"{name} could be a power or a variable", advice)

    def _pieces(self, at: int) -> list[str]:
        """What the word at this place is read as: itself, or several pieces."""
        token = self._tokens[at]
        word = token.text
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
        if is_product:
            return pieces
        with_neighbours = self._tokens[max(at - 1, 0) : at + 2]
        is_among_words = sum(other.kind == "word" for other in with_neighbours) > 1
        if is_among_words and stem(word) not in _USUAL.split():
            advice = "leave out any words, or write a * for a product:"
            raise self._error(token, f"{word} could be a word or a variable", advice)
        return [word]

    def _is_product(self, at: int, pieces: list[str]) -> bool | None:
        """None if in doubt. The first rule that applies decides."""
        word = self._tokens[at].text
        is_exponential = pieces[-1] == "e" and self._tokens[at + 1].text == "^"  # As in te^t.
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
        if not unlikely:
            return True
        if is_exponential and len(letters) == 1 and self._tokens[at + 2].kind != "number":
            return True
        if any(map(function_named, pieces)):
            return _is_function_run_in(word, pieces, unlikely)
        return self._are_letters_a_product(at, letters)

    def _are_letters_a_product(self, at: int, letters: list[str]) -> bool | None:
        """For a word of letters alone, some of which are new. None if in doubt."""
        token = self._tokens[at]
        different = set(letters)
        if len(different) > 1 and any(different.issubset(family) for family in _FAMILIES):
            return True
        if len(letters) > 3:
            return False
        has_greek_name = any(len(stem(letter)) > 1 for letter in letters)
        if has_greek_name or _NOT_PRODUCTS.fullmatch(token.text):
            return None
        before = self._tokens[max(at - 1, 0)]
        has_coefficient = before.kind == "number" and before.end == token.position  # As in 2km.
        if self._is_latex or has_coefficient:
            return True if len(letters) <= 2 and "e" not in letters else None
        if any(letter in self._known or letter in "xyz" for letter in letters):
            return None
        writes_products_out = "*" in self._text
        return False if len(letters) > 2 or writes_products_out else None

    def _is_differential(self, word: str) -> bool:
        return len(word) == 2 and word[0] == "d" and "d" not in self._declared and self._is_latex

    def _is_likely(self, letter: str) -> bool:
        """Whether this piece looks like a variable, and not like a letter of a longer name."""
        return letter in self._known or letter in "xyz" or len(letter) > 1 or not letter.isascii()

    @cached_property
    def _is_latex(self) -> bool:
        return "\\" in self._text or "^{" in self._text


def _piece_pattern(declared: Collection[str]) -> re.Pattern[str]:
    """Matches one piece of a word. Earlier alternatives win, so the longer ones come first."""
    long_names = sorted((name for name in declared if not is_letter(name)), key=len, reverse=True)
    # The short Greek names, such as mu and eta, occur in too many words by chance.
    greek = "|".join(name for name in _GREEK.split() if len(name) > 3 or name == "phi")
    alternatives = [
        *map(re.escape, long_names),
        _RUN_IN,
        "pi",
        f"(?:{greek}){_INDEX}?",
        _SHORT.pattern,
        "[0-9]+",
    ]
    return re.compile("|".join(alternatives))


def _is_function_run_in(word: str, pieces: list[str], unlikely: list[str]) -> bool | None:
    """For a word with a function's name in it: asinx and tlnt are products, but cost may not be.

    `unlikely` are its letters that do not look like variables. None if in doubt.
    """
    last = pieces[-1]
    ends_in_variable = last not in unlikely or (last in "tuv" and word != "cost")
    has_one_new_letter = len(set(unlikely)) == 1 and "e" not in unlikely
    is_repeated = len(unlikely) > 1
    if has_one_new_letter and (ends_in_variable or is_repeated):
        return True
    return None if len(unlikely) <= 2 else False
