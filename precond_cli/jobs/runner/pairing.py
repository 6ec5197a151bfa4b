"""Which array of a second input goes with which array of the first. One rule serves all commands.

Arrays pair by name, or by their open parts: `FILE:*.input` and `FILE:*.grad` pair `fc1.input` with
`fc1.grad`, since both leave `fc1` open. Only unnamed records and the repeats of one name pair by
order. If each input has just one array, those two are a pair. Nothing may be left over.
"""

import math
import posixpath
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from typing import NamedTuple
from urllib.parse import unquote

from precond_cli.errors import InputError
from precond_cli.formats.addresses import parse_address
from precond_cli.formats.base import StoredArray, stem_of
from precond_cli.formats.inputs import copied_to, spooled
from precond_cli.formats.kaldi.keys import key_in_stack
from precond_cli.formats.kaldi.stacks import JoinedStack
from precond_cli.formats.patterns import Pattern, bare
from precond_cli.formats.result_file import FIELDS
from precond_cli.formats.selection import listed
from precond_cli.formats.storage.scratch import Spool

COMPANIONS = ("gamma", "beta", "mask")
_NO_RESULTS = {*FIELDS, "R"} - {"P"}  # What else a P's group may hold.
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
    """The second input, from which each array of the first takes its partner.

    If it holds results, `result_shape` gives the shape of an array's P. NAME then also goes with
    NAME/P, with a P in its group, or with the entries that an archive has for a stack.

    A file's arrays are all listed at once. A pipe is followed only as far as is needed.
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
        self._pattern = _pattern_of(address)
        self._unseen = arrays
        self._cleanup = cleanup
        self._result_shape = result_shape
        self._are_results = result_shape is not None
        # The arrays that have been seen and not taken, by key. A key may be repeated.
        self._waiting: dict[str, deque[StoredArray]] = {}
        self._key_of_open_part: dict[str, str] = {}
        self._groups_with_P: set[str] = set()
        # The queue in `_waiting` whose last array still has its values in the pipe.
        self._queue_in_pipe: deque[StoredArray] | None = None
        self._spool = cleanup.enter_context(closing(Spool()))  # For what a pipe gives too soon.

        self.first = next(arrays)
        self._add(self.first)
        self._pairs_by_order = self.first.name is None
        self._settings = self.first.settings
        if self.first.seekable:
            self._see_all()

    def has_result_for(self, array: StoredArray) -> bool:
        """Whether there is NAME/P for it, or an array of floats that has its own name."""
        key = _key(array)
        if f"{key}/P" in self._waiting:
            return True
        namesake = self._next_called(key)
        return namesake is not None and not namesake.holds_integers

    def pairs(self, address: str, arrays: Iterator[StoredArray]) -> Iterator[Pair]:
        """For the arrays at this first address. Each pair must be read before the next."""
        pattern = _pattern_of(address)
        first = next(arrays)
        arrays = chain([first], arrays)
        may_be_alone = True  # In a pipe, that is not known until the first array has been read.
        if first.seekable:
            arrays, may_be_alone = look_ahead(arrays, self._cleanup)
        fault_unless_alone = None
        in_both_inputs = set()  # Both addresses reach these, so they are not left over.
        for array in arrays:
            if fault_unless_alone:
                raise fault_unless_alone
            namesake = self._next_called(_key(array))
            if namesake is not None and array.is_same_as(namesake):
                in_both_inputs.add(namesake)
            pair = self._find_pair(array, pattern.open_part(array.name))
            if pair is None:
                if self._is_recorded_mask(array):
                    continue
                # If each input has just one array, they are a pair whatever their names.
                fault_unless_alone = self._no_partner(array)
                left = self._left()
                if not may_be_alone or len(left) != 1:
                    raise fault_unless_alone
                pair = self._take(array, _key(left[0]), array.name)
            may_be_alone = False
            yield pair
        self._see_all()
        if left := [array for array in self._left() if array not in in_both_inputs]:
            more = f", or with {len(left) - 1:,} more" if len(left) > 1 else ""
            cause = f"nothing in {address} goes with this array{more}"
            raise InputError(cause, where=left[0].label, hint=_HINT)

    def _find_pair(self, array: StoredArray, open_part: str | None) -> Pair | None:
        if pair := self._pair_with_stack_entries(array):
            return pair
        if self._pairs_by_order:
            return self._pair_with_next(array)
        return self._pair_by_name(array, open_part)

    def _pair_with_next(self, array: StoredArray) -> Pair | None:
        if not self._has_more():
            return None
        oldest_key = next(iter(self._waiting))
        return self._take(array, oldest_key, array.name)

    def _pair_by_name(self, array: StoredArray, open_part: str | None) -> Pair | None:
        names = _names_of(array)
        open_parts = [] if open_part is None else [open_part]
        if self._are_results:
            own_key = _key(array)
            names += [f"{own_key}/P", posixpath.join(posixpath.dirname(own_key), "P")]
            open_parts += [f"{part}/P" for part in open_parts]
        found = self._keys_for(array, names, open_parts)
        while not found:
            if not self._see_next():
                return None
            found = self._keys_for(array, names, open_parts)
        if len(found) > 1:
            cause = f"both {found[0]} and {found[1]} in {self._address} could go with this array"
            raise InputError(cause, where=array.label, hint=_HINT)
        [key] = found
        if open_part and key not in names:
            return self._take(array, key, name=open_part)
        return self._take(array, key, name=array.name)

    def _keys_for(self, array: StoredArray, names: list[str], open_parts: list[str]) -> list[str]:
        """The waiting keys that could go with the array, by one of these names or open parts."""
        known = self._key_of_open_part
        keys = names + [known[part] for part in open_parts if part in known]
        return [
            key
            for key in dict.fromkeys(keys)
            if key in self._waiting
            and not self._waiting[key][0].is_same_as(array)
            and self._could_be_partner(key)
        ]

    def _pair_with_stack_entries(self, array: StoredArray) -> Pair | None:
        """Pair a stack with the entries NAME-00, NAME-01 and so on, if the first is waiting."""
        is_stack = len(array.shape) > 2
        if self._result_shape is None or not is_stack:
            return None
        if not self._has_more():
            return None
        leading_shape = self._result_shape(array)[:-2]
        count = math.prod(leading_shape)
        for name in _names_of(array):
            if key_in_stack(name, index=0, count=count) in self._waiting:
                stack = JoinedStack(self._stack_entries(array, name, count), leading_shape)
                return Pair(array, stack, beside={}, name=array.name)
        return None

    def _stack_entries(self, array: StoredArray, name: str, count: int) -> Iterator[StoredArray]:
        for index in range(count):
            key = key_in_stack(name, index, count)
            while key not in self._waiting:
                if not self._see_next():
                    raise self._no_partner(array)
            yield self._pop(key)

    def _take(self, array: StoredArray, key: str, name: str | None) -> Pair:
        group, field = posixpath.split(key)
        beside = {}
        if self._are_results and field == "P":
            for companion in COMPANIONS:
                companion_key = posixpath.join(group, companion)
                if companion_key in self._waiting:
                    beside[companion] = self._pop(companion_key)
        return Pair(array, self._pop(key), beside, name)

    def _next_called(self, key: str) -> StoredArray | None:
        queue = self._waiting.get(key)
        return queue[0] if queue else None

    def _pop(self, key: str) -> StoredArray:
        queue = self._waiting[key]
        array = queue.popleft()
        if not queue:
            del self._waiting[key]
        return array

    def _has_more(self) -> bool:
        """Whether an array is waiting, if need be after going on to the next."""
        if not self._waiting:
            self._see_next()
        return bool(self._waiting)

    def _see_all(self) -> None:
        while self._see_next():
            pass

    def _see_next(self) -> bool:
        """Add the input's next array to those that wait. False if there is none."""
        queue = self._queue_in_pipe
        if queue and not queue[-1].seekable:  # Its values would be lost when the pipe moves on.
            queue[-1] = copied_to(self._spool, queue[-1])
        array = next(self._unseen, None)
        if array is None:
            return False
        self._add(array)
        return True

    def _add(self, array: StoredArray) -> None:
        key = _key(array)
        queue = self._waiting.setdefault(key, deque())
        queue.append(array)
        self._queue_in_pipe = None if array.seekable else queue
        open_part = self._pattern.open_part(array.name)
        if open_part is not None:
            self._key_of_open_part[open_part] = key
        if posixpath.basename(key) == "P":
            self._groups_with_P.add(posixpath.dirname(key))

    def _left(self) -> list[StoredArray]:
        """The waiting arrays that ought to get a partner."""
        keys = filter(self._could_be_partner, self._waiting)
        return [array for key in keys for array in self._waiting[key]]

    def _could_be_partner(self, key: str) -> bool:
        """Among results, only a matrix could, and not a diagnostic or an R kept beside its P."""
        if not self._are_results:
            return True
        group, field = posixpath.split(key)
        is_in_result = bool(self._settings) or group in self._groups_with_P
        if is_in_result and field in _NO_RESULTS:
            return False
        array = self._waiting[key][0]
        return len(array.shape) >= 2 and array.stored_type != "bool"

    def _is_recorded_mask(self, array: StoredArray) -> bool:
        """Whether the result file records this array as its mask. Then it has no P."""
        mask_address = str(self._settings.get("mask"))
        key = _key(array)
        return mask_address.endswith((f":{key}", f":/{key}"))

    def _no_partner(self, array: StoredArray) -> InputError:
        left = [other.name for other in self._left()]
        cause = f"nothing in {self._address} goes with this array"
        if left:
            cause += f"; it has {listed(left)}"
        return InputError(cause, where=array.label, hint=_HINT)


def _key(array: StoredArray) -> str:
    """The name by which it pairs. Our writers percent-encode what a format cannot hold."""
    return unquote(bare(array.name), errors="surrogateescape")


def _names_of(array: StoredArray) -> list[str]:
    """An array without a name also goes by its file's stem."""
    if array.name is None:
        return [_key(array), stem_of(array.path)]
    return [_key(array)]


def _pattern_of(address: str) -> Pattern:
    return Pattern(parse_address(address).pattern or "")
