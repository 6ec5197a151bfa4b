"""Reading Kaldi's matrices.

A binary matrix is NUL, "B", a token such as "FM ", its sizes, and its values, all little-endian.
A text matrix begins with a bracket. In an archive, a key and a space come before each.
"""

import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

from precond_cli.errors import InputError, error_context
from precond_cli.formats.base import Contents, Entry, StoredArray, label_of
from precond_cli.formats.kaldi.compressed import compressed_matrix, damaged_header
from precond_cli.formats.kaldi.text import text_matrix
from precond_cli.formats.result_file import name_text
from precond_cli.formats.storage.arrays import RawArray, element_of
from precond_cli.formats.storage.files import Readable, cut_short
from precond_cli.formats.storage.source import FileSource, Source

Loader = Callable[[], StoredArray]

_LONGEST_START = 4096
_START = re.compile(
    rb"(?:\xef\xbb\xbf)?+\s*+"  # Perhaps a byte order mark.
    rb"(?:(?P<key>[^\0- ]++)\s++)??"  # Perhaps a key. Then what begins
    rb"(?:(?P<binary>\0B)"  # a binary matrix,
    rb"|\[(?=[\s\]])"  # or a text matrix,
    rb"|(?<= )(?P<foreign>NPY[\x01-\x08]|PKL\x80|AUDIO[\x01-\x08]))"  # or an entry of kaldiio's.
)
_LONGEST_TOKEN = 4  # With its space.
# Any other four bytes match too, without a token. So no match at all means that the input ends.
_TOKEN = re.compile(rb"(?P<token>[FD][MV]|CM[23]?) |(?=.{4})", re.DOTALL)
# The type and the number of axes: float or double, and matrix or vector.
_UNCOMPRESSED = {b"FM": ("<f4", 2), b"DM": ("<f8", 2), b"FV": ("<f4", 1), b"DV": ("<f8", 1)}
_KALDIIO_KINDS = {b"NPY": "NumPy", b"PKL": "pickled", b"AUD": "audio"}

INTEGER = struct.Struct("<bi")  # Kaldi writes an integer's width in bytes, and then the integer.
INTEGER_WIDTH = 4


def begins(source: Source) -> bool:
    """Whether a matrix or an archive begins at the cursor."""
    return source.match(_START, _LONGEST_START) is not None


def contents(source: Source, cleanup: ExitStack) -> Contents:
    return Contents(
        (entry for entry, _ in _entries(source)),
        find=partial(_find_offset, source),
        names=partial(_keys, source),
        is_sequence=True,
    )


def _keys(source: Source) -> Iterator[str | None]:
    if isinstance(source, FileSource):
        for entry, _ in _entries(source.at(0)):
            yield entry.name


def _entries(source: Source) -> Iterator[tuple[Entry, int]]:
    """Each with the offset that a script file gives for it: just past its key and one space."""
    is_first = True
    while source.skip_space():
        start = source.match(_START, _LONGEST_START)
        if start and start["key"]:
            key = name_text(start["key"])
            offset = source.position + start.end("key") + 1
        elif start and is_first:  # A file of one matrix has no key.
            key = None
            offset = source.position
        else:
            where = f"byte {source.position:,}"
            raise InputError(f"truncated or damaged: no key and matrix begin at {where}")
        with error_context(label_of(source.path, key)):
            load, end = _matrix(source, source.data, start)
            yield Entry(key, load), offset
            source.advance_to(end)
        is_first = False


def _find_offset(source: Source, name: str) -> Entry | None:
    """The entry at FILE:OFFSET. A number that is both an offset and a key is refused."""
    if not (isinstance(source, FileSource) and re.fullmatch(r"[0-9]{1,18}", name)):
        return None
    found = None
    is_another_key = False
    with suppress(InputError):  # Damage further on doesn't concern this entry.
        for entry, offset in _entries(source.at(0)):
            if offset == int(name):
                found = entry
            elif entry.name == name:
                is_another_key = True
    if found and is_another_key:
        raise InputError(
            f"{name} is a key, and also the offset of {found.name}",
            hint=f"write :0{name} for the offset, or ':[{name[0]}]{name[1:]}' for the key",
        )
    return found


def key_at(source: Source) -> bytes | None:
    """The key at the cursor, if an entry of an archive begins there."""
    start = source.match(_START, _LONGEST_START)
    return start["key"] if start else None


def matrix_at(source: Source, data: Readable) -> StoredArray:
    """The matrix at the cursor, whose values will be read from `data`."""
    start = source.match(_START, _LONGEST_START)
    if not start or start["key"]:
        hint = "the archive may have changed since the script file was written"
        raise InputError(f"no matrix begins at byte {source.position} of {source.path}", hint=hint)
    load, _ = _matrix(source, data, start)
    return load()


def _matrix(source: Source, data: Readable, start: re.Match[bytes]) -> tuple[Loader, int]:
    """What loads the matrix that `start` found at the cursor, and the position of its end."""
    source.read(start.end())
    if start["foreign"]:
        kind = _KALDIIO_KINDS[start["foreign"][:3]]
        hint = "write the archive with kaldiio's default write_function"
        raise InputError(f"this is one of kaldiio's {kind} entries, not Kaldi's", hint=hint)
    if not start["binary"]:
        load = text_matrix(source)
        return load, source.position
    token = _read_token(source)
    if token in _UNCOMPRESSED:
        load, end = _uncompressed_matrix(source, data, token)
    else:
        load, end = compressed_matrix(source, data, token)
    source.require(end - source.position)
    return load, end


def _read_token(source: Source) -> bytes:
    found = source.match(_TOKEN, _LONGEST_TOKEN)
    if not found:
        raise cut_short()
    if not found["token"]:
        hint = "only float and double matrices and vectors can be read, compressed or not"
        raise InputError("this Kaldi object is not a matrix", hint=hint)
    source.read(found.end())
    return found["token"]


def _uncompressed_matrix(source: Source, data: Readable, token: bytes) -> tuple[Loader, int]:
    type_code, axes = _UNCOMPRESSED[token]
    shape = []
    for width, length in INTEGER.iter_unpack(source.read(axes * INTEGER.size)):
        if width != INTEGER_WIDTH or length < 0:
            raise damaged_header()
        shape.append(length)
    element = element_of(np.dtype(type_code))
    end = source.position + math.prod(shape) * element.stored.itemsize
    return partial(RawArray, data, source.position, tuple(shape), element), end
