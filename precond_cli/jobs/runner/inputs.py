"""The files that an operation opens."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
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
_UNUSED_ALLOWANCE = 24 << 20  # Of what the manual allows Python and its libraries.


@dataclass(frozen=True)
class Inputs:
    """What is opened here stays open until `cleanup` closes."""

    reading: Reading
    mask: Mask | None
    labels: Labels | None
    cleanup: ExitStack
    notify: Notify
    on_links: Callable[[tuple[str, ...]], None]  # Hears of the files that an array links to.
    memory: int
    addresses: Sequence[str]  # The input, and its partner if it has one.

    def arrays(self, address: str, **wanted: Any) -> Iterator[StoredArray]:
        """At least one. The mask and the labels are tried on all of a container first."""
        arrays = map(self._with_room_for_rows, self._opened(address, **wanted))
        if not (self.mask or self.labels):
            yield from arrays
            return
        for first in arrays:
            ahead = deque([first] if first.is_in_sequence else chain([first], arrays))
            batchings = [Batching.of(array, self.reading) for array in ahead]
            if self.mask:
                self.mask.require_fit(batchings)
            if self.labels:
                self.labels.check_fit(batchings, self.notify)
            while ahead:
                yield ahead.popleft()

    def partners(self, address: str, *, min_dims: int = 2, are_results: bool = False) -> Partners:
        arrays = self._opened(address, min_dims=min_dims, prefers_matrices=are_results)
        result_shape = self._result_shape if are_results else None
        return Partners(address, arrays, self.cleanup, result_shape=result_shape)

    def _with_room_for_rows(self, array: StoredArray) -> StoredArray:
        """A small file of text or gzip can hold more rows than its user would expect."""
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
        path, others = parse_address(address).path, [self.mask and self.mask.array, self.labels]
        wanted["in_other_use"] = [a.name for a in others if a and is_same_file(a.path, path)]
        other_inputs = [other for other in self.addresses if other != address]
        wanted["excluded"] = exclusions_for(self.reading.excluded, other_inputs)
        opened = open_arrays(address, notify=self.notify, memory=self.memory, **wanted)
        for array in self.cleanup.enter_context(opened):
            if len(array.files) > 1:
                self.on_links(array.files[1:])
            yield array
