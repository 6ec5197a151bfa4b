"""Which reader a file gets. Its content decides, and a reader is imported only when needed."""

from contextlib import ExitStack

from precond_cli.formats import npy
from precond_cli.formats.base import Contents
from precond_cli.formats.storage.source import FileSource, Source, open_source

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_HDF5 = b"\x89HDF\r\n\x1a\n"
_LONGEST_SAFETENSORS_HEADER = 100_000_000
_LONGEST_PIPED_USER_BLOCK = 1 << 16


def open_contents(path: str, cleanup: ExitStack) -> Contents:
    source = open_source(path)
    cleanup.callback(source.close)
    head = source.peek(9)
    if head.startswith(npy.MAGIC):
        return Contents(npy.entries(source))
    if head.startswith(_HDF5):
        return _hdf5(source, cleanup)
    if head.startswith(_ZIP):
        from precond_cli.formats import npz as npz_reader

        return npz_reader.contents(_whole(source, cleanup))
    if head[8:] == b"{" and int.from_bytes(head[:8], "little") <= _LONGEST_SAFETENSORS_HEADER:
        from precond_cli.formats import safetensors

        return Contents(safetensors.entries(_whole(source, cleanup)))
    from precond_cli.formats import kaldi, refusals

    if kaldi.begins(source):
        return Contents(kaldi.entries(source))
    if _has_user_block(source):
        return _hdf5(source, cleanup)
    raise refusals.unreadable(path, source.peek(512))


def _whole(source: Source, cleanup: ExitStack) -> FileSource:
    file = source.whole_file()
    cleanup.callback(file.close)
    return file


def _hdf5(source: Source, cleanup: ExitStack) -> Contents:
    from precond_cli.formats.hdf5 import read as hdf5_reader

    return hdf5_reader.contents(_whole(source, cleanup), cleanup)


def _has_user_block(source: Source) -> bool:
    """HDF5's signature may stand at 512 bytes, as in MATLAB's files, or at any doubling of it."""
    offsets = [512 << doublings for doublings in range(32)]
    if isinstance(source, FileSource):
        return any(source.read_range(at, len(_HDF5)) == _HDF5 for at in offsets if at < source.size)
    head = source.peek(_LONGEST_PIPED_USER_BLOCK + len(_HDF5))
    return any(head.startswith(_HDF5, at) for at in offsets)
