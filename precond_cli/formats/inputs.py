"""From an address, FILE or FILE:NAME or `-`, to the arrays that it stands for."""

import math
import os
import posixpath
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from fnmatch import fnmatchcase

import numpy as np

from precond_cli.errors import InputError, Notice, NoticeKind, Notify, PrecondError, error_context
from precond_cli.formats.base import UNNAMED, Contents, Entry, Scalar, StoredArray, UnusableArray
from precond_cli.formats.registry import open_contents
from precond_cli.formats.storage.arrays import Element, RawArray
from precond_cli.formats.storage.files import PIECE, bytes_of, scratch

_MOST_NAMES_SHOWN = 12
_WILDCARD = re.compile(r"[*?[]")


def split_address(address: str) -> tuple[str, str | None]:
    """The path and the name or glob. The longest path that exists wins."""
    if ":" not in address or os.path.lexists(address):
        return address, None
    colons = [index for index, character in enumerate(address) if character == ":"]
    for colon in reversed(colons):
        path = address[:colon]
        if path == "-" or (os.path.exists(path) and not os.path.isdir(path)):
            return path, address[colon + 1 :] or None
    return address, None


def files_named(*addresses: str | None) -> list[str]:
    """The paths of the addresses that were given."""
    return [split_address(address)[0] for address in addresses if address]


def files_behind(addresses: Iterable[str | None]) -> Iterator[str]:
    """The files that were named, and all that their arrays link to. Reading reports any faults."""
    for path, pattern in map(split_address, dict.fromkeys(filter(None, addresses))):
        yield path
        if path == "-" or not os.path.isfile(path):
            continue
        with suppress(PrecondError, OSError), ExitStack() as cleanup:
            contents = open_contents(path, cleanup)
            selection = _Selection(path, pattern, contents, 0, lambda notice: None)
            for entry in selection.chosen() if contents.may_link else ():
                with suppress(PrecondError):
                    yield from entry.load().files


@contextmanager
def open_arrays(
    address: str, *, min_dims: int = 2, by_column: bool = False, notify: Notify
) -> Iterator[Iterator[StoredArray]]:
    """The arrays, one by one. Those that are seekable can be read until the context closes.

    `by_column` takes a table with a header as its named columns.
    """
    path, pattern = split_address(address)
    with ExitStack() as cleanup:
        with error_context(path):
            if re.match(r"(ark|scp)(,\w+)*:", path) and not os.path.lexists(path):
                raise InputError("no such file", hint="name an archive without ark:, or use -")
            contents = open_contents(path, cleanup)
        if by_column and contents.columns:
            contents = contents._replace(entries=contents.columns)
        arrays = _Selection(path, pattern, contents, min_dims, notify).arrays()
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
        contents = open_contents(path, cleanup)
        if needed_field and contents.settings:
            places = [posixpath.split(entry.name or "") for entry in contents.entries]
            whole = {group for group, field in places if field == needed_field}
            if not whole or whole != {group for group, _ in places}:
                raise InputError(f"it has no {needed_field}")
        return dict(contents.settings) or None


@contextmanager
def spooled(array: StoredArray) -> Iterator[StoredArray]:
    """The array itself if it is seekable, or else a copy that is."""
    if array.seekable:
        yield array
        return
    width, itemsize = array.shape[-1] if array.shape else 1, array.dtype.itemsize
    size = math.prod(array.shape)
    with closing(scratch(size * itemsize)) as store:
        buffer = np.empty(min(size, PIECE // itemsize), array.dtype)
        done = 0
        while done < size:
            row, column = divmod(done, width)
            columns = min(len(buffer), width - column)
            rows = min(len(buffer), size - done) // width if columns == width else 1
            block = buffer[: rows * columns].reshape(rows, columns)
            array.read_into(block, row, column)
            store.write_at(bytes_of(block), done * itemsize)
            done += block.size
        element = Element(array.stored_type, array.dtype, array.dtype, array.rounding, array.step)
        copy = RawArray(store, 0, array.shape, element)
        copy.path, copy.name, copy.files = array.path, array.name, array.files
        yield copy


class _Selection:
    """The arrays of one file that a pattern asks for. Slashes that begin a name don't count."""

    def __init__(
        self, path: str, pattern: str | None, contents: Contents, min_dims: int, notify: Notify
    ) -> None:
        self._path, self._contents, self._min_dims, self._notify = path, contents, min_dims, notify
        self._asked, self._pattern = pattern, (pattern or "").strip("/")
        self._passed_over: list[str | None] = []

    def arrays(self) -> Generator[StoredArray, None, None]:
        skipped: list[tuple[str | None, UnusableArray]] = []
        found_any = False
        with error_context(self._path):
            try:
                for entry in self.chosen():
                    try:
                        array = self._load(entry)
                    except UnusableArray as reason:
                        if self._is_named(entry):
                            raise
                        skipped.append((entry.name, reason.with_traceback(None)))
                        continue
                    found_any = True
                    yield array
                if not found_any:
                    raise self._nothing_usable(skipped)
            except UnusableArray as reason:
                raise reason.plain() from None
        if skipped:
            text = f"{self._path}: skipped {_with_reasons(skipped)}"
            self._notify(Notice(NoticeKind.SKIPPED, text))

    def chosen(self) -> Iterable[Entry]:
        if not self._pattern:
            return self._contents.entries
        if entry := self._contents.find(self._pattern):
            return [entry]
        matches = filter(self._matches, self._contents.entries)
        if not _WILDCARD.search(self._pattern) or not os.path.isfile(self._path):
            return matches
        # A name that exists wins over its reading as a glob, as with paths.
        everything = list(matches)
        return [entry for entry in everything if self._is_named(entry)] or everything

    def _is_named(self, entry: Entry) -> bool:
        return _bare(entry) == self._pattern

    def _matches(self, entry: Entry) -> bool:
        name, pattern = _bare(entry), self._pattern
        # The slash makes a group stand for everything in it.
        if f"{name}/".startswith(f"{pattern}/") or fnmatchcase(f"{name}/", f"{pattern}/*"):
            return True
        if entry.is_broken_link:  # It may have led to a group with arrays that match.
            depth = name.count("/") + 1
            if fnmatchcase(name, "/".join(pattern.split("/")[:depth])):
                return True
        self._passed_over.append(entry.name)
        return False

    def _load(self, entry: Entry) -> StoredArray:
        with error_context(self._path if entry.name is None else f"{self._path}:{entry.name}"):
            array = entry.load()
            if 0 in array.shape:
                raise UnusableArray(f"empty, of shape {array.shape}")
            if (dims := len(array.shape)) < self._min_dims:
                needed = f"at least {self._min_dims} dimensions are needed"
                raise UnusableArray(f"{dims}-D", hint=f"its shape is {array.shape}, and {needed}")
            # A boolean array among other arrays is taken for their mask.
            among_others = entry.name is not None and not self._is_named(entry)
            if array.stored_type == "bool" and self._min_dims >= 2 and among_others:
                raise UnusableArray("boolean", hint="name it as FILE:NAME to read it as 0 and 1")
            if array.fault and dims >= 2:  # Vectors beside the data are mostly never read.
                raise array.fault
        array.path, array.name, array.settings = self._path, entry.name, self._contents.settings
        array.files = (self._path, *array.files)
        return array

    def _nothing_usable(self, skipped: list[tuple[str | None, UnusableArray]]) -> InputError:
        if len(skipped) == 1:
            return skipped[0][1]
        if skipped:
            return InputError(f"no usable array among {_with_reasons(skipped)}")
        if self._passed_over:
            present = listed(self._passed_over)
            return InputError(f"no array matches {self._asked}; the file has {present}")
        return InputError("the file holds no arrays")


def _bare(entry: Entry) -> str:
    return (entry.name or UNNAMED).strip("/") or "/"


def listed(names: Sequence[str | None]) -> str:
    shown = ", ".join(name or UNNAMED for name in names[:_MOST_NAMES_SHOWN])
    hidden = len(names) - _MOST_NAMES_SHOWN
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown


def _with_reasons(skipped: list[tuple[str | None, UnusableArray]]) -> str:
    return listed([f"{name or UNNAMED} ({reason.kind})" for name, reason in skipped])
