"""The files that an operation opens."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from precond_cli.errors import InputError, Notify
from precond_cli.formats.base import StoredArray
from precond_cli.formats.inputs import open_array, open_arrays
from precond_cli.jobs.runner.masks import Mask


@dataclass(frozen=True)
class Inputs:
    """What is opened here stays open until `cleanup` closes."""

    mask: Mask | None
    cleanup: ExitStack
    notify: Notify
    on_links: Callable[[tuple[str, ...]], None]  # Hears of the files that an array links to.

    def matrices(self, address: str) -> Iterator[StoredArray]:
        """A mask that sits among the inputs is not one of them."""
        found = False
        for array in self.arrays(address, min_dims=2):
            if not (self.mask and array.is_same_as(self.mask.array)):
                found = True
                yield array
        if self.mask and not found:
            raise InputError("the mask is the only array of the input", where=self.mask.address)

    def arrays(
        self, address: str, *, min_dims: int, quietly: bool = False
    ) -> Iterator[StoredArray]:
        notify = (lambda notice: None) if quietly else self.notify
        opened = open_arrays(address, min_dims=min_dims, notify=notify)
        return map(self._noted, self.cleanup.enter_context(opened))

    def only_matrix(self, address: str) -> StoredArray:
        return self._noted(self.cleanup.enter_context(open_array(address, notify=self.notify)))

    def _noted(self, array: StoredArray) -> StoredArray:
        if array.files[1:]:
            self.on_links(array.files[1:])
        return array
