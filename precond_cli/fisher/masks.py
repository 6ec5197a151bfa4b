"""Masks, which tell real rows from padding."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError


def real_flags(mask: NDArray[Any]) -> NDArray[np.bool_]:
    if not (np.isfinite(mask) & (mask >= 0)).all():
        raise InputError(
            "a mask cannot hold negative or non-finite values",
            hint="mark padding with 0 and real rows with 1; an additive mask has it reversed",
        )
    return mask.astype(bool)


def flags_for_rows(real: NDArray[np.bool_], shape: tuple[int, ...], of: str = "R") -> NDArray[Any]:
    """One flag for each row, flat, where the rows have this shape."""
    if _without_ones(real.shape) == _without_ones(shape) or real.shape == (math.prod(shape),):
        return real.reshape(-1)
    if real.shape == shape[-real.ndim :]:
        return np.broadcast_to(real, shape).reshape(-1)
    raise InputError(f"the mask has shape {real.shape}, but the rows of {of} have shape {shape}")


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
