"""The table of formats. A file's content picks its reader, and a module is imported when needed."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from precond_cli.formats.base import Contents
from precond_cli.formats.storage.source import FileSource, Source, open_source

_HDF5 = b"\x89HDF\r\n\x1a\n"
_LONGEST_SAFETENSORS_HEADER = 100_000_000
_LONGEST_PIPED_USER_BLOCK = 1 << 16


class Reader(NamedTuple):
    module: str  # It has contents(source, cleanup).
    recognises: Callable[[Source], bool]
    needs_file: bool = False  # A pipe is then copied to one first.


class OutputFormat(NamedTuple):
    module: str  # It has writer(path, target, scratch_folder).
    suffixes: tuple[str, ...]
    is_container: bool = False


def module(name: str) -> ModuleType:
    return import_module(f"{__package__}.{name}")


def _begins(*signatures: bytes) -> Callable[[Source], bool]:
    return lambda source: source.peek(max(map(len, signatures))).startswith(signatures)


def _is_safetensors(source: Source) -> bool:
    head = source.peek(9)
    return head[8:] == b"{" and int.from_bytes(head[:8], "little") <= _LONGEST_SAFETENSORS_HEADER


def _has_user_block(source: Source) -> bool:
    """HDF5's signature may stand at 512 bytes, as in MATLAB's files, or at any doubling of it."""
    offsets = [512 << doublings for doublings in range(32)]
    if isinstance(source, FileSource):
        return any(source.read_range(at, len(_HDF5)) == _HDF5 for at in offsets if at < source.size)
    head = source.peek(_LONGEST_PIPED_USER_BLOCK + len(_HDF5))
    return any(head.startswith(_HDF5, at) for at in offsets)


# In the order in which they are tried. The last ones have to look further into a pipe.
READERS = (
    Reader("npy", _begins(b"\x93NUMPY")),
    Reader("hdf5.read", _begins(_HDF5), needs_file=True),
    Reader("npz", _begins(b"PK\x03\x04", b"PK\x05\x06"), needs_file=True),
    Reader("safetensors", _is_safetensors, needs_file=True),
    Reader("kaldi", lambda source: module("kaldi").begins(source)),
    Reader("hdf5.read", _has_user_block, needs_file=True),
    Reader("table", lambda source: module("refusals").is_other_text(source.peek(512)), True),
)
OUTPUT_FORMATS = {
    "npy": OutputFormat("npy", ("npy",)),
    "npz": OutputFormat("npz", ("npz",), is_container=True),
    "h5": OutputFormat("hdf5.write", ("h5", "hdf5"), is_container=True),
    "ark": OutputFormat("kaldi", ("ark",)),
}


def open_contents(path: str, cleanup: ExitStack) -> Contents:
    source = open_source(path)
    cleanup.callback(source.close)
    reader = next((reader for reader in READERS if reader.recognises(source)), None)
    if reader is None:
        raise module("refusals").unreadable(path, source.peek(512))
    if reader.needs_file:
        source = source.whole_file()
        cleanup.callback(source.close)
    contents: Contents = module(reader.module).contents(source, cleanup)
    return contents
