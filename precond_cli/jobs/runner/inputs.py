"""The files that an operation opens."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from precond_cli.errors import InputError, Notify
from precond_cli.formats.base import StoredArray
from precond_cli.formats.inputs import open_arrays
from precond_cli.jobs.runner.masks import Mask
from precond_cli.jobs.runner.pairing import Partners


@dataclass(frozen=True)
class Inputs:
    """What is opened here stays open until `cleanup` closes."""

    mask: Mask | None
    cleanup: ExitStack
    notify: Notify
    on_links: Callable[[tuple[str, ...]], None]  # Hears of the files that an array links to.

    def arrays(self, address: str, *, min_dims: int = 2) -> Iterator[StoredArray]:
        """At least one. A mask that sits among them is not one of them."""
        found, opened = False, open_arrays(address, min_dims=min_dims, notify=self.notify)
        for array in self.cleanup.enter_context(opened):
            if array.files[1:]:
                self.on_links(array.files[1:])
            if not (self.mask and array.is_same_as(self.mask.array)):
                found = True
                yield array
        if self.mask and not found:
            raise InputError("the mask is the only array of the input", where=self.mask.address)

    def partners(self, address: str, *, min_dims: int = 2, are_results: bool = False) -> Partners:
        arrays = self.arrays(address, min_dims=min_dims)
        return Partners(address, arrays, self.cleanup, are_results=are_results)
