"""A pickle's structure as inert data. What it names stays a name: none is imported or called."""

import pickletools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from precond_cli.errors import InputError

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8"),
}


@dataclass(eq=False, slots=True)
class Call:
    """An object that the pickle would have made, and what it would then have put in it."""

    function: str
    arguments: tuple[Any, ...] = ()
    items: list[Any] = field(default_factory=list)  # A dict's keys and values alternate.


class Name(NamedTuple):
    dotted: str


# Two values of `Call.function`. PyTorch pickles each storage as a persistent id.
DICT = "builtins.dict"
STORAGE = "persistent id"


def structure(data: bytes) -> Any:
    """The pickled object, as scalars, lists, tuples, `Name`s and `Call`s.

    Dicts and sets become lists, since hashing a deeply nested key could take very long.
    """
    machine = _Machine()
    try:
        for operation, argument, _ in pickletools.genops(data):
            machine.step(operation.name, argument)
        [top] = machine.stack
    except (ValueError, LookupError, TypeError, AttributeError, DeprecationWarning):
        raise InputError("the PyTorch file's index is truncated or damaged") from None
    return top


class _Machine:
    """Pickle's stack machine. `pickletools` documents its operations."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marked: list[list[Any]] = []  # MARK puts the stack aside here, and begins another.
        self._memo: dict[int, Any] = {}

    def _to_mark(self) -> list[Any]:
        """Take all that was pushed since the last MARK."""
        items = self.stack
        self.stack = self._marked.pop()
        return items

    def _take(self, count: int) -> list[Any]:
        """Take the top items, in the order in which they were pushed."""
        items = [self.stack.pop() for _ in range(count)]
        items.reverse()
        return items

    def _push(self, value: Any) -> None:
        self.stack.append(value)

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Call):
            target.items.extend(items)
        else:
            target.extend(items)

    def _push_call(self, function: Any, arguments: Any) -> None:
        name = function.dotted if isinstance(function, Name) else "object"
        self._push(Call(name, arguments if type(arguments) is tuple else ()))

    def step(self, operation: str, argument: Any) -> None:
        match operation:
            case _ if operation in _LITERALS:
                self._push(argument)
            case _ if operation in _CONSTANTS:
                self._push(_CONSTANTS[operation])
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                self._push(self._memo[argument])
            case "MARK":
                self._marked.append(self.stack)
                self.stack = []
            case "TUPLE":
                self._push(tuple(self._to_mark()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                count = int(operation.removeprefix("TUPLE"))
                self._push(tuple(self._take(count)))
            case "REDUCE" | "NEWOBJ":
                function, arguments = self._take(2)
                self._push_call(function, arguments)
            case "NEWOBJ_EX":
                function, arguments, _keywords = self._take(3)
                self._push_call(function, arguments)
            case "BINPERSID":
                self._push(Call(STORAGE, tuple(self.stack.pop())))
            case "GLOBAL":
                self._push(Name(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                self._push(Name(".".join(self._take(2))))
            case "EMPTY_DICT":
                self._push(Call(DICT))
            case "DICT":
                self._push(Call(DICT, items=self._to_mark()))
            case "EMPTY_LIST" | "EMPTY_SET":
                self._push([])
            case "LIST" | "FROZENSET":
                self._push(self._to_mark())
            case "SETITEMS" | "APPENDS" | "ADDITEMS":
                self._extend(self._to_mark())
            case "SETITEM":
                self._extend(self._take(2))
            case "APPEND":
                self._extend(self._take(1))
            case "BUILD" | "POP":
                self.stack.pop()
            case "POP_MARK":
                self._to_mark()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(operation)
