"""The mask of a run."""

from typing import Any

from numpy.typing import NDArray

from precond_cli.errors import Notify, error_context
from precond_cli.fisher.masks import flags_for_rows, real_flags
from precond_cli.formats.base import StoredArray
from precond_cli.formats.inputs import files_named, open_array
from precond_cli.jobs.runner.minibatches import Batching
from precond_cli.jobs.runner.provenance import FileStates


class Mask:
    """One mask, read once. It serves every array whose rows it fits, as the layers of a batch."""

    def __init__(self, array: StoredArray) -> None:
        self.array, self.address = array, array.label
        self.states = FileStates()  # As they were when it was read.
        with error_context(array.label):
            self._real = real_flags(array.read())

    @staticmethod
    def load(address: str | None, notify: Notify) -> "Mask | None":
        if address is None:
            return None
        states = FileStates(files_named(address))
        with open_array(address, min_dims=1, notify=notify) as array:
            states.add(array.files)
            mask = Mask(array)
        mask.address, mask.states = address, states
        return mask

    def rows_of(self, batching: Batching) -> NDArray[Any]:
        """One flag for each of the array's rows."""
        with error_context(self.address):
            return flags_for_rows(self._real, batching.row_shape, batching.label)
