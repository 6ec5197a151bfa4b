"""Writing results to HDF5.

The library only lays the file out, through h5py's low-level calls, which cost a fraction of the
usual ones. Datasets are contiguous and allocated at once, and their values are written by offset,
outside the library and its global lock.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5f, h5fd, h5p, h5s, h5t
from numpy.typing import NDArray

from precond_cli.formats.base import ArraySink, FormatWriter, Scalar
from precond_cli.formats.result_file import STAMP, Names, name_bytes
from precond_cli.formats.storage.files import PIECE, File
from precond_cli.formats.storage.library_file import LibraryFile
from precond_cli.formats.storage.records import Records, RecordSink

_PAGE = 4096
_SCALAR = h5s.create(h5s.SCALAR)

# Without times, equal results are equal files.
_FILE_CREATION = h5p.create(h5p.FILE_CREATE)
_FILE_CREATION.set_obj_track_times(False)
# Up to 32 attributes stay in the root group's header, so the settings need no heap and tree.
_FILE_CREATION.set_attr_phase_change(32, 24)

_DATASET_CREATION = h5p.create(h5p.DATASET_CREATE)
_DATASET_CREATION.set_obj_track_times(False)
_DATASET_CREATION.set_alloc_time(h5d.ALLOC_TIME_EARLY)
_DATASET_CREATION.set_fill_time(h5d.FILL_TIME_NEVER)

_LINK_CREATION = h5p.create(h5p.LINK_CREATE)
_LINK_CREATION.set_create_intermediate_group(True)
_LINK_CREATION.set_char_encoding(h5t.CSET_UTF8)


@cache
def _type(dtype: np.dtype[Any]) -> Any:
    return h5t.py_create(dtype, logical=True)


def _scalar(value: Scalar) -> NDArray[Any]:
    """Text has a fixed length, which puts it under the metadata's checksums."""
    if not isinstance(value, str):
        return np.array(value)
    text = name_bytes(value)
    return np.array(text, h5py.string_dtype("utf-8", max(len(text), 1)))


class Hdf5Writer(FormatWriter):
    is_container = True

    def __init__(self, path: str, file: File, scratch_folder: str | None) -> None:
        self._file = LibraryFile(file)
        self._names = Names(path)
        self._settings = dict(STAMP)
        access = h5p.create(h5p.FILE_ACCESS)
        access.set_fileobj_driver(h5fd.fileobj_driver, self._file)
        # Otherwise the file is written only once nothing holds a dataset. A profiler, such as
        # Dask's, can keep a frame that does, and an empty file would then be published.
        access.set_fclose_degree(h5f.CLOSE_STRONG)
        access.set_alignment(PIECE, _PAGE)  # Datasets of a PIECE or more begin on a page.
        # Readable from HDF5 1.8 on. Unlike the oldest layout, it has checksums on its metadata.
        access.set_libver_bounds(h5f.LIBVER_V18, h5f.LIBVER_V18)
        self._id = h5f.create(b"result", h5f.ACC_TRUNC, fcpl=_FILE_CREATION, fapl=access)

    def create(
        self,
        group: str | None,
        field: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        in_order: bool = True,
    ) -> ArraySink:
        name = name_bytes(self._names.claim(group, field))
        space = h5s.create_simple(shape) if shape else _SCALAR
        kind = _type(np.dtype(dtype))
        try:
            dataset = h5d.create(self._id, name, kind, space, _DATASET_CREATION, _LINK_CREATION)
        finally:
            self._file.check()
        offset = dataset.get_offset() or 0  # An empty dataset has none.
        return RecordSink(self._file, offset, Records(shape, dtype))

    def record_settings(self, settings: Mapping[str, Scalar]) -> None:
        self._settings.update(settings)

    def complete(self) -> None:
        try:
            for key, value in self._settings.items():
                scalar = _scalar(value)
                attribute = h5a.create(self._id, key.encode(), _type(scalar.dtype), _SCALAR)
                attribute.write(scalar, _type(scalar.dtype))
                attribute.close()
            self._id.close()
        finally:
            self._file.check()
        self._file.complete()

    def abandon(self) -> None:
        self._file.abandon()
        if self._id.valid:
            with suppress(OSError, RuntimeError):
                self._id.close()
