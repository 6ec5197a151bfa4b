"""Where an HDF5 dataset's values are, and whether they are all there.

Wherever values are absent, the library reads zeros and says nothing. So before any are read, the
storage is checked: the chunks, the sources of a virtual dataset, and raw external files.
"""

import math
import os
import resource
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from h5py import h5d, h5f, h5o, h5s

from precond_cli.errors import InputError, ResourceError
from precond_cli.formats.hdf5.holes import Holes, unwritten_chunks, values_without_source
from precond_cli.formats.hdf5.library import LIBRARY_ERRORS, OpenFile, open_path, require_filters
from precond_cli.formats.hdf5.links import files_on_the_way, find_file, prefix_folders
from precond_cli.formats.hdf5.values import NOT_PACKED, Conventions, conventions_of
from precond_cli.formats.result_file import name_bytes
from precond_cli.formats.storage.boxes import Shape
from precond_cli.formats.storage.files import LinkedFile, Readable, cut_short

_DEEPEST_VIRTUAL = 16
_SPARE_DESCRIPTORS = 32


class Checked(NamedTuple):
    grain: Shape  # Of the pieces in which the dataset is read.
    holes: Holes | None
    conventions: Conventions


class Storage:
    """It checks one dataset, and gathers the other files that its values depend on."""

    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self.other_files: dict[str, None] = {}  # A set that keeps its order.

    def note_links_to(self, dataset: Any, start: Any, name: str) -> None:
        """Note the files on the way to a dataset that was opened as `name`, from `start`."""
        if h5f.get_name(dataset) != h5f.get_name(start):
            self._file.require_path("links to another file")
            self.other_files |= dict.fromkeys(files_on_the_way(start, name_bytes(name)))

    def _home(self, dataset: Any) -> str:
        """The path of the file that holds the dataset. It is noted if it is another file."""
        name = h5f.get_name(dataset)
        if name != self._file.name:
            self.other_files[os.fsdecode(name)] = None
        return os.fsdecode(name)

    def file_holding(self, dataset: Any) -> Readable:
        home = self._home(dataset)
        return LinkedFile(home) if home in self.other_files else self._file.source.data

    def check(self, dataset: Any, stored: np.dtype[Any], depth: int = 0) -> Checked:
        """`depth` counts the virtual datasets that have led to this one."""
        shape: Shape = dataset.shape
        creation = dataset.get_create_plist()
        layout = creation.get_layout()
        home = self._home(dataset)
        conventions = conventions_of(dataset, creation, stored)
        if layout == h5d.CHUNKED:
            require_filters(creation)
            chunk = creation.get_chunk()
            return Checked(chunk, unwritten_chunks(dataset, chunk), conventions)
        if layout == h5d.VIRTUAL:
            return self._check_virtual(dataset, creation, conventions, depth)
        size = math.prod(shape) * dataset.get_type().get_size()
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
        return Checked(grain=(1,) * len(shape), holes=None, conventions=conventions)

    def _check_external(self, creation: Any, home: str, size: int) -> None:
        """The dataset's `size` bytes are raw parts of other files, one after another."""
        folders = prefix_folders("HDF5_EXTFILE_PREFIX", home)
        folder = folders[0] if folders else ""
        left = size
        for index in range(creation.get_external_count()):
            name, offset, reserved = creation.get_external(index)
            path = os.path.join(folder, os.fsdecode(name))
            used = min(reserved, left)
            if used > 0 and not (os.path.isfile(path) and os.path.getsize(path) >= offset + used):
                raise InputError(f"its values are in {path}, which is missing or truncated")
            self.other_files[path] = None
            left -= used

    def _check_virtual(
        self, dataset: Any, creation: Any, conventions: Conventions, depth: int
    ) -> Checked:
        """Its grain is the largest of its sources', and it takes on their fill values."""
        if depth > _DEEPEST_VIRTUAL:
            raise InputError("the virtual dataset is its own source")
        shape = dataset.shape
        grain = (1,) * len(shape)
        selections = []  # For each source: the part of this dataset that it fills.
        covered = 0
        for index in range(creation.get_virtual_count()):
            path = creation.get_virtual_filename(index).replace("%%", "%")
            name = creation.get_virtual_dsetname(index).replace("%%", "%")
            title = f"the virtual dataset's source {path}:{name}"
            source = self._open_source(dataset, path, name)
            selection = creation.get_virtual_vspace(index)
            wanted = _count_selected(selection, shape)
            part = _selection_in_source(creation, index, source)
            if _count_selected(part, source.shape) < wanted:
                raise InputError(f"{title} is too small")
            theirs = self.check(source, source.dtype, depth + 1)
            if theirs.holes and wanted > 0:
                first, last = part.get_select_bounds()
                if place := theirs.holes.first_between(first, last, theirs.grain):
                    raise InputError(f"{title} has {theirs.holes.what} at {place}")
            if theirs.conventions.packing not in (NOT_PACKED, conventions.packing):
                raise InputError(f"{title} is packed in another way")
            fills = dict.fromkeys(conventions.fills + theirs.conventions.fills)
            conventions = conventions._replace(fills=tuple(fills))
            grain = _coarser_grain(grain, theirs.grain)
            selections.append(selection)
            covered += wanted
        _allow_open_files(len(self.other_files))
        holes = values_without_source(selections, covered=covered, total=math.prod(shape))
        return Checked(grain, holes, conventions)

    def _open_source(self, dataset: Any, path: str, name: str) -> Any:
        """A `path` of "." stands for the virtual dataset's own file."""
        home = self._home(dataset)
        is_in_open_file = path == "." and home not in self.other_files
        if not is_in_open_file:
            self._file.require_path("is a virtual dataset")
        found = home if path == "." else find_file(path, home, "HDF5_VDS_PREFIX")
        if found is None:
            raise _missing_source(path, name)
        try:
            file = self._file.id if is_in_open_file else open_path(found)
            source = h5o.open(file, name_bytes(name))
        except LIBRARY_ERRORS:
            raise _missing_source(path, name) from None
        if not isinstance(source, h5d.DatasetID):
            raise _missing_source(path, name)
        if h5f.get_name(file) != self._file.name:
            self.other_files[found] = None
        self.note_links_to(source, file, name)
        return source


def _missing_source(path: str, name: str) -> InputError:
    return InputError(
        f"the virtual dataset's source {path}:{name} is missing or unreadable",
        hint="restore it; without it, these values would read as zeros",
    )


def _coarser_grain(grain: Shape, source_grain: Shape) -> Shape:
    """A source may have fewer axes or more, so the two are lined up at their last axes."""
    coarser = list(grain)
    for from_end in range(1, min(len(grain), len(source_grain)) + 1):
        coarser[-from_end] = max(grain[-from_end], source_grain[-from_end])
    return tuple(coarser)


def _allow_open_files(count: int) -> None:
    """The library holds every source open, and reads zeros for those beyond the limit."""
    needed = count + len(os.listdir("/dev/fd")) + _SPARE_DESCRIPTORS
    wish = 2 * needed  # Twice, for the files that other threads open meanwhile.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wish:
        return
    if hard != resource.RLIM_INFINITY:
        wish = min(wish, hard)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wish, hard))
        soft = wish
    if soft < needed:
        raise ResourceError(
            f"the virtual dataset has {count:,} source files, and only {soft:,} may be open",
            hint="raise the limit with ulimit -n, or name the source files as inputs",
        )


def _selection_in_source(creation: Any, index: int, source: Any) -> Any:
    """The part of a source that the virtual dataset takes."""
    try:
        space = creation.get_virtual_srcspace(index)
    except LIBRARY_ERRORS:  # The library cannot describe "all" of a source that it has not opened.
        return source.get_space()
    return source.get_space() if space.get_select_type() == h5s.SEL_ALL else space


def _count_selected(space: Any, shape: Shape) -> int:
    """How many of the selected elements lie within an array of this shape."""
    if space.get_select_type() == h5s.SEL_ALL:
        return math.prod(shape)
    if space.get_select_type() == h5s.SEL_NONE or space.get_simple_extent_ndims() != len(shape):
        return 0
    space.select_hyperslab((0,) * len(shape), shape, op=h5s.SELECT_AND)
    return int(space.get_select_npoints())
