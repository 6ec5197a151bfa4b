"""Tensors in nested dicts and lists. `data.pkl` holds the nesting, and `data/KEY` each storage."""

import math
import posixpath
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple
from zipfile import ZipInfo

import numpy as np

from precond_cli.errors import InputError
from precond_cli.formats.base import Contents, Entry, StoredArray, UnusableArray
from precond_cli.formats.pytorch.unpickle import DICT, STORAGE, Call, Name, structure
from precond_cli.formats.storage.arrays import RawArray, element_of
from precond_cli.formats.storage.boxes import Shape, c_strides, span
from precond_cli.formats.storage.files import Readable, read_bytes
from precond_cli.formats.storage.grains import StridedArray
from precond_cli.formats.storage.zips import Archive

MAX_INDEX_BYTES = 16 << 20
MAX_DEPTH = 32
_MAX_ITEMS = 1_000_000  # A short pickle can refer to one list any number of times.
_MAX_NAME = 1000
_MAX_AXES = 32
_MAX_COUNT = 2**48  # For a length, a stride or an offset.
# `expand` makes a tensor larger than its storage. Past this size, its repeats are limited.
_FREELY_EXPANDED = 1 << 24
_MAX_REPEATS = 1024

_MAY_HOLD_TENSORS = (Call, list, tuple)  # As against plain numbers and strings.
_DICTS = (DICT, "collections.OrderedDict", "collections.defaultdict")
_TENSORS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
_PLAIN_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter")
_TYPES = {
    "Double": "<f8", "Float": "<f4", "Half": "<f2", "BFloat16": "V2", "Bool": "?",
    "Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1",
    "uint16": "<u2", "uint32": "<u4", "uint64": "<u8",
}  # fmt: skip


def tensors(archive: Archive) -> Contents:
    return Contents(list(_Save(archive).entries()))


class _Tensor(NamedTuple):
    """A tensor is a view of a storage. `start` and `strides` count elements."""

    storage_key: str
    dtype: np.dtype[Any]
    start: int
    shape: Shape
    strides: Shape

    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, c_strides(self.shape), strict=True)
        return all(length == 1 or stride == expected for length, stride, expected in axes)


class _Save:
    """What one call of `torch.save` wrote."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._items_seen = 0
        self._members = {member.filename: member for member in archive.members}
        indexes = (name for name in self._members if posixpath.basename(name) == "data.pkl")
        self._folder = min(indexes, key=len).removesuffix("data.pkl")
        self._storages: dict[str, Readable] = {}
        strays = [name for name in self._members if not name.startswith(self._folder)]
        has_repeated_names = len(self._members) < len(archive.members)
        if strays or has_repeated_names:
            raise InputError(
                "this zip file holds more than one PyTorch save",
                hint="unzip it, or save one dict of all the tensors",
            )

    def entries(self) -> Iterator[Entry]:
        if self._record("byteorder") not in (b"", b"little"):
            raise InputError("this PyTorch file is big-endian", hint="load it, and save it again")
        top = structure(self._record("data.pkl"))
        if type(top) in _MAY_HOLD_TENSORS:
            yield from self._walk(top, keys=())

    def _record(self, name: str) -> bytes:
        """The bytes of a member that is no storage, or none if it is absent."""
        member = self._members.get(self._folder + name)
        if member is None:
            return b""
        if member.file_size > MAX_INDEX_BYTES:
            raise InputError(
                f"all but the tensors of a PyTorch file must fit in {MAX_INDEX_BYTES >> 20} MB",
                hint="save the tensors alone",
            )
        return bytes(read_bytes(self._data(member), 0, member.file_size))

    def _data(self, member: ZipInfo) -> Readable:
        """PyTorch can be told not to compute checksums, and then leaves them 0."""
        return self._archive.data(member, has_checksum=member.CRC != 0)

    def _walk(self, value: Any, keys: tuple[str, ...]) -> Iterator[Entry]:
        """The entries in `value`, to which these keys and list indices lead."""
        items = value.items if isinstance(value, Call) else value
        self._items_seen += 1 + len(items)
        if len(keys) > MAX_DEPTH or self._items_seen > _MAX_ITEMS:
            limits = f"{MAX_DEPTH} levels and {_MAX_ITEMS:,} items"
            raise InputError(f"the nesting of a PyTorch file is limited to {limits}")
        name = "/".join(keys) if keys else None
        children: Iterable[tuple[Any, Any]] = ()
        if isinstance(value, Call) and value.function in _DICTS:
            children = zip(items[::2], items[1::2], strict=False)
        elif isinstance(value, Call):
            yield Entry(name, partial(self._load, value))
        elif text := self._as_text(items):
            yield Entry.failing(name, text)
        else:
            children = enumerate(items)
        for key, child in children:
            if type(child) in _MAY_HOLD_TENSORS:
                yield from self._walk(child, (*keys, _key_text(key)))

    def _as_text(self, items: Any) -> UnusableArray | None:
        """For a list of strings, or of equal lists of them, such as a batch's tokens."""
        is_nested = len(items) > 0 and type(items[0]) is list
        rows = items if is_nested else [items]
        width = len(rows[0])
        size = width * len(rows)
        if width == 0 or type(rows[0][0]) is not str or size > _MAX_ITEMS:
            return None
        if is_nested:
            self._items_seen += size
        if not all(_is_row_of_strings(row, width) for row in rows):
            return None
        shape = (len(rows), width) if is_nested else (width,)
        return UnusableArray("text, not numeric").described(shape, "text", lambda: items)

    def _load(self, call: Call) -> StoredArray:
        tensor = _tensor_of(_unwrapped(call))
        shape, itemsize = tensor.shape, tensor.dtype.itemsize
        element = element_of(tensor.dtype)
        size = math.prod(shape)
        if size == 0:
            raise UnusableArray(f"empty, of shape {shape}").described(shape, element.name)
        member = self._members.get(f"{self._folder}data/{tensor.storage_key}")
        if member is None or not self._archive.could_hold(member):
            raise InputError("truncated or damaged: the tensor's storage is missing")
        reach = span(shape, tensor.strides)
        if (tensor.start + reach) * itemsize > member.file_size:
            raise _damaged()
        if size > _FREELY_EXPANDED and size > _MAX_REPEATS * reach:
            reason = UnusableArray("a few values expanded many times", hint="save it contiguous()")
            raise reason.described(shape, element.name)
        if tensor.storage_key not in self._storages:
            self._storages[tensor.storage_key] = self._data(member)
        storage = self._storages[tensor.storage_key]
        offset = tensor.start * itemsize
        if tensor.is_contiguous():
            return RawArray(storage, offset, shape, element)
        return StridedArray(storage, offset, shape, element, tensor.strides)


def _is_row_of_strings(row: Any, width: int) -> bool:
    if type(row) not in (list, tuple) or len(row) != width:
        return False
    return set(map(type, row)) == {str}


def _tensor_of(call: Call) -> _Tensor:
    """For a call of `_rebuild_tensor(storage, start, shape, strides, ...)`."""
    if call.function not in _TENSORS:
        raise UnusableArray(
            f"a pickled {call.function[:_MAX_NAME]}, which is never loaded",
            hint="save dense tensors, or a dict of them such as model.state_dict()",
        )
    match call.arguments:
        case (Call() as storage, start, tuple(shape), tuple(strides), *extras):
            storage_class, storage_key = _class_and_key(storage)
        case _:
            raise _damaged()
    counts = (start, *shape, *strides)
    if not all(type(count) is int and 0 <= count < _MAX_COUNT for count in counts):
        raise _damaged()
    if len(shape) != len(strides) or len(shape) > _MAX_AXES:
        raise _damaged()
    # Newer types, such as torch.uint16, have no storage class, and are named among the extras.
    dtype_names = [extra.dotted for extra in extras if isinstance(extra, Name)]
    type_name = dtype_names[0] if dtype_names else storage_class
    stored_type = type_name.removeprefix("torch.").removesuffix("Storage")[:_MAX_NAME]
    if stored_type not in _TYPES:
        reason = UnusableArray(f"of the unsupported type {stored_type}", hint="save it as float32")
        raise reason.described(shape, stored_type)
    # A dict among the extras holds the flags of a view that is negated or conjugated.
    if any(isinstance(extra, Call) and extra.function == DICT and extra.items for extra in extras):
        raise UnusableArray("a view whose sign is still to be applied", hint="save its clone()")
    return _Tensor(storage_key, np.dtype(_TYPES[stored_type]), start, shape, strides)


def _class_and_key(storage: Call) -> tuple[str, str]:
    """A storage is pickled as ("storage", its class, its key, its device, its size)."""
    match storage.arguments:
        case (_, Name(storage_class), str(key), *_) if storage.function == STORAGE:
            return storage_class, key
    raise _damaged()


def _unwrapped(call: Call) -> Call:
    """The tensor inside a parameter, inside a tensor that has attributes, or inside both."""
    return _without_one_wrapper(_without_one_wrapper(call))


def _without_one_wrapper(call: Call) -> Call:
    if call.function in _PARAMETERS:
        match call.arguments:
            case (Call() as tensor, *_):
                return tensor
    if call.function == _WITH_ATTRIBUTES:
        match call.arguments:
            case (Name(rebuild), Name(tensor_class), tuple(arguments), *_):
                if tensor_class in _PLAIN_CLASSES:
                    return Call(rebuild, arguments)
                return Call(tensor_class)  # A subclass's values may mean anything. It is refused.
    return call


def _key_text(key: Any) -> str:
    """A dict's key or a list's index, as a part of an array's name."""
    parts = key[:_MAX_AXES] if type(key) is tuple else [key]
    return ",".join(map(_scalar_text, parts))[:_MAX_NAME]


def _scalar_text(part: Any) -> str:
    if type(part) is str:
        return part[:_MAX_NAME]
    is_plain = part is None or (isinstance(part, int | float) and abs(part) < 1e30)
    return str(part) if is_plain else "?"


def _damaged() -> InputError:
    return InputError("the tensor's record is damaged")
