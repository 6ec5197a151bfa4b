"""Reading one HDF5 dataset: in place if its bytes are plain, or else through the library."""

import math
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5s, h5t
from numpy.typing import NDArray

from precond_cli.formats.arrays import GrainedArray, MemoryArray, TypedArray, laid_out
from precond_cli.formats.base import UnusableArray
from precond_cli.formats.boxes import Box, Shape, extents
from precond_cli.formats.elements import BFLOAT16, Element, element_of
from precond_cli.formats.hdf5_library import (
    OpenFile,
    reading,
)
from precond_cli.formats.hdf5_storage import Storage
from precond_cli.formats.layout import name_bytes, name_text

_MATLAB_NUMBERS = ("double", "single", "int", "uint", "logical")

# The types whose bytes NumPy reads as they are. Any other goes through the library.
_PLAIN_TYPES = [
    (h5t.py_create(dtype), dtype)
    for order in "<>"
    for code in ("f4", "f8", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")
    for dtype in [np.dtype(order + code)]
]


def load_dataset(file: OpenFile, name: str) -> TypedArray:
    with reading():
        dataset = h5d.open(file.id, name_bytes(name))
        stored_shape, is_matlab = dataset.shape, h5a.exists(dataset, b"MATLAB_class")
        element, is_plain = _element(dataset.get_type())
        if is_matlab:
            element = _matlab_element(dataset, element)
        if stored_shape is None or 0 in stored_shape:
            raise UnusableArray("empty")
        # MATLAB stores its column-major arrays with the axes reversed.
        shape = stored_shape[::-1] if is_matlab else stored_shape
        storage = Storage(file)
        offset = dataset.get_offset() if dataset.get_storage_size() else None
        if offset is not None and is_plain:
            size = math.prod(shape) * element.stored.itemsize
            data = storage.holding(dataset, offset, size)
            array = laid_out(data, offset, shape, element, fortran=is_matlab)
        else:
            grain = storage.check(dataset)
            array = _library_array(file, name, dataset, element, grain, is_matlab)
        array.files, array.caveat = tuple(storage.other_files), storage.caveat
        return array


def _element(kind: Any) -> tuple[Element, bool]:
    """The stored type, and whether the file's bytes are already that."""
    for plain, dtype in _PLAIN_TYPES:
        if kind.equal(plain):
            return element_of(dtype), True
    try:
        element = element_of(kind.dtype)
    except TypeError:
        raise UnusableArray("not numeric") from None
    if kind.get_class() == h5t.FLOAT:  # The library widens it, but it keeps its own rounding.
        rounding = max(element.rounding, 2.0 ** -(kind.get_fields()[4] + 1))
        name = BFLOAT16.name if rounding == BFLOAT16.rounding else element.name
        return element._replace(name=name, rounding=rounding), False
    return element, element == BFLOAT16


def _matlab_element(dataset: Any, element: Element) -> Element:
    attributes = h5py.Dataset(dataset).attrs
    kind = attributes["MATLAB_class"]
    kind = name_text(kind) if isinstance(kind, bytes) else str(kind)
    if not kind.startswith(_MATLAB_NUMBERS):
        raise UnusableArray(f"a MATLAB {kind}, not numeric")
    if attributes.get("MATLAB_empty"):  # The dataset then holds the shape.
        raise UnusableArray("empty")
    return element._replace(name="bool") if kind == "logical" else element


def _read(dataset: Any, element: Element, shape: Shape, selection: Any) -> NDArray[Any]:
    values = np.empty(shape, element.stored)
    memory_type = dataset.get_type() if element == BFLOAT16 else None
    dataset.read(h5s.create_simple(shape) if shape else h5s.ALL, selection, values, memory_type)
    return values


class _LibraryArray(GrainedArray):
    def __init__(
        self, file: OpenFile, name: str, shape: Shape, element: Element, grain: Shape, step: int
    ) -> None:
        """A `step` of -1 reverses the axes."""
        super().__init__(shape[::step], element, grain[::step])
        self._file, self._link, self._step = file, name_bytes(name), step

    def read_box(self, box: Box) -> NDArray[Any]:
        box = box[:: self._step]
        with reading():
            # An open dataset keeps megabytes of cached chunks, and a file can have thousands.
            dataset = h5d.open(self._file.id, self._link)
            selection = dataset.get_space()
            selection.select_hyperslab(tuple(side.start for side in box), extents(box))
            values = _read(dataset, self.element, extents(box), selection)
        return values.T if self._step < 0 else values


def _library_array(
    file: OpenFile, name: str, dataset: Any, element: Element, grain: Shape, is_matlab: bool
) -> TypedArray:
    if not dataset.shape:
        return MemoryArray(_read(dataset, element, (), h5s.ALL), element)
    return _LibraryArray(file, name, dataset.shape, element, grain, -1 if is_matlab else 1)
