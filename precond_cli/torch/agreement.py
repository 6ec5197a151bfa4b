"""Whether a layer's `.grad` is a multiple of GᵀX, as far as rounding lets one see."""

import math

import torch
from torch import Tensor

from precond_cli.errors import InputError

_TF32 = 2.0**-10
_FLOAT32_PRODUCTS = {"highest": 2.0**-23, "high": _TF32, "medium": 2.0**-7}
_ROUNDINGS = 3  # Allowed for the products and for scaling, besides those of the sums.


def rounding_of(weight: Tensor, computed_in: torch.dtype) -> float:
    """The relative spacing of the coarsest numbers on the way to this weight's `.grad`."""
    rounding: float = max(torch.finfo(weight.dtype).eps, torch.finfo(computed_in).eps)
    if computed_in != torch.float32:
        return rounding
    if weight.is_cuda and weight.ndim > 2:  # cuDNN uses TF32 unless it is told not to.
        return max(rounding, _TF32)
    try:
        return max(rounding, _FLOAT32_PRODUCTS[torch.get_float32_matmul_precision()])
    except RuntimeError:  # The precision was set for each back end, so it may be the lowest.
        return _FLOAT32_PRODUCTS["medium"]


def multiple_between(
    gradient: Tensor, X: Tensor, G: Tensor, *, rounding: float, uses: int
) -> float | None:
    """The c for which `gradient` is c·GᵀX, or None. X and G are (groups, N, columns)."""
    # In float64, where the squares of float32 neither overflow nor vanish.
    found = gradient.double().flatten()
    expected = torch.bmm(G.mT, X).double().flatten()
    found_norm = math.sqrt(found.dot(found))
    expected_norm = math.sqrt(expected.dot(expected))
    if not math.isfinite(found_norm + expected_norm):
        raise InputError("NaN or infinity in its gradient")
    if found_norm == 0:
        return 0.0

    # Each use is rounded as it is added to `.grad`, and each row as it is added to GᵀX.
    tolerance = rounding * (_ROUNDINGS + math.sqrt(uses) / 2)
    tolerance += torch.finfo(X.dtype).eps * (16 + math.sqrt(X.shape[1]))
    multiple = float(found.dot(expected)) / expected_norm**2 if expected_norm else 0.0
    gap = float(torch.linalg.vector_norm(found.sub(expected, alpha=multiple)))
    if gap > tolerance * found_norm:
        # A GᵀX whose terms cancel or underflow has more than its share of noise.
        noise = tolerance * _size_of_terms(X, G)
        noise += uses * _least_number(rounding, X.dtype) * math.sqrt(len(found))
        if gap > min(abs(multiple) * noise, found_norm / 2):
            is_all_noise = max(found_norm, expected_norm) <= noise
            return 0.0 if is_all_noise else None
    return 1.0 if abs(multiple - 1) <= rounding else multiple


def _size_of_terms(X: Tensor, G: Tensor) -> float:
    """√Σ ‖x_n‖² ‖g_n‖²."""
    lengths = torch.linalg.vector_norm(X.double(), dim=2)
    lengths *= torch.linalg.vector_norm(G.double(), dim=2)
    return float(torch.linalg.vector_norm(lengths))


def _least_number(rounding: float, dtype: torch.dtype) -> float:
    half = torch.finfo(torch.float16)
    limits = half if rounding == half.eps else torch.finfo(dtype)
    return float(limits.tiny * limits.eps)
