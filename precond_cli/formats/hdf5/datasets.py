"""An HDF5 dataset as an array: read in place if its bytes are plain, or else by the library.

MATLAB stores its column-major arrays with the axes reversed, and they are reversed back here.
"""

from functools import partial
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5s, h5t
from numpy.typing import NDArray

from precond_cli.errors import PrecondError
from precond_cli.formats.base import UnusableArray
from precond_cli.formats.hdf5.integrity import Storage
from precond_cli.formats.hdf5.library import OpenFile, translating_errors
from precond_cli.formats.hdf5.values import decoded
from precond_cli.formats.result_file import name_bytes, name_text
from precond_cli.formats.storage.arrays import (
    BFLOAT16,
    Element,
    MemoryArray,
    TypedArray,
    UnreadableArray,
    element_of,
)
from precond_cli.formats.storage.boxes import Box, Shape, extents
from precond_cli.formats.storage.grains import GrainedArray, laid_out

_MATLAB_NUMBERS = ("double", "single", "int", "uint", "logical")

# The types whose bytes NumPy reads as they are. Any other goes through the library.
_PLAIN_DTYPES = [
    np.dtype(order + code)
    for order in "<>"
    for code in ("f4", "f8", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")
]
_PLAIN_TYPES = [(h5t.py_create(dtype), dtype) for dtype in _PLAIN_DTYPES]


def load_dataset(file: OpenFile, name: str) -> TypedArray:
    with translating_errors():
        dataset = h5d.open(file.id, name_bytes(name))
        is_matlab = h5a.exists(dataset, b"MATLAB_class")
        shape = dataset.shape  # None for a dataset without a dataspace.
        if is_matlab and shape is not None:
            shape = shape[::-1]
        try:
            element, is_plain = _element(dataset.get_type())
            if is_matlab:
                element = _matlab_element(dataset, element)
            if shape is None or 0 in shape:
                raise UnusableArray("empty")
        except UnusableArray as reason:
            if dataset.get_type().get_class() == h5t.STRING:
                raise reason.described(shape, "text", partial(_text, file, name)) from None
            raise reason.described(shape, _type_name(dataset)) from None

        storage = Storage(file)
        try:
            storage.note_links_to(dataset, file.id, name)
            checked = storage.check(dataset, element.stored)
            offset = _offset_of_values(dataset) if is_plain else None
            if offset:
                data = storage.file_holding(dataset)
                array = laid_out(data, offset, shape, element, fortran=is_matlab)
            elif shape == ():
                array = MemoryArray.of(_read_selection(dataset, element, shape, h5s.ALL), element)
            else:
                array = _LibraryArray(
                    file, name, shape, element, checked.grain, is_transposed=is_matlab
                )
            holes = checked.holes
            if holes and is_matlab:
                holes = holes.transposed()
            array = decoded(array, checked.conventions, holes)
        except PrecondError as error:
            array = UnreadableArray(shape, element, error)
        array.files = tuple(storage.other_files)
        return array


def _offset_of_values(dataset: Any) -> int | None:
    """None unless they lie in one piece, in the HDF5 file itself."""
    if dataset.get_storage_size() == 0:
        return None
    offset: int | None = dataset.get_offset()
    return offset


def _text(file: OpenFile, name: str) -> Any:
    with translating_errors():
        return h5py.Dataset(h5d.open(file.id, name_bytes(name)))[()]


def _type_name(dataset: Any) -> str:
    try:
        return str(dataset.dtype.name)
    except TypeError:
        return "unknown"


def _element(kind: Any) -> tuple[Element, bool]:
    """The element for one of the library's types, and whether its bytes can be read in place."""
    for plain, dtype in _PLAIN_TYPES:
        if kind.equal(plain):
            return element_of(dtype), True
    if kind.get_class() == h5t.BITFIELD and kind.get_size() == 1:  # PyTables' booleans.
        return element_of(np.dtype(np.uint8))._replace(name="bool"), True
    try:
        element = element_of(kind.dtype)
    except TypeError:
        raise UnusableArray("not numeric") from None
    if kind.get_class() == h5t.FLOAT:
        return _with_own_precision(element, kind), False
    return element, element == BFLOAT16


def _with_own_precision(widened: Element, kind: Any) -> Element:
    """For a float that NumPy lacks. The library widens it, which makes it no more precise."""
    *_, mantissa_bits = kind.get_fields()
    rounding = max(widened.rounding, 2.0 ** -(mantissa_bits + 1))
    if rounding == BFLOAT16.rounding:
        return widened._replace(name=BFLOAT16.name, rounding=rounding, step=BFLOAT16.step)
    return widened._replace(rounding=rounding)


def _matlab_element(dataset: Any, element: Element) -> Element:
    attributes = h5py.Dataset(dataset).attrs
    kind = attributes["MATLAB_class"]
    kind = name_text(kind) if isinstance(kind, bytes) else str(kind)
    if not kind.startswith(_MATLAB_NUMBERS):
        raise UnusableArray(f"a MATLAB {kind}, not numeric")
    if attributes.get("MATLAB_empty"):  # The dataset then holds the shape.
        raise UnusableArray("empty")
    return element._replace(name="bool") if kind == "logical" else element


def _read_selection(dataset: Any, element: Element, shape: Shape, selection: Any) -> NDArray[Any]:
    values = np.empty(shape, element.stored)
    kind = dataset.get_type()
    # The library cannot convert raw bytes or bit fields. Asked for their own type, it copies them.
    is_raw = element == BFLOAT16 or kind.get_class() == h5t.BITFIELD
    memory_type = kind if is_raw else None
    memory_space = h5s.create_simple(shape) if shape else h5s.ALL
    dataset.read(memory_space, selection, values, memory_type)
    return values


class _LibraryArray(GrainedArray):
    """If it `is_transposed`, `shape` has the dataset's axes in reverse."""

    def __init__(
        self,
        file: OpenFile,
        name: str,
        shape: Shape,
        element: Element,
        stored_grain: Shape,
        *,
        is_transposed: bool,
    ) -> None:
        super().__init__(shape, element, stored_grain[::-1] if is_transposed else stored_grain)
        self._file = file
        self._link = name_bytes(name)
        self._is_transposed = is_transposed

    def read_box(self, box: Box) -> NDArray[Any]:
        if self._is_transposed:
            return self._read_stored_box(box[::-1]).T
        return self._read_stored_box(box)

    def _read_stored_box(self, box: Box) -> NDArray[Any]:
        with translating_errors():
            # It is opened for each read, since an open dataset keeps megabytes of cached chunks,
            # and a file can have thousands of datasets.
            dataset = h5d.open(self._file.id, self._link)
            selection = dataset.get_space()
            selection.select_hyperslab(tuple(side.start for side in box), extents(box))
            return _read_selection(dataset, self.element, extents(box), selection)
