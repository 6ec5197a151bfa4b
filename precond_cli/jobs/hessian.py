"""Dumped Hessians, read and classified a block of a stack at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from precond_cli.backends.choice import choose
from precond_cli.errors import InputError, error_context
from precond_cli.formats.base import StoredArray
from precond_cli.formats.inputs import open_arrays
from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.classify.matrix import classify_matrices, eigh_flops
from precond_cli.landscape.losses.loss import checked
from precond_cli.landscape.point import Point

_CELLS_AT_ONCE = 1 << 22


class Dump(NamedTuple):
    """One array of a file: a Hessian, or a stack of them."""

    array: StoredArray
    device: str
    points: list[Point]

    @property
    def indices(self) -> list[tuple[int, ...]]:
        return list(np.ndindex(self.array.shape[:-2]))

    @property
    def labels(self) -> list[str]:
        return [_label(self.array, index) for index in self.indices]


def classify_dumps(
    address: str, gradient_address: str | None, device: str, warn: Callable[[str], None]
) -> Iterator[Dump]:
    """Where the files hold several arrays, Hessians and gradients pair up in order."""
    with ExitStack() as files:
        arrays = files.enter_context(open_arrays(address, warn=warn))
        gradients = None
        if gradient_address is not None:
            gradients = files.enter_context(open_arrays(gradient_address, min_dims=1, warn=warn))
        for array in arrays:
            rows, n = array.shape[-2:]
            if rows != n:
                cause = f"a Hessian is square, and this is {rows:,} × {n:,}"
                raise InputError(cause, where=array.label)
            with error_context(gradient_address):
                slopes = None if gradients is None else _gradients_for(array, next(gradients, None))
            yield _classify(array, slopes, device, warn)
        if gradients is not None and next(gradients, None):
            hint = "choose one as FILE:NAME"
            raise InputError("more gradients than Hessians", where=gradient_address, hint=hint)


def _gradients_for(hessians: StoredArray, stored: StoredArray | None) -> Array:
    if stored is None:
        raise InputError(f"no gradient is left for {hessians.label}")
    wanted = hessians.shape[:-1]
    if [n for n in stored.shape if n != 1] != [n for n in wanted if n != 1]:
        raise InputError(f"the gradient has shape {stored.shape}, and the Hessian needs {wanted}")
    return checked("the gradient", stored.read()).reshape(-1, wanted[-1])


def _classify(
    array: StoredArray, gradients: Array | None, device: str, warn: Callable[[str], None]
) -> Dump:
    count, n = math.prod(array.shape[:-2]), array.shape[-1]
    backend = choose(device, flops=eigh_flops(count, n), warn=warn)
    at_once = max(1, _CELLS_AT_ONCE // n**2)
    points: list[Point] = []
    for start in range(0, count, at_once):
        with error_context(array.label):
            block = np.empty((min(at_once, count - start) * n, n), array.dtype)
            array.read_into(block, start * n)
        slopes = None if gradients is None else gradients[start : start + at_once]
        found = classify_matrices(block.reshape(-1, n, n), slopes, array.rounding, backend)
        for position in range(start, start + len(block) // n):
            with error_context(_label(array, np.unravel_index(position, array.shape[:-2]))):
                points.append(next(found))
    return Dump(array, backend.name, points)


def _label(array: StoredArray, index: tuple[int | np.intp, ...]) -> str:
    return f"{array.label}[{','.join(map(str, index))}]" if index else array.label
