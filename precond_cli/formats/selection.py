"""Which of a file's entries an address asks for, and which of those are passed over."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from precond_cli.errors import InputError, Notice, NoticeKind, Notify, PrecondError, error_context
from precond_cli.formats.addresses import Address
from precond_cli.formats.base import UNNAMED, Contents, Entry, StoredArray, UnusableArray, label_of
from precond_cli.formats.patterns import Pattern, bare

_MOST_NAMES_SHOWN = 12
_NAME_IT = "name it as FILE:NAME to read it as numbers"
Loaded = tuple[Entry, StoredArray | PrecondError]  # An entry, with its array or why it has none.
Skipped = list[tuple[str | None, UnusableArray]]  # Names, each with its reason.


class Wanted(NamedTuple):
    """What a command can use of a file."""

    min_dims: int = 2
    by_column: bool = False  # Take a table with a header as its named columns.
    excluded: Sequence[str] = ()  # Names, groups or globs.
    prefers_matrices: bool = False  # Take what could be a vector or a one-row matrix as a matrix.
    memory: int | None = None  # In bytes, for what a reader has to hold whole.
    in_other_use: Collection[str | None] = ()  # Names that serve as the mask or as labels.
    # Integers beside floats are skipped, as token ids or the like, unless this is true of them.
    integers: Callable[[StoredArray], bool] = lambda array: False


class Selection:
    """It works in three steps: `chosen` by name, then `loaded`, then the usable `arrays`."""

    def __init__(self, address: Address, contents: Contents, wanted: Wanted) -> None:
        self.path = address.path
        self.contents = contents
        self._wanted = wanted
        self._asked = address.pattern
        self._pattern = Pattern(address.pattern or "")
        self._exclusions = [Pattern(text) for text in wanted.excluded]
        self._passed_over: list[str | None] = []  # Names that did not match, or were excluded.

    def arrays(self, notify: Notify) -> Generator[StoredArray, None, None]:
        """The usable arrays, or an error if there is none. One notice lists those skipped."""
        skipped: Skipped = []
        found_any = False
        with error_context(self.path):
            try:
                for entry, found in self.loaded():
                    if isinstance(found, StoredArray):
                        # A vector's fault waits until it is read, which it may never be.
                        if found.fault and len(found.shape) > 1:
                            found.fault.place_at(found.label)
                            raise found.fault
                        found_any = True
                        yield found
                    elif isinstance(found, UnusableArray) and not self._is_named(entry):
                        skipped.append((entry.name, found.with_traceback(None)))
                    else:
                        raise found
                if not found_any:
                    raise self.nothing_usable(skipped)
            except UnusableArray as reason:
                raise reason.as_input_error() from None
        if skipped:
            notify(Notice(NoticeKind.SKIPPED, f"{self.path}: skipped {_with_reasons(skipped)}"))

    def loaded(self) -> Iterator[Loaded]:
        """Each chosen entry's array, or why it is skipped or refused."""
        is_whole_container = not self._pattern.text and not self.contents.is_sequence
        if is_whole_container and self._wanted.min_dims >= 2:
            return self._skipping_integers_beside_floats(self._load_each())
        return self._load_each()

    def _load_each(self) -> Iterator[Loaded]:
        for entry in self.chosen():
            is_excluded = any(pattern.takes(entry.name) for pattern in self._exclusions)
            if is_excluded or entry.name in self._wanted.in_other_use:
                self._passed_over.append(entry.name)
                continue
            try:
                array = self._load(entry)
            except PrecondError as error:
                yield entry, error
            else:
                yield entry, array

    def _skipping_integers_beside_floats(self, loaded: Iterator[Loaded]) -> Iterator[Loaded]:
        """Arrays of integers wait until it is known whether the file holds floats too."""
        waiting: list[tuple[Entry, StoredArray]] = []
        has_floats = False
        for entry, found in loaded:
            if not isinstance(found, StoredArray):
                yield entry, found
                continue
            waiting.append((entry, found))
            if not found.holds_integers:
                has_floats = True
            if has_floats:
                for waiting_entry, array in waiting:
                    yield waiting_entry, self._beside_floats(array)
                waiting.clear()
        yield from waiting  # There are only integers, so they are the data.

    def _beside_floats(self, array: StoredArray) -> StoredArray | UnusableArray:
        if not array.holds_integers or self._wanted.integers(array):
            return array
        reason = UnusableArray("integers beside floats", hint=_NAME_IT)
        return reason.described(array.shape, array.stored_type)

    def chosen(self) -> Iterable[Entry]:
        """The entries that the address asks for, before `--exclude`."""
        if not self._pattern.text:
            self._tell_names_from_globs(self._exclusions)
            if self._wanted.by_column and (columns := self.contents.columns()):
                return columns
            return self.contents.entries
        if entry := self.contents.find(self._pattern.text):
            self._tell_names_from_globs(self._exclusions)
            return [entry]
        self._tell_names_from_globs([self._pattern, *self._exclusions])
        return filter(self._matches, self.contents.entries)

    def _tell_names_from_globs(self, patterns: Sequence[Pattern]) -> None:
        globs = [pattern for pattern in patterns if pattern.may_be_glob]
        if not globs:
            return
        for name in self.names():
            for pattern in globs:
                pattern.notice_name(name)

    def names(self) -> Iterable[str | None]:
        """The names of all the file's entries, or none if they are still to come through a pipe."""
        if self.contents.is_sequence:
            return self.contents.names()
        # The entries may be an iterator, and are needed again.
        self.contents = self.contents._replace(entries=list(self.contents.entries))
        return [entry.name for entry in self.contents.entries]

    def _is_named(self, entry: Entry) -> bool:
        """Whether the address asks for it by its exact name."""
        return bare(entry.name) == self._pattern.text

    def _matches(self, entry: Entry) -> bool:
        if self._pattern.takes(entry.name):
            return True
        if entry.is_broken_link and self._pattern.may_lie_in(entry.name):
            return True
        self._passed_over.append(entry.name)
        return False

    def _load(self, entry: Entry) -> StoredArray:
        with error_context(label_of(self.path, entry.name)):
            array = entry.load()
            wants_matrix = self._wanted.min_dims >= 2 or self._wanted.prefers_matrices
            if array.may_be_one_row and wants_matrix:
                array.shape = (1, *array.shape)
            if reason := self._why_unusable(entry, array):
                raise reason.described(array.shape, array.stored_type)
        array.path = self.path
        array.name = entry.name
        array.settings = self.contents.settings
        array.files = (self.path, *array.files)
        array.is_in_sequence = self.contents.is_sequence
        if self.contents.is_gzip:
            array.is_text_or_gzip = True
        return array

    def _why_unusable(self, entry: Entry, array: StoredArray) -> UnusableArray | None:
        if 0 in array.shape:
            return UnusableArray(f"empty, of shape {array.shape}")
        min_dims = self._wanted.min_dims
        if len(array.shape) < min_dims:
            hint = f"its shape is {array.shape}, and at least {min_dims} dimensions are needed"
            return UnusableArray(f"{len(array.shape)}-D", hint=hint)
        # A boolean array among other arrays is taken for their mask.
        among_others = entry.name is not None and not self._is_named(entry)
        if array.stored_type == "bool" and min_dims >= 2 and among_others:
            return UnusableArray("boolean", hint=_NAME_IT)
        return None

    def nothing_usable(self, skipped: Skipped) -> InputError:
        """The error that says why no array was found."""
        if len(skipped) == 1:
            [(_, reason)] = skipped
            return reason
        if skipped:
            return InputError(f"no usable array among {_with_reasons(skipped)}")
        if not self._passed_over:
            return InputError("the file holds no arrays")
        present = listed(self._passed_over)
        if self._asked and not any(map(self._pattern.takes, self._passed_over)):
            if columns := [column.name for column in self.contents.columns()]:
                cause = f"no column is called {self._asked}; the table has {listed(columns)}"
                return InputError(cause)
            return InputError(f"no array matches {self._asked}; the file has {present}")
        if self._wanted.excluded:
            return InputError(f"--exclude leaves no array; the file has {present}")
        return InputError("the mask is the only array of the input, or the labels are")


def listed(names: Sequence[str | None]) -> str:
    """The first names, for a message."""
    shown = ", ".join(name or UNNAMED for name in names[:_MOST_NAMES_SHOWN])
    hidden = len(names) - _MOST_NAMES_SHOWN
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown


def _with_reasons(skipped: Skipped) -> str:
    return listed([f"{name or UNNAMED} ({reason.kind})" for name, reason in skipped])
