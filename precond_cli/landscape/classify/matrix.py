"""Verdicts from a Hessian and a gradient alone, whose last digits are not to be trusted."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from precond_cli.errors import InputError, NumericalError, parameter
from precond_cli.landscape.arithmetic.floats import EPSILON, FloatArray
from precond_cli.landscape.classify.digits import may_be_rounded, rounding_of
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
NOISE, NOISE_OF_SINGLES = 2e-5, 1e-4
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


class Storage(NamedTuple):
    """The type that holds a matrix."""

    roundoff: float  # 0 for integers.
    least_step: float = 0.0  # Between its values near zero.
    may_hide_rounding: bool = False  # Whether the values may have fewer digits than it holds.


class Solved(NamedTuple):
    """One matrix, with its eigenvalues."""

    H: FloatArray  # Over 2**exponent, as are the errors.
    exponent: int
    spectrum: FloatArray  # Rising, and 0 where rounding could account for it.
    axes: FloatArray  # The eigenvectors; only the first, unless the others are needed.
    skew: float  # The norm of the skew part, as a share of the largest eigenvalue.
    roundoff: float
    errors: FloatArray | None  # The most by which each entry is off, apart from `roundoff`.
    rounded_to: str | None  # What the values show, if that is coarser than their type.


def skew_share(H: FloatArray) -> FloatArray:
    """Of each matrix of a stack: the norm of its skew part over its own."""
    H = H / np.maximum(abs(H).max(axis=(-2, -1), keepdims=True), 1e-300)
    skew, whole = (np.linalg.norm(part, axis=(-2, -1)) for part in ((H - H.mT) / 2, H))
    share: FloatArray = skew / np.maximum(whole, 1)
    return share


def classify_matrices(
    hessians: FloatArray,
    gradients: FloatArray | None,
    storage: Storage,
    tolerances: Tolerances,
    backend: "Backend",
) -> Iterator[Point]:
    """A point for each of a stack (count, n, n). Without gradients, they are taken as zero.

    Raises on reaching a matrix that is not a Hessian.
    """
    solved = solve_matrices(hessians, storage, backend, all_axes=gradients is not None)
    for index, one in enumerate(solved):
        gradient = None if gradients is None else gradients[index].astype(float)
        yield classify_solved(one, gradient, tolerances)


def solve_matrices(
    hessians: FloatArray, storage: Storage, backend: "Backend", *, all_axes: bool
) -> Iterator[Solved]:
    count, n, _ = hessians.shape
    finite: Any = np.isfinite(hessians).all(axis=(1, 2))
    H = np.where(finite[:, None, None], hessians, 0).astype(float, copy=False)
    is_suspect = may_be_rounded(H, storage.roundoff) & storage.may_hide_rounding
    # Scaled by a power of two, so that no norm overflows and no digit changes.
    exponents = np.frexp(abs(H).max(axis=(1, 2)))[1]
    H = np.ldexp(H, -exponents[:, None, None])
    least_steps = np.ldexp(storage.least_step, -exponents)
    is_subnormal = n * least_steps > storage.roundoff  # Then the steps outweigh the roundoff.
    norms, skews = np.linalg.norm(H, axis=(1, 2)), skew_share(H)
    kept_axes = n if all_axes or is_suspect.any() or is_subnormal.any() else 1
    with backend.active():
        values, vectors = backend.eigenpairs(backend.to_device((H + H.mT) / 2))
        spectra = backend.to_host(values)
        axes = backend.to_host(vectors[:, :, :kept_axes].copy())
    tops = abs(spectra).max(axis=1)
    for i in range(count):
        if not finite[i]:
            raise InputError("the matrix holds NaN or infinite values")
        roundoff = storage.roundoff
        errors = rounded_to = None
        if is_suspect[i] and (found := rounding_of(hessians[i].astype(float), roundoff)):
            roundoff = max(roundoff, found.roundoff)
            errors = None if found.errors is None else np.ldexp(found.errors, -exponents[i])
            rounded_to = found.name
        elif is_subnormal[i]:
            errors = np.full((n, n), least_steps[i] / 2)
        if skews[i] > MOST_SKEW:
            cause = f"the matrix is not symmetric: {skews[i]:.2g} of it is skew"
            raise InputError(cause, hint="a Hessian is symmetric, up to its noise")
        zero = rounding_of_eigenvalues(roundoff, norm=norms[i], top=tops[i], size=n)
        if errors is not None:  # The errors move vᵀHv by at most |v|ᵀ·errors·|v|.
            zero = zero + (abs(axes[i]) * (errors @ abs(axes[i]))).sum(axis=0)
        spectrum = np.where(abs(spectra[i]) > zero, spectra[i], 0)
        order = slice(None) if errors is None else np.argsort(spectrum, kind="stable")
        with np.errstate(over="ignore"):
            spectrum = np.ldexp(spectrum[order], exponents[i])
        yield Solved(
            H=H[i],
            exponent=int(exponents[i]),
            spectrum=spectrum,
            axes=axes[i][:, order],
            skew=skews[i] * norms[i] / (tops[i] or 1),
            roundoff=roundoff,
            errors=errors,
            rounded_to=rounded_to,
        )


def rounding_of_eigenvalues(roundoff: float, *, norm: float, top: float, size: int) -> float:
    """By Weyl's inequality, no eigenvalue moves further than the norm of the entries' errors."""
    return roundoff * (norm + _COMPUTING_ROUNDINGS * top) + 2 * size * EPSILON * top


@np.errstate(all="ignore")
def classify_solved(one: Solved, gradient: FloatArray | None, tolerances: Tolerances) -> Point:
    spectrum, clear = one.spectrum, clear_spectrum(one, tolerances)
    verdict = verdict_despite_noise(spectrum, _noise(one, tolerances))
    if verdict.kind is Kind.UNDECIDED and not tolerances.zero:
        rescued = _if_badly_scaled(one, tolerances)
        if rescued:
            spectrum, verdict = rescued
            clear = spectrum
    if verdict.kind is Kind.UNDECIDED and one.rounded_to:
        reason = f"the values seem rounded to {one.rounded_to}, and {verdict.reason}"
        verdict = verdict._replace(reason=reason)
    distance, direction = None, one.axes[:, 0]
    if gradient is not None:
        distance = newton_distance(gradient, spectrum, one.axes)
        verdict = given_slope(
            verdict,
            length=math.hypot(*gradient),
            distance=distance,
            top=abs(spectrum).max(),
            tolerance=tolerances.gradient,
        )
    way_out = None
    if clear[0] < 0 and verdict.kind in (Kind.SADDLE, Kind.NOT_CRITICAL):
        direction = unit(direction)
        is_uphill = gradient is not None and gradient @ direction > 0
        way_out = Escape(numbers(-direction if is_uphill else direction))
    point = replace(
        point_from_spectrum(None, None, gradient, spectrum, None, is_critical=True),
        **verdict._asdict(),
        distance=distance,
        way_out=way_out,
        too_small=int((clear == 0).sum()),
    )
    if not point.representable:
        raise NumericalError("an eigenvalue or the gradient's length overflows")
    return point


def _noise(one: Solved, tolerances: Tolerances) -> float:
    if tolerances.zero is not None:
        return tolerances.zero
    # Doubles often hold what was computed in singles.
    is_single = (one.H.astype(np.float32) == one.H).all()
    is_clearly_definite = max(one.spectrum[0], -one.spectrum[-1]) > _CANCELLED
    if not one.roundoff:  # Integers are exact.
        usual = 0.0
    elif is_single and not is_clearly_definite:
        usual = NOISE_OF_SINGLES
    else:
        usual = NOISE
    # The symmetric part's noise is about as large as the skew part.
    return max(usual, 2 * one.skew)


def clear_spectrum(one: Solved, tolerances: Tolerances) -> FloatArray:
    """With 0 for the eigenvalues that are too small to decide anything."""
    return without_noise(one.spectrum, _noise(one, tolerances))


def without_noise(spectrum: FloatArray, noise: float) -> FloatArray:
    """With 0 for the eigenvalues under this share of the largest, which do not decide."""
    return np.where(abs(spectrum) > noise * abs(spectrum).max(), spectrum, 0)


def verdict_despite_noise(spectrum: FloatArray, noise: float = NOISE) -> Classification:
    """On a critical point with these rising eigenvalues."""
    clear = without_noise(spectrum, noise)
    verdict = second_order(clear[0], clear[-1])
    if verdict.kind is not Kind.UNDECIDED or not clear.any():
        return verdict
    doubtful = (clear == 0).sum()
    count = "an eigenvalue is" if doubtful == 1 else f"{doubtful} eigenvalues are"
    is_rounding = (clear == spectrum).all()
    size = "zero within rounding" if is_rounding else f"under {noise:.2g} of the largest"
    if_noise = f"a degenerate {extremum(int(np.sign(clear.sum())))}"
    real_kind = second_order(spectrum[0], spectrum[-1]).kind
    if_real = "that or a saddle" if real_kind is Kind.UNDECIDED else f"a {real_kind}"
    reason = f"{count} {size}. As noise, that leaves {if_noise} at best; as real, {if_real}"
    return Classification(Kind.UNDECIDED, Basis.SECOND_ORDER, reason)


def _if_badly_scaled(
    one: Solved, tolerances: Tolerances
) -> tuple[FloatArray, Classification] | None:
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
    rounding = (_COMPUTING_ROUNDINGS * one.roundoff + EPSILON) * 2 * len(values)
    if one.errors is not None:
        rounding += np.linalg.norm(one.errors * scale * scale[:, None])
    if values[0] <= max(noise, rounding, skew):
        return None
    # The inverse has the small eigenvalues as its large ones, which keep their digits.
    inverse = np.linalg.inv(scaled) * scale * scale[:, None]
    small = np.ldexp(1 / abs(np.linalg.eigvalsh(inverse))[::-1], one.exponent)
    large = np.sort(abs(one.spectrum))
    spectrum = np.sort(sign * np.where(large > np.sqrt(small[0] * large[-1]), large, small))
    word = "positive" if sign > 0 else "negative"
    reason = f"every eigenvalue is {word}, as scaling to a unit diagonal shows"
    return spectrum, Classification(extremum(int(sign)), Basis.SECOND_ORDER, reason)


def newton_distance(gradient: FloatArray, spectrum: FloatArray, axes: FloatArray) -> float | None:
    """The length of Newton's step. None if the loss slopes where it does not curve."""
    slopes = gradient @ axes
    is_dust = (spectrum == 0) & (abs(slopes) <= 1e-6 * abs(slopes).max())
    slopes[is_dust] = 0
    length = math.hypot(*np.divide(slopes, spectrum, where=slopes != 0, out=np.zeros(len(slopes))))
    return length if math.isfinite(length) else None


def given_slope(
    at_rest: Classification,
    *,
    length: float,
    distance: float | None,
    top: float,
    tolerance: float | None = None,
) -> Classification:
    """The verdict, given the one that the curvature alone would have.

    The gradient has this `length`, Newton's step is `distance` long, and `top` is the size of the
    largest eigenvalue.
    """
    if tolerance is None:
        tolerance = _SMALL_GRADIENT * min(1, top)
        is_close = distance is not None and distance < _SHORT_STEP
    else:
        is_close = False
    if length < tolerance or is_close or not length:
        return at_rest
    reason = f"the gradient's length is {length:.3g}, and under {tolerance:.2g} would count as zero"
    if distance is not None:
        reason += f"; Newton's step is {distance:.2g} long"
    if at_rest.kind is Kind.UNDECIDED:
        reason += ". The curvature alone decides nothing"
    else:
        reason += f". The curvature is that of a {at_rest.kind}"
    return Classification(Kind.NOT_CRITICAL, Basis.SECOND_ORDER, reason)
