"""The files that an operation opens."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from precond_cli.errors import Notify, ResourceError
from precond_cli.formats.addresses import parse_address
from precond_cli.formats.base import StoredArray, is_same_file
from precond_cli.formats.inputs import exclusions_for, open_arrays
from precond_cli.jobs.runner.masks import Labels, Mask
from precond_cli.jobs.runner.minibatches import Batching, Reading
from precond_cli.jobs.runner.pairing import Partners
from precond_cli.jobs.runner.plan import size_text

_BYTES_PER_ROW = 80  # Such as γ and β, which are kept however small the panels are.
# The manual allows Python and its libraries memory beyond --max-memory. This much of it is spare.
_UNUSED_ALLOWANCE = 24 << 20


@dataclass(frozen=True)
class Inputs:
    """It opens a task's arrays for an operation. They stay open until `cleanup` closes."""

    reading: Reading
    mask: Mask | None
    labels: Labels | None
    cleanup: ExitStack
    notify: Notify
    on_links: Callable[[tuple[str, ...]], None]  # Called with the files that an array links to.
    memory: int
    addresses: Sequence[str]  # The input, and its partner if it has one.

    def arrays(self, address: str, **wanted: Any) -> Iterator[StoredArray]:
        """The arrays at an address, of which there is at least one. See `Wanted` for the keywords.

        The mask and the labels are checked against all the arrays of a container before the first
        is given out. A sequence may have no end, so its arrays are checked one by one.
        """
        arrays = map(self._with_room_for_rows, self._opened(address, **wanted))
        if not (self.mask or self.labels):
            yield from arrays
            return
        for array in arrays:
            together = deque([array])
            if not array.is_in_sequence:
                together.extend(arrays)
            self._check_mask_and_labels(together)
            while together:  # Popped, so that an array's memory is freed once it is done.
                yield together.popleft()

    def partners(self, address: str, *, min_dims: int = 2, are_results: bool = False) -> Partners:
        """The second input. With `are_results`, it holds the first one's P."""
        arrays = self._opened(address, min_dims=min_dims, prefers_matrices=are_results)
        result_shape = self._result_shape if are_results else None
        return Partners(address, arrays, self.cleanup, result_shape=result_shape)

    def _check_mask_and_labels(self, arrays: Iterable[StoredArray]) -> None:
        batchings = [Batching.of(array, self.reading) for array in arrays]
        if self.mask:
            self.mask.refuse_partial_fit(batchings)
        if self.labels:
            self.labels.check_fit(batchings, self.notify)

    def _with_room_for_rows(self, array: StoredArray) -> StoredArray:
        """Refuse more rows than memory allows, which even a small file of text or gzip can hold."""
        if not array.is_text_or_gzip or len(array.shape) < 2:
            return array
        rows = Batching.of(array, self.reading).batch
        needed = rows * _BYTES_PER_ROW - _UNUSED_ALLOWANCE
        if needed > self.memory:
            raise ResourceError(
                f"a matrix of {rows:,} rows needs {size_text(needed)} of memory for its figures "
                f"of each row, and {size_text(self.memory)} is allowed",
                where=array.label,
                hint="raise --max-memory, or cut the rows into minibatches with --batch-size",
            )
        return array

    def _result_shape(self, array: StoredArray) -> tuple[int, ...]:
        return Batching.of(array, self.reading).result_shape

    def _opened(self, address: str, **wanted: Any) -> Iterator[StoredArray]:
        other_inputs = [other for other in self.addresses if other != address]
        opened = open_arrays(
            address,
            notify=self.notify,
            memory=self.memory,
            in_other_use=self._names_of_mask_and_labels(parse_address(address).path),
            excluded=exclusions_for(self.reading.excluded, other_inputs),
            **wanted,
        )
        for array in self.cleanup.enter_context(opened):
            if array.linked_files:
                self.on_links(array.linked_files)
            yield array

    def _names_of_mask_and_labels(self, path: str) -> list[str | None]:
        """Their names, if they are arrays of this same file."""
        names = []
        if self.mask and is_same_file(self.mask.array.path, path):
            names.append(self.mask.array.name)
        if self.labels and is_same_file(self.labels.path, path):
            names.append(self.labels.name)
        return names
