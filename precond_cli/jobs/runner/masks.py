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
from precond_cli.jobs.runner.file_states import FileStates
from precond_cli.jobs.runner.minibatches import Batching, Reading

_MOST_OPTIONS_SHOWN = 12


class Mask:
    """One mask, read once. It serves every array whose rows it fits, as the layers of a batch."""

    def __init__(self, array: StoredArray, *, marks_padding: bool = False) -> None:
        self.array = array
        self.address = array.label
        self.states = FileStates()  # Of its files, from before they were read.
        with error_context(array.label):
            self._real = real_flags(array.read(), marks_padding=marks_padding)

    @staticmethod
    def load(reading: Reading, notify: Notify) -> "Mask | None":
        address = reading.mask
        if address is None:
            return None
        states = FileStates(files_named(address))
        with open_array(address, min_dims=1, notify=notify) as array:
            states.add(array.files)
            mask = Mask(array, marks_padding=bool(reading.padding_mask))
        mask.address = address
        mask.states = states
        return mask

    def rows_of(self, batching: Batching) -> NDArray[Any]:
        """One flag for each of the array's rows."""
        with error_context(self.address):
            return flags_for_rows(self._real, batching.row_shape, batching.label)

    def refuse_partial_fit(self, arrays: Sequence[Batching]) -> None:
        """If it fits some of a file's arrays and not all, say how to leave out the others.

        If it fits none, the mask itself is at fault, and `rows_of` says so.
        """
        misfits = [array for array in arrays if not fits_rows(self._real.shape, array.row_shape)]
        fitting = len(arrays) - len(misfits)
        if not misfits or fitting == 0:
            return
        options = [f"--exclude {shlex.quote(each)}" for each in _patterns_for(misfits, arrays)]
        how = " ".join(options) if len(options) <= _MOST_OPTIONS_SHOWN else "--exclude GLOB"
        raise InputError(
            f"the mask has shape {self._real.shape}, which fits {fitting:,} "
            f"of {len(arrays):,} arrays, but not the rows of {_with_rows(misfits)}",
            where=self.address,
            hint=f"leave them out with {how}, or choose the others as 'FILE:GLOB'",
        )


class Labels:
    """Labels for rows, read once. They serve every array whose rows they fit."""

    def __init__(self, address: str) -> None:
        self.address = address
        [self.path] = files_named(address)
        stored = read_labels(address)
        self.name = stored.name
        self._values = stored.values
        self._empty_last_lines = stored.empty_last_lines

    def check_fit(self, arrays: Sequence[Batching], notify: Notify) -> None:
        """It is an error if they fit none of these arrays, and a notice if they fit only some."""
        if misfits := [array for array in arrays if self._count_for(array) is None]:
            text = f"labels of shape {self._values.shape} do not fit {_with_rows(misfits)}"
            if len(misfits) == len(arrays):
                hint = "give one for each row, without a header; a table's column is FILE:NAME"
                raise InputError(text, where=self.address, hint=hint)
            notify(Notice(NoticeKind.SKIPPED, f"{self.address}: {text}"))

    def of(self, batching: Batching, number: int) -> Label | None:
        """The label of the array's row with this number, or None if the labels don't fit."""
        count = self._count_for(batching)
        if count is None:
            return None
        # The labels for one matrix serve each matrix of a stack.
        index = np.unravel_index(number % count, self._values.shape)
        return plain_label(self._values[index])

    def _count_for(self, batching: Batching) -> int | None:
        """How many labels these rows take. Empty last lines count as far as the rows need them."""
        size = self._values.size
        row_shape = batching.row_shape
        if fits_rows(self._values.shape, row_shape):
            return size
        all_rows = math.prod(row_shape)
        rows_of_one_matrix = row_shape[-1]
        for count in (all_rows, rows_of_one_matrix):
            if size - self._empty_last_lines <= count < size:
                return count
        return None


def _patterns_for(misfits: Sequence[Batching], arrays: Sequence[Batching]) -> Iterable[str]:
    """Patterns that exclude the misfits, and none of the other arrays.

    For `fc1.input` it is `fc1.*` if possible, since that also excludes its partner, `fc1.grad`.
    """
    names = [str(array.name).strip("/") for array in misfits]
    others = {str(array.name).strip("/") for array in arrays} - set(names)
    prefixes_to_keep = {prefix for name in others for prefix in _dotted_prefixes(name)}
    patterns = []
    for name in names:
        prefixes = _dotted_prefixes(name)
        if prefixes and prefixes[-1] not in prefixes_to_keep:
            patterns.append(f"{glob.escape(prefixes[-1])}*")
        else:
            patterns.append(name)
    return dict.fromkeys(patterns)


def _dotted_prefixes(name: str) -> list[str]:
    """`a.` and `a.b.` for `a.b.c`."""
    return [name[: at + 1] for at, character in enumerate(name) if character == "."]


def _with_rows(arrays: Sequence[Batching]) -> str:
    return listed([f"{array.name or array.path} {array.row_shape}" for array in arrays])
