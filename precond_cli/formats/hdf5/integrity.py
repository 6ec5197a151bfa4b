"""Where an HDF5 dataset's values are, and whether they are all there.

Wherever values are absent, the library reads zeros and says nothing. So before any are read, the
storage is checked: the chunks, the sources of a virtual dataset, and raw external files.
"""

import math
import os
import resource
from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from h5py import h5d, h5f, h5o, h5s
from numpy.typing import NDArray

from precond_cli.errors import InputError, ResourceError
from precond_cli.formats.hdf5.library import LIBRARY_ERRORS, OpenFile, open_path, require_filters
from precond_cli.formats.hdf5.links import files_on_the_way, find_file, with_prefix
from precond_cli.formats.hdf5.values import Conventions, Holes, conventions_of
from precond_cli.formats.result_file import name_bytes
from precond_cli.formats.storage.boxes import Shape
from precond_cli.formats.storage.files import LinkedFile, Readable, cut_short

_LEAST_WRITTEN = 0.01  # A dataset with a smaller share of its values stored is refused.
_DEEPEST_VIRTUAL = 16
_SPARE_DESCRIPTORS = 32


class Checked(NamedTuple):
    grain: Shape  # Of the pieces in which the dataset is read.
    holes: Holes | None
    conventions: Conventions


class Storage:
    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self.other_files: dict[str, None] = {}

    def note_links_to(self, dataset: Any, start: Any, name: str) -> None:
        if h5f.get_name(dataset) != h5f.get_name(start):
            self._file.require_path("links to another file")
            self.other_files |= dict.fromkeys(files_on_the_way(start, name_bytes(name)))

    def _home(self, dataset: Any) -> str:
        name = h5f.get_name(dataset)
        if name != self._file.name:
            self.other_files[os.fsdecode(name)] = None
        return os.fsdecode(name)

    def holding(self, dataset: Any) -> Readable:
        """The bytes of the file that holds a contiguous dataset."""
        home = self._home(dataset)
        return LinkedFile(home) if home in self.other_files else self._file.source.data

    def check(self, dataset: Any, stored: np.dtype[Any], depth: int = 0) -> Checked:
        shape: Shape = dataset.shape
        creation = dataset.get_create_plist()
        layout, home = creation.get_layout(), self._home(dataset)
        size = math.prod(shape) * dataset.get_type().get_size()
        found = Checked((1,) * len(shape), None, conventions_of(dataset, creation, stored))
        if layout == h5d.CHUNKED:
            require_filters(creation)
            chunk = creation.get_chunk()
            return found._replace(grain=chunk, holes=_unwritten_chunks(dataset, chunk))
        if layout == h5d.VIRTUAL:
            return self._check_virtual(dataset, creation, found, depth)
        if creation.get_external_count():
            self._check_external(creation, home, size)
        elif not dataset.get_storage_size():
            raise InputError("the dataset was created, but its values were never written")
        elif size != dataset.get_storage_size():
            raise cut_short()
        elif layout == h5d.CONTIGUOUS:
            end = os.path.getsize(home) if home in self.other_files else self._file.source.size
            if dataset.get_offset() + size > end:
                raise cut_short()
        return found

    def _check_external(self, creation: Any, home: str, size: int) -> None:
        folder = next(iter(with_prefix("HDF5_EXTFILE_PREFIX", home)), "")
        for index in range(creation.get_external_count()):
            name, offset, length = creation.get_external(index)
            path, length = os.path.join(folder, os.fsdecode(name)), min(length, size)
            if length and not (os.path.isfile(path) and os.path.getsize(path) >= offset + length):
                raise InputError(f"its values are in {path}, which is missing or truncated")
            self.other_files[path] = None
            size -= length

    def _check_virtual(self, dataset: Any, creation: Any, own: Checked, depth: int) -> Checked:
        if depth > _DEEPEST_VIRTUAL:
            raise InputError("the virtual dataset is its own source")
        covered, spaces = 0, []
        grain, conventions = own.grain, own.conventions
        for index in range(creation.get_virtual_count()):
            path = creation.get_virtual_filename(index).replace("%%", "%")
            name = creation.get_virtual_dsetname(index).replace("%%", "%")
            source, title = self._open_source(dataset, path, name), f"source {path}:{name}"
            spaces.append(creation.get_virtual_vspace(index))
            wanted, part = (
                _selected(spaces[-1], dataset.shape),
                _source_space(creation, index, source),
            )
            if _selected(part, source.shape) < wanted:
                raise InputError(f"the virtual dataset's {title} is too small")
            covered += wanted
            chunk, holes, theirs = self.check(source, source.dtype, depth + 1)
            if holes and wanted and (place := _first_hole(holes, chunk, *part.get_select_bounds())):
                raise InputError(f"the virtual dataset's {title} has {holes.what} at {place}")
            if theirs.packing not in (Conventions().packing, conventions.packing):
                raise InputError(f"the virtual dataset's {title} is packed in another way")
            fills = tuple(dict.fromkeys(conventions.fills + theirs.fills))
            conventions = conventions._replace(fills=fills)
            grain = tuple(map(max, grain, ((1,) * len(grain) + chunk)[-len(grain) :]))
        _allow_open_files(len(self.other_files))
        if not _lacks_some(covered, math.prod(dataset.shape), "values have no source"):
            return Checked(grain, None, conventions)
        slabs = [slab for space in spaces for slab in _slabs(space)]
        return Checked(
            grain, Holes("a value without a source", partial(_outside, slabs)), conventions
        )

    def _open_source(self, dataset: Any, path: str, name: str) -> Any:
        home = self._home(dataset)
        is_here = path == "." and home not in self.other_files
        if not is_here:
            self._file.require_path("is a virtual dataset")
        found, source = home if path == "." else find_file(path, home, "HDF5_VDS_PREFIX"), None
        with suppress(*LIBRARY_ERRORS):
            file = self._file.id if is_here else found and open_path(found)
            source = file and h5o.open(file, name_bytes(name))
        if not isinstance(source, h5d.DatasetID):
            raise InputError(
                f"the virtual dataset's source {path}:{name} is missing or unreadable",
                hint="restore it; without it, these values would read as zeros",
            )
        if found and h5f.get_name(file) != self._file.name:
            self.other_files[found] = None
        self.note_links_to(source, file, name)
        return source


def _lacks_some(present: int, total: int, what: str) -> bool:
    if present < _LEAST_WRITTEN * total:
        raise InputError(f"{total - present:,} of its {total:,} {what}")
    return present < total


def _unwritten_chunks(dataset: Any, chunk: Shape) -> Holes | None:
    grid = [-(-length // step) for length, step in zip(dataset.shape, chunk, strict=True)]
    if not _lacks_some(dataset.get_num_chunks(), math.prod(grid), "chunks were never written"):
        return None
    unwritten, corners = np.ones(grid, bool), []
    dataset.chunk_iter(lambda stored: corners.append(stored.chunk_offset))
    unwritten[tuple((np.array(corners) // chunk).T)] = False
    return Holes(
        "a chunk that was never written",
        lambda indices: unwritten[tuple(map(np.floor_divide, indices, chunk))],
    )


def _first_hole(holes: Holes, grain: Shape, first: Shape, last: Shape) -> list[int]:
    """In the box between two corners, or [] if there is none."""
    sides = zip(first, last, grain, strict=True)
    axes = [np.append(np.arange(low, high, step), high) for low, high, step in sides]
    places = np.argwhere(holes.test(np.ix_(*axes)))
    return [int(axis[at]) for place in places[:1] for axis, at in zip(axes, place, strict=True)]


def _slabs(space: Any) -> list[Any]:
    """A selection as regular hyperslabs: a start, stride, count and block for each axis."""
    if space.get_select_type() != h5s.SEL_HYPERSLABS:
        return []
    if space.is_regular_hyperslab():
        return [list(zip(*space.get_regular_hyperslab(), strict=True))]
    boxes = space.get_select_hyper_blocklist().tolist()
    return [[(low, 1, 1, high - low + 1) for low, high in zip(*box, strict=True)] for box in boxes]


def _outside(slabs: list[Any], indices: Sequence[NDArray[Any]]) -> NDArray[np.bool_]:
    outside = np.ones(np.broadcast_shapes(*(axis.shape for axis in indices)), bool)
    for slab in slabs:
        on_axes = []
        for axis, (start, stride, count, block) in zip(indices, slab, strict=True):
            number, within = np.divmod(axis - start, max(stride, block))
            on_axes.append((number >= 0) & (number < count) & (within < block))
        if all(flags.any() for flags in on_axes):
            outside &= ~reduce(np.logical_and, on_axes)
    return outside


def _allow_open_files(count: int) -> None:
    """The library holds every source open, and reads zeros for those beyond the limit."""
    needed = count + len(os.listdir("/dev/fd")) + _SPARE_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if not 0 <= soft < 2 * needed:  # Twice, for the files that other threads open meanwhile.
        return
    with suppress(OSError, ValueError):
        wish = min(2 * needed, hard) if hard >= 0 else 2 * needed
        resource.setrlimit(resource.RLIMIT_NOFILE, (wish, hard))
        soft = wish
    if soft < needed:
        raise ResourceError(
            f"the virtual dataset has {count:,} source files, and only {soft:,} may be open",
            hint="raise the limit with ulimit -n, or name the source files as inputs",
        )


def _source_space(creation: Any, index: int, source: Any) -> Any:
    try:
        space = creation.get_virtual_srcspace(index)
    except LIBRARY_ERRORS:  # The library cannot describe "all" of a source that it has not opened.
        return source.get_space()
    return source.get_space() if space.get_select_type() == h5s.SEL_ALL else space


def _selected(space: Any, shape: Shape) -> int:
    """How many of the selected elements lie within an array of this shape."""
    if space.get_select_type() == h5s.SEL_ALL:
        return math.prod(shape)
    if space.get_select_type() == h5s.SEL_NONE or space.get_simple_extent_ndims() != len(shape):
        return 0
    space.select_hyperslab((0,) * len(shape), shape, op=h5s.SELECT_AND)
    return int(space.get_select_npoints())
