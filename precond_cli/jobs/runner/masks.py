"""Masks, which tell real rows from padding."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError, error_context
from precond_cli.formats.base import StoredArray
from precond_cli.formats.inputs import open_array
from precond_cli.jobs.runner.minibatches import Batching


class Mask:
    """One mask, read once. It serves every array whose rows it fits, as the layers of a batch."""

    def __init__(self, array: StoredArray) -> None:
        self.array, self.address = array, array.label
        with error_context(array.label):
            values = array.read()
        if not (np.isfinite(values) & (values >= 0)).all():
            raise InputError(
                "a mask cannot hold negative or non-finite values",
                where=array.label,
                hint="mark padding with 0 and real rows with 1; an additive mask has it reversed",
            )
        self._real: NDArray[Any] = values != 0

    @staticmethod
    def load(address: str | None, warn: Callable[[str], None]) -> "Mask | None":
        if address is None:
            return None
        with open_array(address, min_dims=1, warn=warn) as array:
            mask = Mask(array)
        mask.address = address
        return mask

    def rows_of(self, batching: Batching) -> NDArray[Any]:
        """One flag for each of the array's rows."""
        shape, real = batching.row_shape, self._real
        if _without_ones(real.shape) == _without_ones(shape) or real.shape == (math.prod(shape),):
            return real.reshape(-1)
        if real.shape == shape[-real.ndim :]:
            return np.broadcast_to(real, shape).reshape(-1)
        raise InputError(
            f"the mask has shape {real.shape}, but the rows of {batching.label} have shape {shape}",
            where=self.address,
        )


def without_mask(arrays: Iterable[StoredArray], mask: Mask | None) -> Iterator[StoredArray]:
    """A mask that sits among the inputs is not one of them."""
    found = False
    for array in arrays:
        if not (mask and array.is_same_as(mask.array)):
            found = True
            yield array
    if mask and not found:
        raise InputError("the mask is the only array of the input", where=mask.address)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
