"""Where an HDF5 file's data begins and ends. The library never looks past that end."""

from typing import NamedTuple

from precond_cli.errors import InputError
from precond_cli.formats.storage.files import PIECE
from precond_cli.formats.storage.source import FileSource

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# The signature may follow a user block of any of these sizes, as in MATLAB's files.
USER_BLOCK_SIZES = [512 << doublings for doublings in range(32)]
_LONGEST_SUPERBLOCK = 128


class _Layout(NamedTuple):
    """Offsets in the superblock. Its first address is the base, and its third the file's end."""

    address_size_at: int
    addresses_at: int


_LAYOUT_OF_VERSION = {
    0: _Layout(address_size_at=13, addresses_at=24),
    1: _Layout(address_size_at=13, addresses_at=28),
    2: _Layout(address_size_at=9, addresses_at=12),
    3: _Layout(address_size_at=9, addresses_at=12),
}


def start_of(source: FileSource) -> int | None:
    """The offset of the signature, with which the superblock begins."""
    for offset in (0, *USER_BLOCK_SIZES):
        if offset < source.size and source.read_range(offset, len(SIGNATURE)) == SIGNATURE:
            return offset
    return None


def require_nothing_after(source: FileSource) -> None:
    """For a file that the library has opened. Some writers pad theirs with zeros."""
    start = start_of(source)
    assert start is not None
    superblock = source.read_range(start, _LONGEST_SUPERBLOCK)
    version = superblock[len(SIGNATURE)]
    if version not in _LAYOUT_OF_VERSION:
        return
    layout = _LAYOUT_OF_VERSION[version]
    size = superblock[layout.address_size_at]

    def address(number: int) -> int:
        at = layout.addresses_at + number * size
        return int.from_bytes(superblock[at : at + size], "little")

    base = address(0)
    stored_end = address(2)
    end = start + stored_end - base
    for offset in range(end, source.size, PIECE):
        if source.read_range(offset, PIECE).strip(b"\0"):
            raise InputError(
                f"more data follows the end of the HDF5 file, at byte {end:,}",
                hint="several files may have been joined, or a program is still writing this one",
            )
