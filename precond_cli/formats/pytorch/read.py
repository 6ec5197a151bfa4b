"""Tensors in nested dicts and lists. `data.pkl` holds the nesting, and `data/KEY` each storage."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any
from zipfile import ZipInfo

import numpy as np

from precond_cli.errors import InputError
from precond_cli.formats.base import Contents, Entry, StoredArray, UnusableArray
from precond_cli.formats.pytorch.unpickle import DICT, STORAGE, Call, Name, structure
from precond_cli.formats.storage.arrays import RawArray, StridedArray, element_of
from precond_cli.formats.storage.boxes import Shape, span
from precond_cli.formats.storage.files import Readable, read_bytes
from precond_cli.formats.storage.zips import Archive

MAX_INDEX_BYTES = 16 << 20
MAX_DEPTH = 32
_MAX_PLACES = 1_000_000  # A short pickle can refer to one list any number of times.
_MAX_NAME = 1000
_MAX_AXES = 32
_MAX_REPEATS, _FREELY_EXPANDED = 1024, 1 << 24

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
    return Contents(list(_Dump(archive).entries()))


class _Dump:
    def __init__(self, archive: Archive) -> None:
        self._archive, self._places = archive, 0
        self._members = {member.filename: member for member in archive.members}
        indexes = (name for name in self._members if name.rpartition("/")[2] == "data.pkl")
        self._folder = min(indexes, key=len).removesuffix("data.pkl")
        self._storages: dict[str, Readable] = {}
        strays = [name for name in self._members if not name.startswith(self._folder)]
        if strays or len(self._members) < len(archive.members):
            raise InputError(
                "this zip file holds more than one PyTorch save",
                hint="unzip it, or save one dict of all the tensors",
            )

    def entries(self) -> Iterator[Entry]:
        if self._record("byteorder") not in (b"", b"little"):
            raise InputError("this PyTorch file is big-endian", hint="load it, and save it again")
        top = structure(self._record("data.pkl"))
        return self._walk(top if type(top) in (Call, list, tuple) else [], ())

    def _record(self, name: str) -> bytes:
        if (member := self._members.get(self._folder + name)) is None:
            return b""
        if member.file_size > MAX_INDEX_BYTES:
            raise InputError(
                f"all but the tensors of a PyTorch file must fit in {MAX_INDEX_BYTES >> 20} MB",
                hint="save the tensors alone",
            )
        return bytes(read_bytes(self._data(member), 0, member.file_size))

    def _data(self, member: ZipInfo) -> Readable:
        """PyTorch can be told not to compute checksums, and then leaves them 0."""
        return self._archive.data(member, is_checked=bool(member.CRC))

    def _walk(self, value: Any, keys: tuple[str, ...]) -> Iterator[Entry]:
        self._places += 1 + len(value.items if isinstance(value, Call) else value)
        if len(keys) > MAX_DEPTH or self._places > _MAX_PLACES:
            limits = f"{MAX_DEPTH} levels and {_MAX_PLACES:,} items"
            raise InputError(f"the nesting of a PyTorch file is limited to {limits}")
        name = "/".join(keys) if keys else None
        children: Any = ()
        if not isinstance(value, Call):
            if not (words := self._as_text(value)):
                children = enumerate(value)
            else:
                yield Entry.failing(name, words)
        elif value.function in _DICTS:
            children = zip(value.items[::2], value.items[1::2], strict=False)
        else:
            yield Entry(name, partial(self._tensor, value))
        for key, child in children:
            if type(child) in (Call, list, tuple):  # Plain numbers and strings are no arrays.
                yield from self._walk(child, (*keys, _spelled(key)))

    def _as_text(self, items: Any) -> UnusableArray | None:
        """A list of strings, or of equal lists of them, such as a batch's tokens."""
        is_nested = bool(items) and type(items[0]) is list
        rows = items if is_nested else [items]
        width = len(rows[0])
        if not width or type(rows[0][0]) is not str or width * len(rows) > _MAX_PLACES:
            return None
        if is_nested:
            self._places += width * len(rows)
        if all(
            type(r) in (list, tuple) and [*map(type, r[: width + 1])] == [str] * width for r in rows
        ):
            shape = (len(rows), width) if is_nested else (width,)
            return UnusableArray("text, not numeric").described(shape, "text", lambda: items)
        return None

    def _tensor(self, call: Call) -> StoredArray:
        match _unwrapped(call):
            case Call(
                function,
                (
                    Call(kind, (_, Name(storage), str(key), *_)),
                    start,
                    tuple(shape),
                    tuple(strides),
                    *rest,
                ),
            ) if function in _TENSORS and kind == STORAGE:
                counts = (start, *shape, *strides)
            case Call(function) if function not in _TENSORS:
                raise UnusableArray(
                    f"a pickled {function[:_MAX_NAME]}, which is never loaded",
                    hint="save dense tensors, or a dict of them such as model.state_dict()",
                )
            case _:
                raise _damaged()
        are_counts = all(type(count) is int and 0 <= count < 2**48 for count in counts)
        if not (are_counts and len(shape) == len(strides) <= _MAX_AXES):
            raise _damaged()
        storage = next((item.dotted for item in rest if isinstance(item, Name)), storage)
        stored_type = storage.removeprefix("torch.").removesuffix("Storage")[:_MAX_NAME]
        if stored_type not in _TYPES:
            reason = UnusableArray(
                f"of the unsupported type {stored_type}", hint="save it as float32"
            )
            raise reason.described(shape, stored_type)
        if any(isinstance(item, Call) and item.function == DICT and item.items for item in rest):
            raise UnusableArray("a view whose sign is still to be applied", hint="save its clone()")
        return self._view(key, np.dtype(_TYPES[stored_type]), start, shape, strides)

    def _view(
        self, key: str, dtype: np.dtype[Any], start: int, shape: Shape, strides: Shape
    ) -> StoredArray:
        element = element_of(dtype)
        size = math.prod(shape)
        reach = span(shape, strides)
        if not size:
            raise UnusableArray(f"empty, of shape {shape}").described(shape, element.name)
        member = self._members.get(f"{self._folder}data/{key}")
        if not (member and self._archive.could_hold(member)):
            raise InputError("truncated or damaged: the tensor's storage is missing")
        if (start + reach) * dtype.itemsize > member.file_size:
            raise _damaged()
        if size > max(_FREELY_EXPANDED, _MAX_REPEATS * min(reach, member.file_size)):
            reason = UnusableArray("a few values expanded many times", hint="save it contiguous()")
            raise reason.described(shape, element.name)
        if key not in self._storages:
            self._storages[key] = self._data(member)
        place = self._storages[key], start * dtype.itemsize, shape, element
        steps = enumerate(zip(shape, strides, strict=True), 1)
        if all(n == 1 or stride == math.prod(shape[after:]) for after, (n, stride) in steps):
            return RawArray(*place)
        return StridedArray(*place, strides)


def _unwrapped(call: Call) -> Call:
    """The tensor inside a parameter, or inside a tensor that has attributes."""
    for _ in range(2):
        match call.arguments:
            case (Call() as data, *_) if call.function in _PARAMETERS:
                call = data
            case (Name(inner), Name(kind), tuple(arguments), *_) if (
                call.function == _WITH_ATTRIBUTES
            ):
                call = Call(inner, arguments) if kind in _PLAIN_CLASSES else Call(kind)
    return call


def _spelled(key: Any) -> str:
    parts = key[:_MAX_AXES] if type(key) is tuple else [key]
    return ",".join(map(_word, parts))[:_MAX_NAME]


def _word(part: Any) -> str:
    if type(part) is str:
        return part[:_MAX_NAME]
    is_plain = part is None or (isinstance(part, int | float) and abs(part) < 1e30)
    return str(part) if is_plain else "?"


def _damaged() -> InputError:
    return InputError("the tensor's record is damaged")
