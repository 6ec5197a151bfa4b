"""The table of formats. A file's content picks its reader, and a module is imported when needed."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from precond_cli.formats.base import Contents
from precond_cli.formats.hdf5 import extent
from precond_cli.formats.storage.source import (
    FileSource,
    GzipSource,
    MemoryLimit,
    Source,
    open_source,
)

# The first line of a Kaldi script file.
_SCRIPT_LINE = re.compile(
    rb"(\xef\xbb\xbf)?\s*+"  # Perhaps a byte order mark.
    rb"[^\s,;#|]++[ \t]++"  # A key,
    rb"(\S+\.(ark|mat)(:\d+)?(\[[\d:,]+\])?"  # and then FILE.ark:OFFSET[RANGES],
    rb"|[a-z/.][^|\n]* [^|\n]*\|)"  # or a command that ends in |.
    rb"[ \t\r]*(\n|$)"
)
_LONGEST_SCRIPT_LINE = 4096
_GZIP_SIGNATURE = b"\x1f\x8b\x08"
_HEAD_SIZE = 512  # Bytes, by which text and the formats that are not read are told apart.
_LONGEST_SAFETENSORS_HEADER = 100_000_000
_LONGEST_PIPED_USER_BLOCK = 1 << 16


class Reader(NamedTuple):
    module: str  # It has contents(source, cleanup).
    recognises: Callable[[Source], bool]
    needs_file: bool = False  # A pipe is then copied to one first.


class OutputFormat(NamedTuple):
    module: str
    writer: str  # Its class, which takes (path, target, scratch_folder).
    suffixes: tuple[str, ...]
    is_container: bool = False


def format_module(name: str) -> ModuleType:
    return import_module(f"{__package__}.{name}")


def _begins(*signatures: bytes) -> Callable[[Source], bool]:
    longest = max(map(len, signatures))
    return lambda source: source.peek(longest).startswith(signatures)


def _is_safetensors(source: Source) -> bool:
    """It has no signature, but begins with its header's length in 8 bytes, and then JSON."""
    head = source.peek(9)
    header_length = int.from_bytes(head[:8], "little")
    return head[8:] == b"{" and header_length <= _LONGEST_SAFETENSORS_HEADER


def _has_user_block(source: Source) -> bool:
    """Whether it is HDF5 that follows a block of other bytes, as in MATLAB's files."""
    if isinstance(source, FileSource):
        return extent.start_of(source) is not None
    head = source.peek(_LONGEST_PIPED_USER_BLOCK + len(extent.SIGNATURE))
    return any(head.startswith(extent.SIGNATURE, at) for at in extent.USER_BLOCK_SIZES)


def _is_kaldi(source: Source) -> bool:
    return bool(format_module("kaldi.read").begins(source))


def _is_kaldi_script(source: Source) -> bool:
    return bool(_SCRIPT_LINE.match(source.peek(_LONGEST_SCRIPT_LINE)))


def is_text(source: Source) -> bool:
    return bool(format_module("refusals").is_other_text(source.peek(_HEAD_SIZE)))


_SCRIPT = Reader("kaldi.script", _is_kaldi_script)
# In the order in which they are tried. The last ones have to look further into a pipe.
READERS = (
    Reader("npy", _begins(b"\x93NUMPY")),
    Reader("hdf5.read", _begins(extent.SIGNATURE), needs_file=True),
    Reader("npz", _begins(b"PK\x03\x04", b"PK\x05\x06"), needs_file=True),
    Reader("safetensors", _is_safetensors, needs_file=True),
    Reader("kaldi.read", _is_kaldi),
    Reader("hdf5.read", _has_user_block, needs_file=True),
    _SCRIPT,
    Reader("table.read", is_text),
)
OUTPUT_FORMATS = {
    "npy": OutputFormat("npy", "NpyWriter", ("npy",)),
    "npz": OutputFormat("npz", "NpzWriter", ("npz",), is_container=True),
    "h5": OutputFormat("hdf5.write", "Hdf5Writer", ("h5", "hdf5"), is_container=True),
    "ark": OutputFormat("kaldi.write", "ArchiveWriter", ("ark",)),
    "ark,t": OutputFormat("kaldi.write", "TextArchiveWriter", ("ark,t",)),
}


def open_unpacked(path: str, cleanup: ExitStack, memory: int | None = None) -> Source:
    """The bytes of a file or a pipe, unpacked on the way if they are gzip."""
    source = open_source(path)
    source.memory = MemoryLimit(memory)
    cleanup.callback(source.close)
    # The length of a safetensors header can happen to look like gzip's signature.
    if source.peek(len(_GZIP_SIGNATURE)) == _GZIP_SIGNATURE and not _is_safetensors(source):
        return GzipSource(source)
    return source


def contents_of(source: Source, cleanup: ExitStack, *, is_script: bool = False) -> Contents:
    reader = _SCRIPT if is_script else _reader_for(source)
    is_gzip = isinstance(source, GzipSource)
    if reader.needs_file:
        source = source.whole_file()
        cleanup.callback(source.close)
    contents: Contents = format_module(reader.module).contents(source, cleanup)
    if reader.module == "hdf5.read":
        extent.require_nothing_after(source.whole_file())
    return contents._replace(is_gzip=is_gzip)


def _reader_for(source: Source) -> Reader:
    for reader in READERS:
        if reader.recognises(source):
            return reader
    raise format_module("refusals").unreadable(source.path, source.peek(_HEAD_SIZE))
