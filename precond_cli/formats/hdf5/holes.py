"""The parts of a dataset where nothing is stored: unwritten chunks, and gaps between sources."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from h5py import h5s
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.storage.boxes import Shape

_LEAST_WRITTEN = 0.01  # A dataset with a smaller share of its values stored is refused.

Indices = Sequence[NDArray[Any]]  # An array for each axis. They broadcast together.


class Holes(NamedTuple):
    what: str  # For a message.
    test: Callable[[Indices], NDArray[np.bool_]]  # Which of these places are holes.

    def transposed(self) -> "Holes":
        return self._replace(test=lambda indices: self.test(indices[::-1]))

    def first_between(self, first: Shape, last: Shape, grain: Shape) -> list[int] | None:
        """A hole in the box with these two corners. One place in each grain is tested."""
        sides = zip(first, last, grain, strict=True)
        axes = [np.append(np.arange(low, high, step), high) for low, high, step in sides]
        found = np.argwhere(self.test(np.ix_(*axes)))
        if len(found) == 0:
            return None
        return [int(axis[at]) for axis, at in zip(axes, found[0], strict=True)]


def unwritten_chunks(dataset: Any, chunk: Shape) -> Holes | None:
    grid = [(length + step - 1) // step for length, step in zip(dataset.shape, chunk, strict=True)]
    written = dataset.get_num_chunks()
    total = math.prod(grid)
    if written >= total:
        return None
    _refuse_nearly_empty(written, total, "chunks were never written")
    corners = []
    dataset.chunk_iter(lambda stored: corners.append(stored.chunk_offset))
    places_in_grid = np.array(corners) // chunk  # A row for each written chunk.
    is_unwritten = np.ones(grid, bool)
    is_unwritten[tuple(places_in_grid.T)] = False

    def test(indices: Indices) -> NDArray[np.bool_]:
        in_grid = tuple(index // step for index, step in zip(indices, chunk, strict=True))
        return np.asarray(is_unwritten[in_grid])

    return Holes("a chunk that was never written", test)


def values_without_source(selections: list[Any], *, covered: int, total: int) -> Holes | None:
    """For a virtual dataset, whose sources fill these selections: `covered` of `total` values."""
    if covered >= total:
        return None
    _refuse_nearly_empty(covered, total, "values have no source")
    slabs = [slab for selection in selections for slab in _slabs(selection)]
    return Holes("a value without a source", partial(_outside, slabs))


def _refuse_nearly_empty(present: int, total: int, what: str) -> None:
    if present < _LEAST_WRITTEN * total:
        raise InputError(f"{total - present:,} of its {total:,} {what}")


class _Side(NamedTuple):
    """One axis of a hyperslab: `blocks` ranges of one `length`, which begin `stride` apart."""

    start: int
    stride: int
    blocks: int
    length: int

    def covers(self, index: NDArray[Any]) -> NDArray[Any]:
        # The stride of a single block means nothing, and may be less than its length.
        block, within = np.divmod(index - self.start, max(self.stride, self.length))
        return np.asarray((block >= 0) & (block < self.blocks) & (within < self.length))


_Slab = list[_Side]


def _slabs(selection: Any) -> list[_Slab]:
    """A selection as regular hyperslabs."""
    if selection.get_select_type() != h5s.SEL_HYPERSLABS:
        return []
    if selection.is_regular_hyperslab():
        starts, strides, counts, lengths = selection.get_regular_hyperslab()
        return [list(map(_Side, starts, strides, counts, lengths))]
    boxes = selection.get_select_hyper_blocklist().tolist()
    return [_slab_between(first, last) for first, last in boxes]


def _slab_between(first: list[int], last: list[int]) -> _Slab:
    return [
        _Side(start=low, stride=1, blocks=1, length=high - low + 1)
        for low, high in zip(first, last, strict=True)
    ]


def _outside(slabs: list[_Slab], indices: Indices) -> NDArray[np.bool_]:
    outside = np.ones(np.broadcast_shapes(*(index.shape for index in indices)), bool)
    for slab in slabs:
        by_axis = [side.covers(index) for side, index in zip(slab, indices, strict=True)]
        if all(is_covered.any() for is_covered in by_axis):  # Most slabs lie elsewhere.
            outside &= ~reduce(np.logical_and, by_axis)
    return outside
