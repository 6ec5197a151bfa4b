"""How a matrix was rounded before it was stored, as far as its values show.

A rounding puts every value on a grid. Numbers that somebody typed lie on coarse grids too, and are
exact. So a grid counts only if most of the different values need its last place, and together they
are more than anybody would type: each scores by its length, and the scores must reach `_ENOUGH`.
"""

from typing import NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.floats import EPSILON, FloatArray, Mask

_ENOUGH = 9
_SMALL_INTEGERS = 100
_SINGLE_EPSILON = 2.0**-23
# The most digits that can be told from chance, in values of float32 and of float64.
_SINGLE_DIGITS, _DOUBLE_DIGITS = 6, 12


class Rounding(NamedTuple):
    name: str  # As in "rounded to 3 decimals".
    errors: FloatArray | None  # The most by which each entry is off, apart from `roundoff`.
    roundoff: float = 0.0  # Of a binary type, in which the matrix was probably computed too.


class _BinaryType(NamedTuple):
    name: str
    bits: int
    least_step: float

    @property
    def roundoff(self) -> float:
        return 2.0**-self.bits

    def steps_at(self, sizes: FloatArray) -> FloatArray:
        steps: FloatArray = np.maximum(np.ldexp(self.roundoff, np.frexp(sizes)[1]), self.least_step)
        return steps


_BFLOAT16 = _BinaryType("bfloat16", bits=8, least_step=2.0**-133)
_FLOAT16 = _BinaryType("float16", bits=11, least_step=2.0**-24)
_FLOAT32 = _BinaryType("float32", bits=24, least_step=2.0**-149)


@np.errstate(all="ignore")
def may_be_rounded(stack: FloatArray, roundoff: float) -> Mask:
    """A quick look at a few entries of each matrix, which rules out nearly all that are not."""
    few = abs(np.concatenate([stack[:, 0, :4], stack[:, -1, -4:]], axis=1)).astype(float)
    few[few == 0] = 1
    if roundoff < _FLOAT32.roundoff:
        is_narrow = _is_single(few)
        is_short = _has_digits(few, _DOUBLE_DIGITS, 4 * EPSILON)
    else:
        # Every bfloat16 has the bits of a float16, though it may lie outside its range.
        is_narrow = np.ldexp(np.frexp(few)[0], _FLOAT16.bits) % 1 == 0
        is_short = _has_digits(few, _SINGLE_DIGITS, _SINGLE_EPSILON)
    return np.asarray(is_narrow.all(axis=1) | is_short.all(axis=1))


@np.errstate(all="ignore")
def rounding_of(H: FloatArray, roundoff: float) -> Rounding | None:
    """The rounding that H shows beyond that of its stored type, which has this unit roundoff."""
    sizes = np.unique(abs(H[H != 0]))
    if len(sizes) < 2 or (sizes[-1] < _SMALL_INTEGERS and not (sizes % 1).any()):
        return None
    decimals = _Decimals(sizes)
    for binary in (_BFLOAT16, _FLOAT16):
        if binary.roundoff > roundoff and _is_on_binary_grid(decimals, binary):
            errors = np.full(H.shape, binary.least_step / 2)
            if (sizes % binary.steps_at(sizes)).any():  # It was printed as well.
                errors += decimals.steps_at(H) / 2
            return Rounding(binary.name, errors, binary.roundoff)
    if decimals.seem_rounded():
        return Rounding(decimals.name(), decimals.steps_at(H) / 2)
    if _FLOAT32.roundoff > roundoff and _is_on_binary_grid(decimals, _FLOAT32):
        return Rounding(_FLOAT32.name, None, _FLOAT32.roundoff)
    return None


class _Decimals:
    """The different sizes of a matrix's entries, as they are written."""

    def __init__(self, sizes: FloatArray) -> None:
        self.sizes = sizes
        self.digits = _significant_digits(sizes)
        self.places = _decade(sizes) + 1 - self.digits  # The power of ten of the last digit.
        self.steps = self.steps_at(sizes)

    def steps_at(self, values: FloatArray) -> FloatArray:
        """The grid's step at these values. It suits both %.3f and %.3g, by taking the coarser."""
        place = np.full(values.shape, self.places.min())
        if self.digits.max() > 1:  # Numbers such as 0.5, 2 and 10 are not the work of %.1g.
            place = np.maximum(place, _decade(abs(values)) + 1 - self.digits.max())
        steps: FloatArray = 10.0**place
        return steps

    def seem_rounded(self) -> bool:
        digits, places = self.digits, self.places
        if not np.isfinite(digits).all():
            return False
        multiples = (self.sizes / self.steps).round()
        if not (multiples % 5).any():  # Halves and quarters.
            return False
        if places.min() >= 0:
            scores = np.where(digits >= 3, 2, 1)
            scores[self.sizes < _SMALL_INTEGERS] = 0
        else:  # 0.7 and 1.7 score 1, 0.17 scores 2, 0.017 scores 3, and 1.17 scores 4.
            scores = np.where(digits == 2, np.clip(-places, 1, 3), 1)
            scores[digits >= 3] = np.where(places[digits >= 3] < 0, 4, 2)
        return _is_convincing(multiples % 10 != 0, scores)

    def name(self) -> str:
        digits, place = self.digits.max(), self.places.min()
        if (self.digits == digits).sum() > (self.places == place).sum():
            return f"{digits:.0f} significant digits"
        if place >= 0:
            return "whole numbers"
        return "1 decimal" if place == -1 else f"{-place:.0f} decimals"


def _is_on_binary_grid(decimals: _Decimals, binary: _BinaryType) -> bool:
    sizes = decimals.sizes
    steps = binary.steps_at(sizes)
    multiples = (sizes / steps).round()
    gaps = abs(sizes - multiples * steps)
    needs_last_bits = multiples % 8 != 0
    if gaps.any():
        # Values that were printed in turn are only close to the grid, or as close as a float32.
        blur = 0.501 * decimals.steps + sizes * _SINGLE_EPSILON / 2
        if (gaps > blur).any():
            return False
        needs_last_bits &= blur < steps / 16
    # Halves and quarters have more decimal digits than other numbers that are typed.
    scores = np.where(decimals.digits >= 3, 2, 1)
    scores[decimals.digits >= 5] = 5
    if not (sizes % 1).any():
        scores[steps <= 1] = 0
    return _is_convincing(needs_last_bits, scores)


def _is_convincing(needs_last_place: Mask, scores: FloatArray) -> bool:
    is_most = needs_last_place.sum() >= max(2, len(scores) / 2)
    return bool(is_most and scores.sum() >= _ENOUGH)


def _significant_digits(sizes: FloatArray) -> FloatArray:
    """Of each, without zeros at the end. Infinite for one that has as many as its type holds."""
    if _is_single(sizes).all():
        most, tolerance = _SINGLE_DIGITS, _SINGLE_EPSILON
    else:
        most, tolerance = _DOUBLE_DIGITS, 4 * EPSILON
    digits = np.full(len(sizes), np.inf)
    for count in range(1, most + 1):
        digits[np.isinf(digits) & _has_digits(sizes, count, tolerance)] = count
        if np.isfinite(digits).all():
            break
    return digits


def _is_single(sizes: FloatArray) -> Mask:
    same: Mask = sizes.astype(np.float32) == sizes
    return same


def _decade(sizes: FloatArray) -> FloatArray:
    """The power of ten of the first digit. A float32 may lie just under the power that it means."""
    decades: FloatArray = np.floor(np.log10(sizes) + 1e-7)
    return decades


def _has_digits(sizes: FloatArray, count: int, tolerance: float) -> Mask:
    shifted = sizes / 10.0 ** (_decade(sizes) + 1 - count)
    fits: Mask = abs(shifted - shifted.round()) <= tolerance * shifted
    return fits
