"""Reading HDF5: groups, links and settings, and datasets in place if their bytes are plain."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5s, h5t
from numpy.typing import NDArray

from precond_cli.errors import InputError, PrecondError
from precond_cli.formats import refusals
from precond_cli.formats.base import NO_SETTINGS, Contents, Entry, Scalar, UnusableArray
from precond_cli.formats.hdf5.integrity import Storage
from precond_cli.formats.hdf5.library import LIBRARY_ERRORS, OpenFile, open_file, translating_errors
from precond_cli.formats.hdf5.values import decoded
from precond_cli.formats.result_file import SIGNATURE_KEY, name_bytes, name_text, recorded_settings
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
from precond_cli.formats.storage.source import FileSource

_MATLAB_INTERNALS = ("/#refs#", "/#subsystem#")


def contents(source: FileSource, cleanup: ExitStack) -> Contents:
    with translating_errors():
        file = open_file(source)
        cleanup.callback(file.close)
        return Contents(_entries(file), _settings(file), partial(_find, file), may_link=True)


def _settings(file: OpenFile) -> Mapping[str, Scalar]:
    if not h5a.exists(file.id, SIGNATURE_KEY.encode()):
        return NO_SETTINGS
    keys: list[bytes] = []
    h5a.iterate(file.id, keys.append)
    return recorded_settings({name_text(key): _scalar(h5a.open(file.id, key)) for key in keys})


def _scalar(attribute: Any) -> object:
    """Strings of variable length are left alone: if their heap is damaged, HDF5 never returns."""
    try:
        dtype = attribute.dtype
    except TypeError:
        return None
    if attribute.shape != () or dtype.kind not in "biufS":
        return None
    value = np.empty((), dtype)
    attribute.read(value)
    return name_text(value.item()) if dtype.kind == "S" else value.item()


def _find(file: OpenFile, name: str) -> Entry | None:
    if not file.source.reachable_by_path:
        return None  # Only the full walk refuses the external links of a piped file.
    name = "/" + name.strip("/")
    try:
        found = h5o.open(file.id, name_bytes(name))
    except LIBRARY_ERRORS:
        return None
    return _dataset_entry(file, name) if isinstance(found, h5d.DatasetID) else None


def _dataset_entry(file: OpenFile, name: str) -> Entry:
    """The entry holds a name, because an open dataset would keep a linked file open."""
    return Entry(name, partial(load_dataset, file, name))


def _entries(file: OpenFile) -> Iterator[Entry]:
    with translating_errors():
        yield from _walk(file, h5g.open(file.id, b"/"), "", ())


def _walk(file: OpenFile, group: Any, prefix: str, above: tuple[Any, ...]) -> Iterator[Entry]:
    """Follow every link, which h5py's `visit` does not, except those that lead in a circle."""
    if group in above:
        return
    links: list[bytes] = []
    group.links.iterate(links.append)
    if refusal := _not_an_array(file, group, prefix, links):
        yield Entry.failing(prefix or "/", refusal)
        return
    for link in links:
        name = f"{prefix}/{name_text(link)}"
        if name in _MATLAB_INTERNALS:
            yield Entry.failing(name, UnusableArray("part of MATLAB's cells and objects"))
            continue
        try:
            child = _follow(file, group, link)
        except InputError as error:
            yield Entry.failing(name, error)._replace(is_broken_link=True)
            continue
        if isinstance(child, h5g.GroupID):
            yield from _walk(file, child, name, (*above, group))
        elif isinstance(child, h5d.DatasetID):
            yield _dataset_entry(file, name)


def _not_an_array(file: OpenFile, group: Any, name: str, links: list[bytes]) -> InputError | None:
    """For a group whose datasets are the parts of one matrix, and mean nothing apart."""
    if {b"data", b"indices", b"indptr"} <= {*links} or h5a.exists(group, b"MATLAB_sparse"):
        return refusals.sparse("save it dense, or choose other arrays with FILE:NAME")
    is_pandas = h5a.exists(group, b"pandas_type")
    if is_pandas and not str(_scalar(h5a.open(group, b"pandas_type"))).startswith("series"):
        return refusals.pandas_frame(file.source.path, name or "/")
    return None


def _follow(file: OpenFile, group: Any, link: bytes) -> Any:
    kind = group.links.get_info(link).type
    if kind == h5l.TYPE_HARD:
        with translating_errors():
            return h5o.open(group, link)
    target = group.links.get_val(link)
    if kind == h5l.TYPE_EXTERNAL:
        file.require_path("links to another file")
        target = b":".join(target)
    try:
        return h5o.open(group, link)
    except LIBRARY_ERRORS:
        hint = "restore what it leads to, or choose the other arrays with FILE:NAME"
        raise InputError(f"a broken link to {os.fsdecode(target)}", hint=hint) from None


_MATLAB_NUMBERS = ("double", "single", "int", "uint", "logical")

# The types whose bytes NumPy reads as they are. Any other goes through the library.
_PLAIN_TYPES = [
    (h5t.py_create(dtype), dtype)
    for order in "<>"
    for code in ("f4", "f8", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")
    for dtype in [np.dtype(order + code)]
]


def load_dataset(file: OpenFile, name: str) -> TypedArray:
    with translating_errors():
        dataset = h5d.open(file.id, name_bytes(name))
        stored_shape, is_matlab = dataset.shape, h5a.exists(dataset, b"MATLAB_class")
        try:
            element, is_plain = _element(dataset.get_type())
            if is_matlab:
                element = _matlab_element(dataset, element)
            if stored_shape is None or 0 in stored_shape:
                raise UnusableArray("empty")
        except UnusableArray as reason:
            shape = stored_shape[::-1] if stored_shape and is_matlab else stored_shape
            if dataset.get_type().get_class() == h5t.STRING:
                raise reason.described(shape, "text", partial(_text, file, name)) from None
            raise reason.described(shape, _type_name(dataset)) from None
        # MATLAB stores its column-major arrays with the axes reversed.
        shape = stored_shape[::-1] if is_matlab else stored_shape
        storage = Storage(file)
        try:
            storage.note_links_to(dataset, file.id, name)
            grain, holes, conventions = storage.check(dataset, element.stored)
            if is_plain and dataset.get_storage_size() and (offset := dataset.get_offset()):
                data = storage.holding(dataset)
                array = laid_out(data, offset, shape, element, fortran=is_matlab)
            else:
                array = _library_array(file, name, dataset, element, grain, is_matlab)
            array = decoded(
                array, conventions, holes.transposed() if holes and is_matlab else holes
            )
        except PrecondError as error:
            array = UnreadableArray(shape, element, error)
        array.files = tuple(storage.other_files)
        return array


def _text(file: OpenFile, name: str) -> Any:
    with translating_errors():
        return h5py.Dataset(h5d.open(file.id, name_bytes(name)))[()]


def _type_name(dataset: Any) -> str:
    try:
        return str(dataset.dtype.name)
    except TypeError:
        return "unknown"


def _element(kind: Any) -> tuple[Element, bool]:
    """The stored type, and whether the file's bytes are already that."""
    for plain, dtype in _PLAIN_TYPES:
        if kind.equal(plain):
            return element_of(dtype), True
    if kind.get_class() == h5t.BITFIELD and kind.get_size() == 1:  # PyTables' booleans.
        return element_of(np.dtype(np.uint8))._replace(name="bool"), True
    try:
        element = element_of(kind.dtype)
    except TypeError:
        raise UnusableArray("not numeric") from None
    if kind.get_class() == h5t.FLOAT:  # The library widens it, but it keeps its own rounding.
        rounding = max(element.rounding, 2.0 ** -(kind.get_fields()[4] + 1))
        name = BFLOAT16.name if rounding == BFLOAT16.rounding else element.name
        step = BFLOAT16.step if name == BFLOAT16.name else element.step
        return element._replace(name=name, rounding=rounding, step=step), False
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


def _read_selection(dataset: Any, element: Element, shape: Shape, selection: Any) -> NDArray[Any]:
    values = np.empty(shape, element.stored)
    kind = dataset.get_type()
    memory_type = kind if element == BFLOAT16 or kind.get_class() == h5t.BITFIELD else None
    dataset.read(h5s.create_simple(shape) if shape else h5s.ALL, selection, values, memory_type)
    return values


class _LibraryArray(GrainedArray):
    def __init__(
        self, file: OpenFile, name: str, shape: Shape, element: Element, grain: Shape, step: int
    ) -> None:
        """A `step` of -1 reverses the axes."""
        super().__init__(shape[::step], element, grain[::step])
        self._file = file
        self._link = name_bytes(name)
        self._step = step

    def read_box(self, box: Box) -> NDArray[Any]:
        box = box[:: self._step]
        with translating_errors():
            # An open dataset keeps megabytes of cached chunks, and a file can have thousands.
            dataset = h5d.open(self._file.id, self._link)
            selection = dataset.get_space()
            selection.select_hyperslab(tuple(side.start for side in box), extents(box))
            values = _read_selection(dataset, self.element, extents(box), selection)
        return values.T if self._step < 0 else values


def _library_array(
    file: OpenFile, name: str, dataset: Any, element: Element, grain: Shape, is_matlab: bool
) -> TypedArray:
    if not dataset.shape:
        return MemoryArray.of(_read_selection(dataset, element, (), h5s.ALL), element)
    return _LibraryArray(file, name, dataset.shape, element, grain, -1 if is_matlab else 1)
