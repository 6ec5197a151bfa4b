"""Which array of a second input goes with which array of the first. One rule serves all commands.

Arrays pair by name, or by what the wildcards or groups of two addresses left open. Only unnamed
records and the repeats of one key pair by order, and two lone arrays are a pair. Nothing may be
left over.
"""

import math
import posixpath
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import unquote

from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.addresses import parse_address
from precond_cli.formats.base import StoredArray, stem_of
from precond_cli.formats.inputs import copied_to, spooled
from precond_cli.formats.kaldi.keys import key_in_stack
from precond_cli.formats.patterns import Pattern, bare
from precond_cli.formats.result_file import FIELDS
from precond_cli.formats.selection import listed
from precond_cli.formats.storage.files import Spool
from precond_cli.formats.storage.runs import rectangles

COMPANIONS = ("gamma", "beta", "mask")
_HINT = "arrays pair by name, or by what * matches; choose them as FILE:NAME or 'FILE:*.SUFFIX'"


class Pair(NamedTuple):
    first: StoredArray
    second: StoredArray
    beside: dict[str, StoredArray]  # The COMPANIONS that are stored with a P.
    name: str | None  # What the two have in common.


def look_ahead(
    arrays: Iterator[StoredArray], cleanup: ExitStack
) -> tuple[Iterator[StoredArray], bool]:
    """The same arrays, and whether there is only one. The first is copied if it is in a pipe."""
    first = cleanup.enter_context(spooled(next(arrays)))
    second = next(arrays, None)
    if second is None:
        return iter([first]), True
    return chain([first, second], arrays), False


class Partners:
    """The second input.

    If it holds results, `result_shape` gives the shape of an array's P. NAME then also goes with
    NAME/P, with a P in its group, or with the entries that an archive has for a stack.
    """

    def __init__(
        self,
        address: str,
        arrays: Iterator[StoredArray],
        cleanup: ExitStack,
        *,
        result_shape: Callable[[StoredArray], tuple[int, ...]] | None = None,
    ) -> None:
        self._address = address
        self._unseen = arrays
        self._cleanup = cleanup
        self._result_shape = result_shape
        self._are_results = result_shape is not None
        self._open_part = _open_part_of(address)
        self._waiting: dict[str, deque[StoredArray]] = {}
        self._by_open_part: dict[str, str] = {}
        self._groups_with_P: set[str] = set()
        self._in_pipe: deque[StoredArray] | None = None  # It ends with an array not yet read.
        self._early = cleanup.enter_context(closing(Spool()))  # Arrays that a pipe gave too soon.
        self._look_further()
        [[first]] = self._waiting.values()
        self._in_order = first.name is None
        self._settings = first.settings
        self.first = first
        while first.seekable and self._look_further():
            pass

    def has_result_for(self, array: StoredArray) -> bool:
        key = _key(array)
        same = self._waiting.get(key)
        return f"{key}/P" in self._waiting or bool(same and not same[0].holds_integers)

    def pairs(self, address: str, arrays: Iterator[StoredArray]) -> Iterator[Pair]:
        """For the arrays at this first address. Each pair must be read before the next."""
        open_part, first = _open_part_of(address), next(arrays)
        arrays, may_be_alone = chain([first], arrays), True
        if first.seekable:
            arrays, may_be_alone = look_ahead(arrays, self._cleanup)
        unmatched, ours = None, set()
        for array in arrays:
            if unmatched:  # The first array of a pipe was not alone after all.
                raise unmatched
            if (same := self._waiting.get(_key(array))) and array.is_same_as(same[0]):
                ours.add(same[0])  # Both addresses reach it, and it is no result of itself.
            pair = self._as_entries(array) or self._by_key(array, open_part(array))
            if pair is None and self._was_their_mask(array):
                continue
            if pair is None:
                unmatched, left = self._no_partner(array), self._left()
                if not may_be_alone or len(left) != 1:
                    raise unmatched
                pair = self._take(array, _key(left[0]), array.name)
            may_be_alone = False
            yield pair
        while self._look_further():
            pass
        if left := [array for array in self._left() if array not in ours]:
            more = f", or with {len(left) - 1:,} more" if len(left) > 1 else ""
            cause = f"nothing in {address} goes with this array{more}"
            raise InputError(cause, where=left[0].label, hint=_HINT)

    def _by_key(self, array: StoredArray, open_part: str | None) -> Pair | None:
        if self._in_order:
            key = next(iter(self._waiting), None) if self._waiting or self._look_further() else None
            return None if key is None else self._take(array, key, array.name)
        name = _key(array)
        names = _names_of(array)
        parts = [] if open_part is None else [open_part]
        if self._are_results:
            names += [f"{name}/P", posixpath.join(posixpath.dirname(name), "P")]
            parts += [f"{part}/P" for part in parts]
        while True:
            keys = dict.fromkeys([*names, *(self._by_open_part.get(part, "") for part in parts)])
            found = [key for key in keys if key in self._waiting and self._could_pair(key, array)]
            if len(found) > 1:
                cause = (
                    f"both {found[0]} and {found[1]} in {self._address} could go with this array"
                )
                raise InputError(cause, where=array.label, hint=_HINT)
            if found:
                is_by_name = found[0] in names or not open_part
                return self._take(array, found[0], array.name if is_by_name else open_part)
            if not self._look_further():
                return None

    def _as_entries(self, array: StoredArray) -> Pair | None:
        """The entries NAME-00, NAME-01 and so on, if that is what comes next for a stack."""
        if self._result_shape is None or len(array.shape) <= 2:
            return None
        if not (self._waiting or self._look_further()):
            return None
        leading = self._result_shape(array)[:-2]
        count = math.prod(leading)
        names = [name for name in _names_of(array) if key_in_stack(name, 0, count) in self._waiting]
        if not names:
            return None

        def entry(index: int) -> StoredArray:
            key = key_in_stack(names[0], index, count)
            while key not in self._waiting:
                if not self._look_further():
                    raise self._no_partner(array)
            return self._pop(key)

        return Pair(array, _Joined(map(entry, range(count)), leading), {}, array.name)

    def _take(self, array: StoredArray, key: str, name: str | None) -> Pair:
        group, field = posixpath.split(key)
        places = {each: posixpath.join(group, each) for each in COMPANIONS}
        is_P = self._are_results and field == "P"
        beside = {
            each: self._pop(at) for each, at in places.items() if is_P and at in self._waiting
        }
        return Pair(array, self._pop(key), beside, name)

    def _pop(self, key: str) -> StoredArray:
        repeats = self._waiting[key]
        array = repeats.popleft()
        if not repeats:
            del self._waiting[key]
        return array

    def _look_further(self) -> bool:
        """Go on to the next array. In a pipe, copy one that has not been asked for yet."""
        if self._in_pipe and not self._in_pipe[-1].seekable:
            self._in_pipe[-1] = copied_to(self._early, self._in_pipe[-1])
        if (array := next(self._unseen, None)) is None:
            return False
        key = _key(array)
        repeats = self._waiting.setdefault(key, deque())
        repeats.append(array)
        self._in_pipe = None if array.seekable else repeats
        if (part := self._open_part(array)) is not None:
            self._by_open_part[part] = key
        if posixpath.basename(key) == "P":
            self._groups_with_P.add(posixpath.dirname(key))
        return True

    def _left(self) -> list[StoredArray]:
        keys = filter(self._could_pair, self._waiting)
        return [array for key in keys for array in self._waiting[key]]

    def _could_pair(self, key: str, other: StoredArray | None = None) -> bool:
        """A result's diagnostics are no results, and nor is an R that is kept beside its P."""
        array, (group, field) = self._waiting[key][0], posixpath.split(key)
        if other and array.is_same_as(other):
            return False
        is_in_result = bool(self._settings) or group in self._groups_with_P
        is_companion = is_in_result and field in (*FIELDS, "R") and field != "P"
        is_matrix = len(array.shape) >= 2 and array.stored_type != "bool"
        return not self._are_results or (is_matrix and not is_companion)

    def _was_their_mask(self, array: StoredArray) -> bool:
        """Whether the result file records this array as its mask."""
        return str(self._settings.get("mask")).endswith((f":{_key(array)}", f":/{_key(array)}"))

    def _no_partner(self, array: StoredArray) -> InputError:
        left = [other.name for other in self._left()]
        cause = f"nothing in {self._address} goes with this array"
        if left:
            cause += f"; it has {listed(left)}"
        return InputError(cause, where=array.label, hint=_HINT)


def _key(array: StoredArray) -> str:
    # Writers encode what a format cannot hold.
    return unquote(bare(array.name), errors="surrogateescape")


def _names_of(array: StoredArray) -> list[str]:
    """An array without a name also goes by its file's stem."""
    if array.name is None:
        return [_key(array), stem_of(array.path)]
    return [_key(array)]


def _open_part_of(address: str) -> Callable[[StoredArray], str | None]:
    pattern = Pattern(parse_address(address).pattern or "")
    return lambda array: pattern.open_part(array.name)


class _Joined(StoredArray):
    """A stack that a Kaldi archive holds as one entry per matrix."""

    def __init__(self, entries: Iterator[StoredArray], leading: tuple[int, ...]) -> None:
        first = next(entries)
        for fact in ("path", "name", "stored_type", "dtype", "rounding", "seekable"):
            setattr(self, fact, getattr(first, fact))
        self.shape = (*leading, *first.shape)
        self._unseen, self._entries = entries, [first, *(entries if first.seekable else ())]
        self.step = max(entry.step for entry in self._entries)

    def read_into(self, out: NDArray[Any], row: int, column: int = 0) -> None:
        height = self.shape[-2]
        for part, _, matrix, within in rectangles(
            slice(row, row + len(out)), height, can_span=False
        ):
            if matrix == len(self._entries):
                self._entries.append(next(self._unseen))
            entry, first = self._entries[matrix], self._entries[0]
            if (entry.shape, entry.dtype) != (first.shape, first.dtype):
                cause = f"its shape or type is not that of {first.name}"
                raise InputError(cause, where=entry.label)
            entry.read_into(out[part], within, column)
