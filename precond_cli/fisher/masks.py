"""Masks, which tell real rows from padding."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array, Backend
from precond_cli.errors import InputError


def real_flags(mask: NDArray[Any], *, marks_padding: bool = False) -> NDArray[np.bool_]:
    if marks_padding:  # With true, or as an additive mask does, with a large negative number.
        if np.isnan(mask).any():
            raise InputError("a mask cannot hold NaN")
        return ~mask.astype(bool)
    if not (np.isfinite(mask) & (mask >= 0)).all():
        raise InputError(
            "a mask cannot hold negative or non-finite values",
            hint="mark padding with 0 and real rows with 1; an additive mask is a padding mask",
        )
    return mask.astype(bool)


def fits_rows(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether values of the `given` shape, repeated if need be, are one for each row."""
    is_whole = _without_ones(given) == _without_ones(shape) or given == (math.prod(shape),)
    return is_whole or given == shape[-len(given) :]


def flags_for_rows(real: NDArray[np.bool_], shape: tuple[int, ...], of: str = "R") -> NDArray[Any]:
    """One flag for each row, flat, where the rows have this shape."""
    if not fits_rows(real.shape, shape):
        raise InputError(
            f"the mask has shape {real.shape}, but the rows of {of} have shape {shape}"
        )
    return np.tile(real.reshape(-1), math.prod(shape) // real.size)


def with_zero_padding(backend: Backend, R: Array, real: NDArray[np.bool_]) -> Array:
    """A copy of a stack on the device, with zeros in the rows that are not `real`."""
    is_real = backend.to_device(real)[..., None]
    # Not a product, because padding may hold NaN. False is the zero that keeps any type of R.
    return backend.xp.where(is_real, backend.to_device(R), False)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
