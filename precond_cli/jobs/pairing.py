"""Which array of a file of results goes with which input."""

import math
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple
from urllib.parse import unquote

from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.base import UNNAMED, StoredArray
from precond_cli.formats.inputs import spooled
from precond_cli.formats.result_file import FIELDS
from precond_cli.formats.storage.runs import rectangles

COMPANIONS = ("gamma", "beta", "mask")


class Partner(NamedTuple):
    P: StoredArray
    beside: dict[str, StoredArray]  # The COMPANIONS that are stored with it.


def _key(array: StoredArray) -> str:
    return unquote((array.name or "").strip("/"))  # Writers encode what a format cannot hold.


class _Joined(StoredArray):
    """A stack that a Kaldi archive holds as one entry per matrix."""

    def __init__(self, entries: Iterator[StoredArray], leading: tuple[int, ...]) -> None:
        first = next(entries)
        for fact in ("path", "name", "stored_type", "dtype", "rounding", "seekable"):
            setattr(self, fact, getattr(first, fact))
        self.shape = (*leading, *first.shape)
        self._unseen, self._entries = entries, [first, *(entries if first.seekable else ())]

    def read_into(self, out: NDArray[Any], row: int, column: int = 0) -> None:
        height = self.shape[-2]
        for part, _, matrix, within in rectangles(slice(row, row + len(out)), height, False):
            if matrix == len(self._entries):
                self._entries.append(next(self._unseen))
            entry, first = self._entries[matrix], self._entries[0]
            if (entry.shape, entry.dtype) != (first.shape, first.dtype):
                raise InputError(
                    f"its shape or type is not that of {first.name}", where=entry.label
                )
            entry.read_into(out[part], within, column)


class Partners:
    """The input NAME goes with NAME/P, with NAME, or with a P in its own group.

    Records without names go with the inputs in order, and a lone array with a lone input.
    """

    def __init__(self, address: str, arrays: Iterator[StoredArray], cleanup: ExitStack) -> None:
        self._address, self._cleanup = address, cleanup
        self._unseen = arrays
        first = next(arrays)
        self._waiting = {_key(first): first}
        self._in_order = first.name is None
        self._mask = str(first.settings.get("mask", ""))
        self._paired = 0
        if first.seekable:
            self._waiting |= {_key(array): array for array in arrays}
        self._by_default: InputError | None = None

    def of(self, R: StoredArray) -> Partner:
        if self._by_default:  # The first input was not alone, so it needed a partner by name.
            raise self._by_default
        if stack := self._as_entries(R):
            self._paired += 1
            return Partner(stack, {})
        key = self._next_in_order() if self._in_order else self._by_name(R)
        if key is None and self._paired == 0 and len(keys := self._matrices()) == 1:
            key, self._by_default = keys[0], self._no_partner(R)
        if key is None:
            raise self._no_partner(R)
        self._paired += 1
        group, field = posixpath.split(key)
        names = {name: posixpath.join(group, name) for name in COMPANIONS if field == "P"}
        beside = {name: self._waiting[at] for name, at in names.items() if at in self._waiting}
        return Partner(self._waiting.pop(key), beside)

    def were_masked_by(self, R: StoredArray) -> bool:
        """Whether this array was the results' mask, and so was not itself preconditioned."""
        is_named = self._mask.endswith((f":{_key(R)}", f":/{_key(R)}"))
        return is_named and not self._in_order and self._by_name(R) is None

    def require_all_paired(self) -> None:
        while self._look_further():
            pass
        if left := self._matrices():
            raise InputError(
                "no input goes with this array",
                where=self._waiting[left[0]].label,
                hint="name the arrays to check, as in FILE:NAME",
            )

    def _matrices(self) -> list[str]:
        """The unpaired arrays that could be a P."""
        keys = [key for key, array in self._waiting.items() if len(array.shape) >= 2]
        named_P = [key for key in keys if posixpath.basename(key) == "P"]
        return named_P or [key for key in keys if posixpath.basename(key) not in (*FIELDS, "R")]

    def _look_further(self) -> bool:
        """Go on to a pipe's next array, keeping a copy of one that has not been asked for yet."""
        if self._waiting:
            last = next(reversed(self._waiting))
            self._waiting[last] = self._cleanup.enter_context(spooled(self._waiting[last]))
        array = next(self._unseen, None)
        if array:
            self._waiting[_key(array)] = array
        return array is not None

    def _next_in_order(self) -> str | None:
        return next(iter(self._waiting)) if self._waiting or self._look_further() else None

    def _by_name(self, R: StoredArray) -> str | None:
        name = _key(R)
        beside = posixpath.join(posixpath.dirname(name), "P")
        return self._find(R, posixpath.join(name, "P"), name or UNNAMED, beside)

    def _as_entries(self, R: StoredArray) -> StoredArray | None:
        """The entries NAME-00, NAME-01 and so on, if that is what comes next for a stack."""
        count = math.prod(R.shape[:-2])
        stem, digits = _key(R) or UNNAMED, len(str(count - 1))
        if len(R.shape) == 2 or not (self._waiting or self._look_further()):
            return None
        if f"{stem}-{0:0{digits}}" not in self._waiting:
            return None

        def entry(number: int) -> StoredArray:
            if (key := self._find(R, f"{stem}-{number:0{digits}}")) is None:
                raise self._no_partner(R)
            return self._waiting.pop(key)

        return _Joined(map(entry, range(count)), R.shape[:-2])

    def _find(self, R: StoredArray, *wanted: str) -> str | None:
        while True:
            for key in wanted:
                if key in self._waiting and not R.is_same_as(self._waiting[key]):
                    return key
            if not self._look_further():
                return None

    def _no_partner(self, R: StoredArray) -> InputError:
        left = self._matrices()
        others = f"; it has {', '.join(left[:8])}{', …' * (len(left) > 8)}" if left else ""
        return InputError(
            f"nothing in {self._address} goes with this array{others}",
            where=R.label,
            hint="arrays are paired by name; choose a pair with FILE:NAME",
        )
