"""What comes with the rows of a run: a mask, and labels."""

import glob
import math
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError, Notice, NoticeKind, Notify, error_context
from precond_cli.fisher.masks import fits_rows, flags_for_rows, real_flags
from precond_cli.formats.addresses import files_named
from precond_cli.formats.base import StoredArray
from precond_cli.formats.inputs import open_array
from precond_cli.formats.labels import Label, plain_label, read_labels
from precond_cli.formats.selection import listed
from precond_cli.jobs.runner.minibatches import Batching, Reading
from precond_cli.jobs.runner.provenance import FileStates

_MOST_FLAGS = 12


class Mask:
    """One mask, read once. It serves every array whose rows it fits, as the layers of a batch."""

    def __init__(self, array: StoredArray, *, marks_padding: bool = False) -> None:
        self.array, self.address = array, array.label
        self.states = FileStates()  # As they were when it was read.
        with error_context(array.label):
            self._real = real_flags(array.read(), marks_padding=marks_padding)

    @staticmethod
    def load(reading: Reading, notify: Notify) -> "Mask | None":
        if (address := reading.mask) is None:
            return None
        states = FileStates(files_named(address))
        with open_array(address, min_dims=1, notify=notify) as array:
            states.add(array.files)
            mask = Mask(array, marks_padding=bool(reading.padding_mask))
        mask.address, mask.states = address, states
        return mask

    def rows_of(self, batching: Batching) -> NDArray[Any]:
        """One flag for each of the array's rows."""
        with error_context(self.address):
            return flags_for_rows(self._real, batching.row_shape, batching.label)

    def require_fit(self, arrays: Sequence[Batching]) -> None:
        """Where it fits some of a file's arrays, the fault is the others'."""
        misfits = [array for array in arrays if not fits_rows(self._real.shape, array.row_shape)]
        if misfits and len(misfits) < len(arrays):
            flags = [f"--exclude {shlex.quote(each)}" for each in _patterns_for(misfits, arrays)]
            how = " ".join(flags) if len(flags) <= _MOST_FLAGS else "--exclude GLOB"
            raise InputError(
                f"the mask has shape {self._real.shape}, which fits {len(arrays) - len(misfits):,} "
                f"of {len(arrays):,} arrays, but not the rows of {_with_rows(misfits)}",
                where=self.address,
                hint=f"leave them out with {how}, or choose the others as 'FILE:GLOB'",
            )


class Labels:
    """They serve every array whose rows they fit. They hold no open file."""

    def __init__(self, address: str) -> None:
        self.address = address
        [self.path] = files_named(address)
        self._values, self.name, self._empty_last_lines = read_labels(address)

    def check_fit(self, arrays: Sequence[Batching], notify: Notify) -> None:
        if misfits := [array for array in arrays if self._count_for(array) is None]:
            text = f"labels of shape {self._values.shape} do not fit {_with_rows(misfits)}"
            if len(misfits) == len(arrays):
                hint = "give one for each row, without a header; a table's column is FILE:NAME"
                raise InputError(text, where=self.address, hint=hint)
            notify(Notice(NoticeKind.SKIPPED, f"{self.address}: {text}"))

    def of(self, batching: Batching, number: int) -> Label | None:
        if (count := self._count_for(batching)) is None:
            return None
        return plain_label(self._values[np.unravel_index(number % count, self._values.shape)])

    def _count_for(self, batching: Batching) -> int | None:
        """How many labels these rows take. Empty last lines count as far as the rows need them."""
        size, row_shape = self._values.size, batching.row_shape
        if fits_rows(self._values.shape, row_shape):
            return size
        for count in (math.prod(row_shape), row_shape[-1]):
            if size - self._empty_last_lines <= count < size:
                return count
        return None


def _patterns_for(misfits: Sequence[Batching], arrays: Sequence[Batching]) -> Iterable[str]:
    """LAYER.* where that spares all others, since it then takes the layer's partner too."""
    names = [str(array.name).strip("/") for array in misfits]
    others = {str(array.name).strip("/") for array in arrays} - set(names)
    stems = {name[: end + 1] for name in others for end, mark in enumerate(name) if mark == "."}
    layers = {name: name[: name.rfind(".") + 1] for name in names}
    return dict.fromkeys(
        f"{glob.escape(layer)}*" if layer and layer not in stems else name
        for name, layer in layers.items()
    )


def _with_rows(arrays: Sequence[Batching]) -> str:
    return listed([f"{array.name or array.path} {array.row_shape}" for array in arrays])
