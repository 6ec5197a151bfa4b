"""Which of a file's entries an address asks for, and which of those are passed over."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from precond_cli.errors import InputError, Notice, NoticeKind, Notify, PrecondError, error_context
from precond_cli.formats.addresses import Address
from precond_cli.formats.base import UNNAMED, Contents, Entry, StoredArray, UnusableArray, label_of
from precond_cli.formats.patterns import Pattern, bare

_MOST_NAMES_SHOWN = 12
_NAME_IT = "name it as FILE:NAME to read it as numbers"
Judged = tuple[Entry, StoredArray | PrecondError]
Skipped = list[tuple[str | None, UnusableArray]]


class Wanted(NamedTuple):
    min_dims: int = 2
    by_column: bool = False  # Take a table with a header as its named columns.
    excluded: Sequence[str] = ()  # Names, groups or globs.
    prefers_matrices: bool = False  # Where vectors are taken too, and an array could be either.
    memory: int | None = None  # In bytes, for what a reader has to hold whole.
    in_other_use: Collection[str | None] = ()  # The names of a mask or labels: no data.
    # Whether these integers count as data, in a bare file that holds floats too.
    integers: Callable[[StoredArray], bool] = lambda array: False


class Selection:
    def __init__(self, address: Address, contents: Contents, wanted: Wanted) -> None:
        self.path = address.path
        self.contents = contents
        self._wanted = wanted
        self._asked = address.pattern
        self._pattern = Pattern(address.pattern or "")
        self._exclusions = [Pattern(text) for text in wanted.excluded]
        self._passed_over: list[str | None] = []

    def arrays(self, notify: Notify) -> Generator[StoredArray, None, None]:
        """At least one."""
        skipped: Skipped = []
        found_any = False
        with error_context(self.path):
            try:
                for entry, found in self.judged():
                    if isinstance(found, StoredArray):
                        # Vectors beside the data may go unread.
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
                raise reason.plain() from None
        if skipped:
            notify(Notice(NoticeKind.SKIPPED, f"{self.path}: skipped {_with_reasons(skipped)}"))

    def judged(self) -> Iterator[Judged]:
        """Each chosen entry's array, or why it is skipped or refused."""
        is_bare = not (self._pattern.text or self.contents.is_sequence)
        loaded = self._loaded()
        return self._sparing_integers(loaded) if is_bare and self._wanted.min_dims >= 2 else loaded

    def _loaded(self) -> Iterator[Judged]:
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

    def _sparing_integers(self, loaded: Iterator[Judged]) -> Iterator[Judged]:
        waiting: list[tuple[Entry, StoredArray]] = []  # Until a float is met, or none.
        has_floats = False
        for entry, found in loaded:
            if not isinstance(found, StoredArray):
                yield entry, found
                continue
            has_floats |= not found.holds_integers
            waiting.append((entry, found))
            if has_floats:
                yield from ((each, self._beside_floats(array)) for each, array in waiting)
                waiting.clear()
        yield from waiting

    def _beside_floats(self, array: StoredArray) -> StoredArray | UnusableArray:
        if not array.holds_integers or self._wanted.integers(array):
            return array
        reason = UnusableArray("integers beside floats", hint=_NAME_IT)
        return reason.described(array.shape, array.stored_type)

    def chosen(self) -> Iterable[Entry]:
        if not self._pattern.text:
            self._meet_all_names(self._exclusions)
            columns = self.contents.columns() if self._wanted.by_column else ()
            return columns or self.contents.entries
        if entry := self.contents.find(self._pattern.text):
            self._meet_all_names(self._exclusions)
            return [entry]
        self._meet_all_names([self._pattern, *self._exclusions])
        return filter(self._matches, self.contents.entries)

    def _meet_all_names(self, patterns: Sequence[Pattern]) -> None:
        globs = [pattern for pattern in patterns if pattern.may_be_glob]
        if not globs:
            return
        for name in self.names():
            for pattern in globs:
                pattern.meet(name)

    def names(self) -> Iterable[str | None]:
        """Of all the file's entries, unless they are still to come through a pipe."""
        if self.contents.is_sequence:
            return self.contents.names()
        self.contents = self.contents._replace(entries=list(self.contents.entries))
        return [entry.name for entry in self.contents.entries]

    def _is_named(self, entry: Entry) -> bool:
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
        array.files, array.is_in_sequence = (self.path, *array.files), self.contents.is_sequence
        array.is_text_or_gzip |= self.contents.is_gzip
        return array

    def _why_unusable(self, entry: Entry, array: StoredArray) -> UnusableArray | None:
        if 0 in array.shape:
            return UnusableArray(f"empty, of shape {array.shape}")
        if (dims := len(array.shape)) < (least := self._wanted.min_dims):
            hint = f"its shape is {array.shape}, and at least {least} dimensions are needed"
            return UnusableArray(f"{dims}-D", hint=hint)
        # A boolean array among other arrays is taken for their mask.
        among_others = entry.name is not None and not self._is_named(entry)
        if array.stored_type == "bool" and least >= 2 and among_others:
            return UnusableArray("boolean", hint=_NAME_IT)
        return None

    def nothing_usable(self, skipped: Skipped) -> InputError:
        if len(skipped) == 1:
            return skipped[0][1]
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
    shown = ", ".join(name or UNNAMED for name in names[:_MOST_NAMES_SHOWN])
    hidden = len(names) - _MOST_NAMES_SHOWN
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown


def _with_reasons(skipped: Skipped) -> str:
    return listed([f"{name or UNNAMED} ({reason.kind})" for name, reason in skipped])
