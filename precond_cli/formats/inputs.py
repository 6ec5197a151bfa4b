"""From an address, FILE or FILE:NAME or `-`, to the arrays that it stands for."""

import glob
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import numpy as np

from precond_cli.errors import InputError, Notify, PrecondError, error_context
from precond_cli.formats.addresses import parse_address, refuse_command
from precond_cli.formats.base import UNNAMED, Entry, Scalar, StoredArray, table_shape
from precond_cli.formats.patterns import Pattern
from precond_cli.formats.registry import contents_of, open_unpacked
from precond_cli.formats.selection import Selection, Wanted, listed
from precond_cli.formats.storage.arrays import RawArray, element_in_memory
from precond_cli.formats.storage.files import PIECE, bytes_of
from precond_cli.formats.storage.scratch import Spool


def select(text: str, cleanup: ExitStack, wanted: Wanted) -> Selection:
    """Open the file of an address. Its arrays can be read until `cleanup` closes."""
    address = parse_address(text)
    with error_context(address.path):
        refuse_command(address.path)
        source = open_unpacked(address.path, cleanup, wanted.memory)
        contents = contents_of(source, cleanup, is_script="scp" in address.words)
    return Selection(address, contents, wanted)


def files_behind(addresses: Iterable[str | None]) -> Iterator[str]:
    """The files that were named, and all that their arrays link to.

    Faults are passed over here. They are reported when the arrays are read.
    """
    for address in dict.fromkeys(filter(None, addresses)):
        path = parse_address(address).path
        yield path
        if path == "-" or not os.path.isfile(path):
            continue
        with suppress(PrecondError, OSError), ExitStack() as cleanup:
            selection = select(address, cleanup, Wanted())
            if not selection.contents.may_link:
                continue
            for entry in selection.chosen():
                with suppress(PrecondError):
                    yield from entry.load().files


def exclusions_for(excluded: Sequence[str], other_inputs: Sequence[str]) -> list[str]:
    """The `--exclude` patterns for one input of a pair.

    If the other input has an array called `w[0]`, that is a name, and must not act as a glob in
    this input just because this one lacks it. So it is escaped.
    """
    patterns = [Pattern(text) for text in excluded]
    if not any(pattern.may_be_glob for pattern in patterns):
        return list(excluded)
    for address in other_inputs:
        if not os.path.isfile(parse_address(address).path):
            continue
        # A fault in that input is reported when its arrays are read.
        with suppress(PrecondError, OSError), ExitStack() as cleanup:
            for name in select(address, cleanup, Wanted()).names():
                for pattern in patterns:
                    pattern.notice_name(name)
    return [each.text if each.may_be_glob else glob.escape(each.text) for each in patterns]


@contextmanager
def open_arrays(address: str, *, notify: Notify, **wanted: Any) -> Iterator[Iterator[StoredArray]]:
    """The arrays at an address, one by one. Seekable ones last until the context closes.

    The other keywords are the fields of `Wanted`.
    """
    with ExitStack() as cleanup:
        arrays = select(address, cleanup, Wanted(**wanted)).arrays(notify)
        try:
            yield arrays
        finally:
            with suppress(ValueError):  # Another thread may still be in it, waiting on a pipe.
                arrays.close()


@contextmanager
def open_array(address: str, *, min_dims: int = 2, notify: Notify) -> Iterator[StoredArray]:
    """The only array at the address. It is always seekable."""
    with (
        open_arrays(address, min_dims=min_dims, notify=notify) as arrays,
        spooled(next(arrays)) as first,
    ):
        if others := [array.name for array in arrays]:
            raise InputError(
                f"one array is needed, and there are several: {listed([first.name, *others])}",
                where=address,
                hint=f"choose one, as in {first.path}:{first.name or UNNAMED}",
            )
        yield first


def read_settings(path: str, *, needed_field: str = "") -> dict[str, Scalar] | None:
    """A result file's recorded settings and `format_version`, or None for any other array file.

    A pipe is left unread and gives None; its arrays carry the settings. Damage is an error,
    and so is a group of results without the `needed_field`.
    """
    if path == "-" or not os.path.isfile(path):
        return None
    with error_context(path), ExitStack() as cleanup:
        contents = contents_of(open_unpacked(path, cleanup), cleanup)
        if needed_field and contents.settings:
            _require_in_every_group(needed_field, contents.entries)
        return dict(contents.settings) if contents.settings else None


def _require_in_every_group(needed_field: str, entries: Iterable[Entry]) -> None:
    places = [posixpath.split(entry.name or "") for entry in entries]
    groups = {group for group, _ in places}
    groups_with_field = {group for group, field in places if field == needed_field}
    if not groups or groups_with_field != groups:
        raise InputError(f"it has no {needed_field}")


@contextmanager
def spooled(array: StoredArray) -> Iterator[StoredArray]:
    """The array itself if it is seekable, or else a copy that is."""
    if array.seekable:
        yield array
        return
    with closing(Spool()) as spool:
        yield copied_to(spool, array)


def copied_to(spool: Spool, array: StoredArray) -> StoredArray:
    """Append the array's values to the spool, a piece at a time, and give the seekable copy."""
    copy = RawArray(spool, spool.size, array.shape, element_in_memory(array))
    copy.path = array.path
    copy.name = array.name
    copy.files = array.files
    copy.settings = array.settings
    height, width = table_shape(array.shape)
    size = height * width
    buffer = np.empty(min(size, PIECE // array.dtype.itemsize), array.dtype)
    done = 0
    while done < size:
        row, column = divmod(done, width)
        columns = min(len(buffer), width - column)
        rows = 1
        if columns == width:  # Whole rows fit in the buffer.
            rows = min(len(buffer) // width, height - row)
        block = buffer[: rows * columns].reshape(rows, columns)
        array.read_into(block, row, column)
        spool.append(bytes_of(block))
        done += block.size
    return copy
