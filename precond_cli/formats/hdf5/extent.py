"""Where an HDF5 file's data begins and ends. The library never looks past that end."""

from precond_cli.errors import InputError
from precond_cli.formats.storage.files import PIECE
from precond_cli.formats.storage.source import FileSource

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# The signature may follow a user block of any of these sizes, as in MATLAB's files.
USER_BLOCK_SIZES = [512 << doublings for doublings in range(32)]
# By the superblock's version: where it has the size of an address, and its first address.
_PLACES = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}
_LONGEST_SUPERBLOCK = 128


def start_of(source: FileSource) -> int | None:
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
    if version not in _PLACES:
        return
    size_at, first_at = _PLACES[version]
    size = superblock[size_at]

    def address(number: int) -> int:
        at = first_at + number * size
        return int.from_bytes(superblock[at : at + size], "little")

    base, stored_end = address(0), address(2)
    end = start + stored_end - base
    for offset in range(end, source.size, PIECE):
        if source.read_range(offset, PIECE).strip(b"\0"):
            raise InputError(
                f"more data follows the end of the HDF5 file, at byte {end:,}",
                hint="several files may have been joined, or a program is still writing this one",
            )
