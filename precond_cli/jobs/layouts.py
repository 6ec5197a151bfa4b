"""What an array of four or more axes is: a stack of Hessians, or one with its axes apart."""

import math
from collections.abc import Callable

import numpy as np

from precond_cli.errors import InputError, parameter
from precond_cli.formats.base import StoredArray
from precond_cli.formats.storage.arrays import MemoryArray, element_in_memory
from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.classify.matrix import MOST_SKEW, skew_share

_CORNER = 8  # Of the first two axes: enough to rule a layout out, however large the array.


def _autodiff(H: Array) -> Array:
    return H.reshape(math.isqrt(H.size), -1)


LAYOUTS: dict[str, Callable[[Array], Array]] = {
    "stack": lambda H: H,
    "autodiff": _autodiff,
    "blocks": lambda H: _autodiff(H.transpose(0, 2, 1, 3)),
}


def by_shape(shape: tuple[int, ...]) -> list[str]:
    half, is_square = len(shape) // 2, shape[-1] == shape[-2]
    fits = {
        "stack": is_square,
        "autodiff": half > 1 and shape[:half] == shape[half:],
        "blocks": len(shape) == 4 and is_square and shape[0] == shape[1],
    }
    return [layout for layout, fit in fits.items() if fit]


def as_hessians(H: StoredArray, asked: str | None) -> StoredArray:
    """With each Hessian in the last two axes. H must be seekable if several layouts fit."""
    possible = by_shape(H.shape)
    if asked and len(H.shape) > 3:
        if asked not in possible:
            cause = f"the shape {H.shape} does not fit {parameter('layout')} {asked}"
            raise InputError(cause, where=H.label)
        possible = [asked]
    if not possible:
        cause = "a Hessian is square, and this is {:,} × {:,}".format(*H.shape[-2:])
        raise InputError(cause, where=H.label)
    layout = _only_symmetric(H, possible) if possible[1:] else possible[0]
    if layout == "stack":
        return H
    one = MemoryArray.of(LAYOUTS[layout](H.read()), element_in_memory(H))
    one.path, one.name, one.files = H.path, H.name, H.files
    return one


def _only_symmetric(H: StoredArray, possible: list[str]) -> str:
    if math.prod(H.shape[:-2]) == 1:
        return "stack"  # Every layout gives the same matrix.
    corner = np.nan_to_num(_corner(H) if len(H.shape) == 4 else H.read(), posinf=0, neginf=0)
    k = len(corner)
    fitting = []
    for layout in possible:
        part = corner[..., :k, :k] if layout == "autodiff" and corner.ndim == 4 else corner
        if skew_share(LAYOUTS[layout](part.astype(float))).max() <= MOST_SKEW:
            fitting.append(layout)
    if fitting[1:]:
        raise InputError(
            f"the shape {H.shape} is symmetric in the layouts {' and '.join(fitting)}",
            where=H.label,
            hint=f"choose with {parameter('layout')}: a stack of Hessians, one from autodiff "
            "(m, n, m, n), or one in blocks (atoms, atoms, 3, 3)",
        )
    return next(iter(fitting), "stack")


def _corner(H: StoredArray) -> Array:
    _, across, n, _ = H.shape
    k = min(across, _CORNER)
    corner = np.empty((k, k * n, n), H.dtype)
    for i, rows in enumerate(corner):
        H.read_into(rows, i * across * n)
    return corner.reshape(k, k, n, n)
