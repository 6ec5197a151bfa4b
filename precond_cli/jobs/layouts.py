"""What an array of four or more axes is: a stack of Hessians, or one with its axes apart."""

import math
from collections.abc import Callable

import numpy as np

from precond_cli.errors import InputError, parameter
from precond_cli.formats.base import StoredArray
from precond_cli.formats.storage.arrays import MemoryArray, element_in_memory
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.classify.matrix import MOST_SKEW, skew_share

_CORNER = 8  # Of the first two axes: enough to rule a layout out, however large the array.


def _from_autodiff(H: FloatArray) -> FloatArray:
    """(m, n, m, n) to (m·n, m·n)."""
    return H.reshape(math.isqrt(H.size), -1)


def _from_blocks(H: FloatArray) -> FloatArray:
    """(atoms, atoms, 3, 3) to (3·atoms, 3·atoms)."""
    return _from_autodiff(H.transpose(0, 2, 1, 3))


LAYOUTS: dict[str, Callable[[FloatArray], FloatArray]] = {
    "stack": lambda H: H,
    "autodiff": _from_autodiff,
    "blocks": _from_blocks,
}


def layouts_that_fit(shape: tuple[int, ...]) -> list[str]:
    half = len(shape) // 2
    ends_square = shape[-1] == shape[-2]
    fits = {
        "stack": ends_square,
        "autodiff": half > 1 and shape[:half] == shape[half:],
        "blocks": len(shape) == 4 and ends_square and shape[0] == shape[1],
    }
    return [layout for layout, does_fit in fits.items() if does_fit]


def as_hessians(H: StoredArray, asked: str | None) -> StoredArray:
    """With each Hessian in the last two axes. H must be seekable if several layouts fit."""
    possible = layouts_that_fit(H.shape)
    if asked and len(H.shape) > 3:
        if asked not in possible:
            cause = f"the shape {H.shape} does not fit {parameter('layout')} {asked}"
            raise InputError(cause, where=H.label)
        possible = [asked]
    if not possible:
        rows, columns = H.shape[-2:]
        raise InputError(f"a Hessian is square, and this is {rows:,} × {columns:,}", where=H.label)
    layout = _only_symmetric(H, possible) if len(possible) > 1 else possible[0]
    if layout == "stack":
        return H
    matrix = MemoryArray.of(LAYOUTS[layout](H.read()), element_in_memory(H))
    matrix.path = H.path
    matrix.name = H.name
    matrix.files = H.files
    return matrix


def _only_symmetric(H: StoredArray, possible: list[str]) -> str:
    """The one layout in which H is symmetric. With none, it is refused later, as a stack."""
    if math.prod(H.shape[:-2]) == 1:
        return "stack"  # Every layout gives the same matrix.
    sample = _corner(H) if len(H.shape) == 4 else H.read()
    sample = np.nan_to_num(sample, posinf=0, neginf=0)
    symmetric = []
    for layout in possible:
        part = sample
        if layout == "autodiff" and sample.ndim == 4:  # The last two axes must be cut alike.
            part = sample[..., : len(sample), : len(sample)]
        if skew_share(LAYOUTS[layout](part.astype(float))).max() <= MOST_SKEW:
            symmetric.append(layout)
    if len(symmetric) > 1:
        raise InputError(
            f"the shape {H.shape} is symmetric in the layouts {' and '.join(symmetric)}",
            where=H.label,
            hint=f"choose with {parameter('layout')}: a stack of Hessians, one from autodiff "
            "(m, n, m, n), or one in blocks (atoms, atoms, 3, 3)",
        )
    return symmetric[0] if symmetric else "stack"


def _corner(H: StoredArray) -> FloatArray:
    """H[:k, :k] of an array (m, m, n, n), without reading the rest."""
    _, m, n, _ = H.shape
    k = min(m, _CORNER)
    corner = np.empty((k, k * n, n), H.dtype)
    for i, rows in enumerate(corner):
        first_row = i * m * n
        H.read_into(rows, first_row)
    return corner.reshape(k, k, n, n)
