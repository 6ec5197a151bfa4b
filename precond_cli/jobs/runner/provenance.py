"""What a result file records of how it was made, and whether that still holds."""

import json
import os
import stat
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from precond_cli.errors import InputError, error_context
from precond_cli.fisher.method import Method
from precond_cli.formats.addresses import parse_address
from precond_cli.formats.base import Scalar
from precond_cli.formats.inputs import read_settings
from precond_cli.formats.result_file import STAMP
from precond_cli.jobs.runner.minibatches import Reading

READ_WHOLE_UP_TO = 8 << 20
_RECORDED_AS = {"lam": "fixed_lambda"}  # `lambda` is the name of a result.
_TYPES = {"alpha": float, "lam": float, "precision": str, "batch_size": int, "mask": str}
_TYPES |= {"feature_axis": int, "exclude": str}


def to_record(method: Method, reading: Reading) -> dict[str, Scalar]:
    settings = vars(method) | vars(reading)
    return {_RECORDED_AS.get(k, k): value for k, value in settings.items() if value is not None}


def from_record(record: Mapping[str, Scalar]) -> dict[str, Any]:
    """The arguments of `Method` and `Reading` that a result file holds."""
    names = [*vars(Method()), *vars(Reading())]
    found = {name: record.get(_RECORDED_AS.get(name, name)) for name in names}
    for name, value in found.items():
        if value is not None and not isinstance(value, _TYPES.get(name, bool)):
            raise InputError(f"the recorded setting {name} has the wrong type: {value!r}")
    return {name: value for name, value in found.items() if value is not None}


def settings_from(arguments: Mapping[str, Any]) -> tuple[Method, Reading]:
    reading = {name: value for name, value in arguments.items() if name in vars(Reading())}
    return Method(**{k: v for k, v in arguments.items() if k not in reading}), Reading(**reading)


def fingerprint(path: str) -> str:
    """A small file's size and checksum. A large one's size, time and the checksum of its ends."""
    if path == "-" or not os.path.isfile(path):
        return "stream"
    with error_context(path), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size <= READ_WHOLE_UP_TO:
            return f"{status.st_size}-{zlib.crc32(file.read()):08x}"
        head = file.read(1 << 20)
        file.seek(-1 << 20, os.SEEK_END)
        return f"{status.st_size}-{zlib.crc32(head + file.read()):08x}-{status.st_mtime_ns}"


class FileStates(dict[str, tuple[int, ...] | None]):
    """Files as they were before they were read. A pipe has no state."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self.add(paths)

    def add(self, paths: Iterable[str]) -> None:
        self.update({path: _state(path) for path in paths if path not in self})

    def require_unchanged(self) -> None:
        for path, state in self.items():
            if state != _state(path):
                hint = "wait for the program that writes it, and run this again"
                raise InputError("the file changed while it was being read", where=path, hint=hint)


def _state(path: str) -> tuple[int, ...] | None:
    with suppress(OSError):
        status = os.fstat(0) if path == "-" else os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None


class Sources:
    """Fingerprints, taken before the values are read. An input may move; a linked file may not."""

    def __init__(self, addresses: Iterable[str], *others: str | None) -> None:
        named = map(parse_address, [*addresses, *filter(None, others)])
        self._named = [[name, fingerprint(path)] for path, name, _ in named]
        self._linked: dict[str, str] = {}

    def add_linked(self, paths: Iterable[str]) -> None:
        for path in map(os.path.abspath, paths):
            if path not in self._linked:
                self._linked[path] = fingerprint(path)

    def __str__(self) -> str:
        return json.dumps([self._named, self._linked], sort_keys=True)


def why_stale(
    output: str, needed_field: str, sources: Sources, settings: Mapping[str, Scalar]
) -> str | None:
    """None if this existing output is whole, and is what this job would write."""
    try:
        record = read_settings(output, needed_field=needed_field) or {}
        _, linked = json.loads(str(record["sources"]))
    except InputError as error:
        return error.cause
    except (KeyError, TypeError, ValueError):
        return "it is not a result of precond"
    for name in {**settings, **record}:
        # The sources cover the mask.
        if name not in (*STAMP, "sources", "mask") and settings.get(name) != record.get(name):
            flag = name.removeprefix("fixed_").replace("_", "-")
            return f"it was made with another setting of --{flag}"
    sources.add_linked(linked)
    if str(sources) != record["sources"] or '"stream"]' in str(sources):
        return "it was made from another input or mask, or from an earlier state of it"
    return None
