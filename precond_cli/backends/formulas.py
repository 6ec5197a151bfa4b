"""The method's formulas for one row or one matrix, in the notation of `fisher/__init__.py`.

`fisher` runs them on arrays, with NumPy or CuPy as `xp`. The compiled chain runs the very same
functions on single numbers, which is why they are kept on this side of the two packages.
"""

import sys
from typing import Any, TypeAlias

Numbers: TypeAlias = Any  # A float, or an array of them on any device.

TRACE_FLOOR = 1e-20  # Kaldi's: it keeps λ positive for a matrix of zeros.
SUMMED_AT_ONCE = 512  # BLAS adds up longer sums in blocks.
_TINY = sys.float_info.min


def shift_from_alpha(xp: Any, t: Numbers, alpha: float, N: Numbers, D: int) -> Numbers:
    """μ = (N−1) λ, from Kaldi's λ = α t/(N D)."""
    return xp.maximum(t, TRACE_FLOOR) * (alpha * (N - 1) / (N * D))


def leave_one_out_factor(h: Numbers, mu: Numbers, S_nn: Numbers, is_wide: bool) -> Numbers:
    """β = 1/(1 − h). For a wide R that would cancel, and μ S_nn equals 1 − h."""
    return 1 / (mu * S_nn if is_wide else 1 - h)


def square_of_u(beta: Numbers, yy: Numbers) -> Numbers:
    """‖u_n‖², in an order that does not overflow early."""
    return beta * (beta * yy)


def rescaling(t: Numbers, squares_of_U: Numbers, N: Numbers) -> Numbers:
    """The scale that gives P the norm of R, from Σ ‖u_n‖²."""
    return t**0.5 / squares_of_U**0.5 / (N - 1)


def row_factor(beta: Numbers, scale: Numbers, N: Numbers) -> Numbers:
    """p_n is y_n times this."""
    return beta * (scale * (N - 1))


# The error of a row, in units of one rounding. A change E in K changes Y by S E Y, or by Y E S. And
# where the product with S cancels, its long sums round at the size of their terms. Roundings add
# up as a root of squares. With d² = diag(K), rounding moves K_ij by ε d_i d_j, and the *reach* of
# row n of S is ‖S_n ∘ d‖².


def roundings_in_sums(N: int, D: int) -> float:
    terms = max(min(N, D), min(max(N, D), SUMMED_AT_ONCE))
    return float(terms**0.5)


def squared_error_of_u(xp: Any, error: Numbers, u_squared: Numbers) -> Numbers:
    """From a row's relative error. A row too small to be squared adds nothing."""
    return (error * xp.sqrt(u_squared)) ** 2


def length_of_y(xp: Any, yy: Numbers) -> Numbers:
    """Never zero, so that it can divide."""
    return xp.sqrt(yy) + _TINY


def tall_row_error(
    xp: Any,
    rr: Numbers,
    beta: Numbers,
    length: Numbers,
    from_K: Numbers,
    largest_S_nn: Numbers,
    in_sums: float,
) -> Numbers:
    """`from_K` is √(Σ reach · max d²)."""
    cancellation = largest_S_nn * xp.sqrt(rr) / length
    return (1 + from_K) * beta + in_sums * cancellation  # β, because 1 − h cancels.


def wide_row_error(
    xp: Any,
    rr: Numbers,
    h: Numbers,
    beta: Numbers,
    length: Numbers,
    from_K: Numbers,
    reach: Numbers,
    S_nn: Numbers,
    in_sums: float,
) -> Numbers:
    """`from_K` is √(Σ ‖r_m‖² ‖y_m‖²)."""
    cancellation = xp.sqrt(reach) / length
    of_y = cancellation * (from_K + in_sums)
    # A small γ comes from r·y, which cancels if y is nearly at right angles to r.
    slant = xp.where((beta > 2) | (rr == 0), 1, xp.sqrt(rr) * length / abs(h))
    return of_y * slant + in_sums * reach / S_nn
