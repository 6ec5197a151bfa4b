"""Verdicts from a Hessian and a gradient alone, whose last digits are not to be trusted."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from precond_cli.errors import InputError, NumericalError, parameter
from precond_cli.landscape.arithmetic.floats import EPSILON, Array
from precond_cli.landscape.point import (
    Basis,
    Classification,
    Escape,
    Kind,
    Point,
    extremum,
    numbers,
    point_from_spectrum,
    second_order,
    unit,
)

if TYPE_CHECKING:
    from precond_cli.backends.base import Backend

MOST_SKEW = 0.02
_COMPUTING_ROUNDINGS = 4  # Beyond those of storing it.
# As shares of the largest eigenvalue: what finite differences, unconverged points and
# cancellation in float32 leave in place of a zero.
_NOISE, _NOISE_OF_SINGLES = 2e-5, 1e-4
_CANCELLED = 1e-6  # The most that float32 leaves when terms of about 1 cancel.
_SCALED_MARGIN = 10  # Scaling magnifies the noise of the small entries.
_LEAST_DIAGONAL = 1e-13
_SHORT_STEP, _SMALL_GRADIENT = 1e-4, 1e-3


@dataclass(frozen=True)
class Tolerances:
    """None stands for the default rule."""

    zero: float | None = None
    gradient: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= (self.zero or 0) < 1:
            raise InputError(f"{parameter('zero_tolerance')} must be at least 0 and under 1")
        if not 0 <= (self.gradient or 0) < math.inf:
            raise InputError(f"{parameter('gradient_tolerance')} must be finite and at least 0")


class _Solved(NamedTuple):
    """One matrix. Its spectrum rises, and is 0 where rounding could account for it."""

    H: Array  # Over a power of two.
    spectrum: Array
    axes: Array  # Without a gradient, only the first.
    rounding: float
    skew: float  # The norm of the skew part, as a share of the largest eigenvalue.


def skew_share(H: Array) -> Array:
    """Of each matrix of a stack: the norm of its skew part over its own."""
    H = H / np.maximum(abs(H).max(axis=(-2, -1), keepdims=True), 1e-300)
    skew, whole = (np.linalg.norm(part, axis=(-2, -1)) for part in ((H - H.mT) / 2, H))
    share: Array = skew / np.maximum(whole, 1)
    return share


def classify_matrices(
    hessians: Array,
    gradients: Array | None,
    rounding: float,
    tolerances: Tolerances,
    backend: "Backend",
) -> Iterator[Point]:
    """A point for each of a stack (count, n, n), stored with this unit roundoff.

    Raises on reaching a matrix that is not a Hessian. Without gradients, they are taken as zero.
    """
    count, n, _ = hessians.shape
    finite: Any = np.isfinite(hessians).all(axis=(1, 2))
    H = np.where(finite[:, None, None], hessians, 0).astype(float, copy=False)
    # Scaled by a power of two, so that no norm overflows and no digit changes.
    exponents = np.frexp(abs(H).max(axis=(1, 2)))[1]
    H = np.ldexp(H, -exponents[:, None, None])
    norms, skews = np.linalg.norm(H, axis=(1, 2)), skew_share(H)
    with backend.active():
        solved: Any = backend.eigenpairs(backend.to_device((H + H.mT) / 2))
        spectra = backend.to_host(solved[0])
        axes = backend.to_host(solved[1][:, :, : 1 if gradients is None else n].copy())
    # By Weyl's inequality, no eigenvalue moves further than the norm of the entries' errors.
    top = abs(spectra).max(axis=1)
    zero = rounding * (norms + _COMPUTING_ROUNDINGS * top) + 2 * n * EPSILON * top
    with np.errstate(over="ignore"):
        spectra = np.ldexp(np.where(abs(spectra) > zero[:, None], spectra, 0), exponents[:, None])
    for i in range(count):
        if not finite[i]:
            raise InputError("the matrix holds NaN or infinite values")
        if skews[i] > MOST_SKEW:
            cause = f"the matrix is not symmetric: {skews[i]:.2g} of it is skew"
            raise InputError(cause, hint="a Hessian is symmetric, up to its noise")
        one = _Solved(H[i], spectra[i], axes[i], rounding, skews[i] * norms[i] / (top[i] or 1))
        gradient = None if gradients is None else gradients[i].astype(float)
        with np.errstate(all="ignore"):
            point = _point(one, int(exponents[i]), gradient, tolerances)
        if not point.representable:
            raise NumericalError("an eigenvalue or the gradient's length overflows")
        yield point


def _point(one: _Solved, exponent: int, gradient: Array | None, tolerances: Tolerances) -> Point:
    spectrum, verdict = one.spectrum, verdict_despite_noise(one.spectrum, _noise(one, tolerances))
    if verdict.kind is Kind.UNDECIDED and not tolerances.zero:
        spectrum, verdict = _if_badly_scaled(one, exponent, tolerances) or (spectrum, verdict)
    distance = None if gradient is None else newton_distance(gradient, spectrum, one.axes)
    is_critical = gradient is None or _vanishes(gradient, distance, spectrum, tolerances.gradient)
    point = point_from_spectrum(None, None, gradient, spectrum, None, is_critical=is_critical)
    point = replace(point, distance=distance, **verdict._asdict() if is_critical else {})
    if point.kind is Kind.SADDLE:
        return replace(point, way_out=Escape(numbers(unit(one.axes[:, 0]))))
    return point


def _noise(one: _Solved, tolerances: Tolerances) -> float:
    if tolerances.zero is not None:
        return tolerances.zero
    # Doubles often hold what was computed in singles, and integers are exact.
    is_single = (one.H.astype(np.float32) == one.H).all()
    is_clearly_definite = max(one.spectrum[0], -one.spectrum[-1]) > _CANCELLED
    usual = _NOISE_OF_SINGLES if is_single and not is_clearly_definite else _NOISE
    # The symmetric part's noise is about as large as the skew part.
    return max(usual * bool(one.rounding), 2 * one.skew)


def verdict_despite_noise(spectrum: Array, noise: float = _NOISE) -> Classification:
    """Eigenvalues under this share of the largest do not decide."""
    clear = np.where(abs(spectrum) > noise * abs(spectrum).max(), spectrum, 0)
    verdict = second_order(clear[0], clear[-1])
    if verdict.kind is not Kind.UNDECIDED or not clear.any():
        return verdict
    doubtful, if_real = (clear == 0).sum(), second_order(spectrum[0], spectrum[-1]).kind
    if_noise = f"a degenerate {extremum(int(np.sign(clear.sum())))}"
    count = "an eigenvalue is" if doubtful == 1 else f"{doubtful} eigenvalues are"
    reason = (
        f"{count} under {noise:.2g} of the largest. As noise, that leaves {if_noise} at best; "
        f"as real, {'that or a saddle' if if_real is Kind.UNDECIDED else f'a {if_real}'}"
    )
    return Classification(Kind.UNDECIDED, Basis.SECOND_ORDER, reason)


def _if_badly_scaled(
    one: _Solved, exponent: int, tolerances: Tolerances
) -> tuple[Array, Classification] | None:
    """Scaling to a unit diagonal keeps the eigenvalues' signs, and may show them all clearly."""
    sign = np.sign(one.H[0, 0])
    diagonal = sign * np.diag(one.H)
    if diagonal.min() <= (_LEAST_DIAGONAL if tolerances.zero is None else 0) * diagonal.max():
        return None
    scale = diagonal**-0.5
    scaled = sign * one.H * scale * scale[:, None]
    skew, scaled = np.linalg.norm(scaled - scaled.T), (scaled + scaled.T) / 2
    if not np.isfinite(scaled).all():
        return None
    values = np.linalg.eigvalsh(scaled)
    noise = _SCALED_MARGIN * _noise(one._replace(skew=0), tolerances) * values[-1]
    rounding = (_COMPUTING_ROUNDINGS * one.rounding + EPSILON) * 2 * len(values)
    if values[0] <= max(noise, rounding, skew):
        return None
    # The inverse has the small eigenvalues as its large ones, which keep their digits.
    inverse = np.linalg.inv(scaled) * scale * scale[:, None]
    small = np.ldexp(1 / abs(np.linalg.eigvalsh(inverse))[::-1], exponent)
    large = np.sort(abs(one.spectrum))
    spectrum = np.sort(sign * np.where(large > np.sqrt(small[0] * large[-1]), large, small))
    word = "positive" if sign > 0 else "negative"
    reason = f"every eigenvalue is {word}, as scaling to a unit diagonal shows"
    return spectrum, Classification(extremum(int(sign)), Basis.SECOND_ORDER, reason)


def newton_distance(gradient: Array, spectrum: Array, axes: Array) -> float | None:
    """The length of Newton's step. None if the loss slopes where it does not curve."""
    slopes = gradient @ axes
    slopes[abs(slopes) <= 1e-6 * abs(slopes).max() * (spectrum == 0)] = 0
    length = math.hypot(*np.divide(slopes, spectrum, where=slopes != 0, out=np.zeros(len(slopes))))
    return length if math.isfinite(length) else None


def _vanishes(gradient: Array, distance: float | None, spectrum: Array, most: float | None) -> bool:
    length = math.hypot(*gradient)
    if most is not None:
        return length < most or not length
    is_close = distance is not None and distance < _SHORT_STEP
    return is_close or length < _SMALL_GRADIENT * min(1, abs(spectrum).max())
