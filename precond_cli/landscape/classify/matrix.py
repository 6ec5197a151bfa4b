"""Verdicts from dumped Hessians, where rounding decides what counts as zero."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from precond_cli.errors import InputError, NumericalError
from precond_cli.landscape.arithmetic.floats import EPSILON, Array
from precond_cli.landscape.point import (
    Escape,
    Kind,
    Point,
    numbers,
    point_from_spectrum,
    unit,
)

if TYPE_CHECKING:
    from precond_cli.backends.base import Backend

# A Hessian from automatic differentiation sums many rounded terms, in another order on each side.
_ASYMMETRY_ROUNDINGS = 1000
_MOST_ASYMMETRY = 0.02
_COMPUTING_ROUNDINGS = 4  # Beyond those of storing it.


def classify_matrices(
    hessians: Array, gradients: Array | None, rounding: float, backend: "Backend"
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
    norms = np.linalg.norm(H, axis=(1, 2))
    asymmetry = np.linalg.norm(H - H.mT, axis=(1, 2)) / 2
    # Doubles often hold what was computed in singles.
    allowed = min(_ASYMMETRY_ROUNDINGS * rounding, _MOST_ASYMMETRY) if rounding > EPSILON else 1e-6
    with backend.active():
        solved: Any = backend.eigenpairs(backend.to_device((H + H.mT) / 2))
        spectra, steepest = backend.to_host(solved[0]), backend.to_host(solved[1][:, :, 0].copy())
    # By Weyl's inequality, no eigenvalue moves further than the norm of the entries' errors.
    top = abs(spectra).max(axis=1)
    zero = rounding * (norms + _COMPUTING_ROUNDINGS * top) + asymmetry + 2 * n * EPSILON * top
    with np.errstate(over="ignore"):
        spectra = np.ldexp(np.where(abs(spectra) > zero[:, None], spectra, 0), exponents[:, None])
    for i in range(count):
        if not finite[i]:
            raise InputError("the matrix holds NaN or infinite values")
        if asymmetry[i] > allowed * norms[i]:
            cause = f"the matrix is not symmetric: {asymmetry[i] / norms[i]:.2g} of it is skew"
            raise InputError(cause, hint="a Hessian is symmetric, up to rounding")
        gradient = None if gradients is None else gradients[i].astype(float)
        point = _point(spectra[i], steepest[i], gradient, rounding)
        if not point.representable:
            raise NumericalError("an eigenvalue or the gradient's length overflows")
        yield point


def _point(spectrum: Array, steepest: Array, gradient: Array | None, rounding: float) -> Point:
    # With no point to give a scale, the gradient is zero if a tiny move explains it.
    move = np.clip(16 * rounding, 1e-10, 1e-5)
    is_critical = gradient is None or abs(gradient).max() <= move * abs(spectrum).max()
    point = point_from_spectrum(None, None, gradient, spectrum, None, is_critical=is_critical)
    if point.kind is Kind.SADDLE:
        return replace(point, way_out=Escape(numbers(unit(steepest))))
    return point
