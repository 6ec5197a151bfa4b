"""Where an HDF5 dataset's values are, and whether they are all there.

Wherever values are absent, the library reads zeros and says nothing. So before any are read, the
storage is checked: the chunks, the sources of a virtual dataset, and raw external files.
"""

import math
import os
import resource
from contextlib import suppress
from typing import Any

from h5py import h5d, h5f, h5o, h5s

from precond_cli.errors import InputError, ResourceError
from precond_cli.formats.hdf5.library import LIBRARY_ERRORS, OpenFile, open_path, require_filters
from precond_cli.formats.result_file import name_bytes
from precond_cli.formats.storage.boxes import Shape
from precond_cli.formats.storage.files import File, Readable, cut_short

_LEAST_WRITTEN = 0.01  # A dataset with a smaller share of its values stored is refused.
_DEEPEST_VIRTUAL = 16
_SPARE_DESCRIPTORS = 32


class _LinkedFile:
    """Opened for each read, since one file can link to more than a process may hold open."""

    seekable = True

    def __init__(self, path: str) -> None:
        self._path = path

    def read_at(self, buffer: memoryview, offset: int) -> None:
        File(os.open(self._path, os.O_RDONLY), self._path).read_at(buffer, offset)


class Storage:
    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self.other_files: dict[str, None] = {}
        self.caveat: str | None = None

    def _home(self, dataset: Any) -> str:
        name = h5f.get_name(dataset)
        if name != self._file.name:
            self._file.require_path("links to another file")
            self.other_files[os.fsdecode(name)] = None
        return os.fsdecode(name)

    def holding(self, dataset: Any, offset: int, size: int) -> Readable:
        """The bytes of the file that holds a contiguous dataset."""
        home, source = self._home(dataset), self._file.source
        is_linked = home in self.other_files
        end = os.path.getsize(home) if is_linked else source.size
        if size != dataset.get_storage_size() or offset + size > end:
            raise cut_short()
        return _LinkedFile(home) if is_linked else source.data

    def check(self, dataset: Any, depth: int = 0) -> Shape:
        """Check the storage, and give the shape of the pieces in which it is read."""
        shape: Shape = dataset.shape
        creation = dataset.get_create_plist()
        layout, home = creation.get_layout(), self._home(dataset)
        size = math.prod(shape) * dataset.get_type().get_size()
        if layout == h5d.CHUNKED:
            require_filters(creation)
            chunk: Shape = creation.get_chunk()
            count = math.prod(-(-length // step) for length, step in zip(shape, chunk, strict=True))
            self._note_share(dataset.get_num_chunks(), count, "chunks were never written")
            return chunk
        if layout == h5d.VIRTUAL:
            return self._check_virtual(dataset, creation, home, depth)
        if creation.get_external_count():
            self._check_external(creation, size)
        elif not dataset.get_storage_size():
            raise InputError("the dataset was created, but its values were never written")
        elif layout == h5d.CONTIGUOUS:
            self.holding(dataset, dataset.get_offset(), size)
        elif size != dataset.get_storage_size():
            raise cut_short()
        return (1,) * len(shape)

    def _note_share(self, present: int, total: int, what: str) -> None:
        if present < total:
            absence = f"{total - present:,} of its {total:,} {what}"
            if present < _LEAST_WRITTEN * total:
                raise InputError(absence)
            self.caveat = f"{absence}, and read as the fill value"

    def _check_external(self, creation: Any, size: int) -> None:
        for index in range(creation.get_external_count()):
            name, offset, length = creation.get_external(index)
            path, length = os.fsdecode(name), min(length, size)
            if length and not (os.path.isfile(path) and os.path.getsize(path) >= offset + length):
                raise InputError(f"its values are in {path}, which is missing or truncated")
            self.other_files[path] = None
            size -= length

    def _check_virtual(self, dataset: Any, creation: Any, home: str, depth: int) -> Shape:
        if depth > _DEEPEST_VIRTUAL:
            raise InputError("the virtual dataset is its own source")
        covered, grain = 0, (1,) * len(dataset.shape)
        for index in range(creation.get_virtual_count()):
            path = creation.get_virtual_filename(index).replace("%%", "%")
            name = creation.get_virtual_dsetname(index).replace("%%", "%")
            source = self._open_source(home, path, name)
            wanted = _selected(creation.get_virtual_vspace(index), dataset.shape)
            if _selected(_source_space(creation, index, source), source.shape) < wanted:
                raise InputError(f"the virtual dataset's source {path}:{name} is too small")
            covered += wanted
            chunk = self.check(source, depth + 1)
            grain = tuple(map(max, grain, ((1,) * len(grain) + chunk)[-len(grain) :]))
        _allow_open_files(len(self.other_files))
        self._note_share(covered, math.prod(dataset.shape), "values have no source")
        return grain

    def _open_source(self, home: str, path: str, name: str) -> Any:
        """Look where the library does: at an absolute path, beside the file, then here."""
        if path == "." and home == os.fsdecode(self._file.name):
            places = []
        else:
            self._file.require_path("is a virtual dataset")
            relative = os.path.basename(path) if os.path.isabs(path) else path
            folders = os.path.dirname(home), "", os.path.dirname(os.path.realpath(home))
            places = [path] * os.path.isabs(path) + [os.path.join(f, relative) for f in folders]
        try:
            found = home if path == "." else next(filter(os.path.isfile, places))
            source = h5o.open(open_path(found) if places else self._file.id, name_bytes(name))
        except (StopIteration, *LIBRARY_ERRORS):
            source = None
        if not isinstance(source, h5d.DatasetID):
            raise InputError(
                f"the virtual dataset's source {path}:{name} is missing or unreadable",
                hint="restore it; without it, these values would read as zeros",
            )
        return source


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
