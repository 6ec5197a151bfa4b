"""Reading safetensors: the length of a JSON header, the header, and then raw values."""

import json
import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from precond_cli.errors import InputError
from precond_cli.formats.base import Contents, Entry, StoredArray, UnusableArray
from precond_cli.formats.storage.arrays import RawArray, element_of
from precond_cli.formats.storage.source import FileSource

_MEMORY_PER_BYTE = 8  # Of the header, once it is parsed.
_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "V2", "C64": "<c8", "BOOL": "?",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
}  # fmt: skip


def contents(source: FileSource, cleanup: ExitStack) -> Contents:
    length = int.from_bytes(source.read(8), "little")
    source.require(length)
    source.memory.require(_MEMORY_PER_BYTE * length, f"its header of {length:,} bytes")
    text = source.read(length)
    try:
        tensors = json.loads(text)
        tensors.pop("__metadata__", None)
        spans = sorted((_span(tensor), name) for name, tensor in tensors.items())
    except (ValueError, LookupError, TypeError, RecursionError):
        raise _damaged() from None
    # The format allows no gaps and no overlaps, so a damaged offset cannot pass for a good one.
    size = 0
    for (start, stop), _ in spans:
        if start != size:
            raise _damaged()
        size = stop
    source.require(size)
    if source.position + size != source.size:
        raise InputError("more data follows than the safetensors header describes")
    return Contents(Entry(name, partial(_load, source, tensors[name])) for name in sorted(tensors))


def _span(tensor: Any) -> tuple[int, int]:
    start, stop = tensor["data_offsets"]
    shape = tensor["shape"]
    kind = tensor["dtype"]
    are_counts = all(type(number) is int and number >= 0 for number in (start, stop, *shape))
    if not are_counts or stop < start:
        raise ValueError
    if kind in _TYPES and math.prod(shape) * np.dtype(_TYPES[kind]).itemsize != stop - start:
        raise ValueError
    return start, stop


def _load(source: FileSource, tensor: Any) -> StoredArray:
    kind = tensor["dtype"]
    if kind not in _TYPES:
        raise UnusableArray(f"of the unsupported type {kind}", hint="save it as float32")
    start, _ = tensor["data_offsets"]  # From the end of the header, where the cursor stays.
    element = element_of(np.dtype(_TYPES[kind]))
    return RawArray(source.data, source.position + start, tuple(tensor["shape"]), element)


def _damaged() -> InputError:
    return InputError("the safetensors header is damaged")
