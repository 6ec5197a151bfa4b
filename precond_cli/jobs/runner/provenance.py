"""What a result file records of how it was made, and whether that still holds."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from precond_cli.errors import InputError, error_context
from precond_cli.fisher.method import Method
from precond_cli.formats.addresses import parse_address
from precond_cli.formats.base import Scalar
from precond_cli.formats.inputs import read_settings
from precond_cli.formats.result_file import STAMP
from precond_cli.jobs.runner.minibatches import Reading

READ_WHOLE_UP_TO = 8 << 20
_END_SIZE = 1 << 20  # The bytes that are read at each end of a larger file.
_RECORDED_AS = {"lam": "fixed_lambda"}  # `lambda` is the name of a result.
# Any other setting is a bool.
_TYPES = {
    "alpha": float,
    "lam": float,
    "precision": str,
    "batch_size": int,
    "mask": str,
    "feature_axis": int,
    "exclude": str,
}


def to_record(method: Method, reading: Reading) -> dict[str, Scalar]:
    """The settings that a result file holds."""
    settings = vars(method) | vars(reading)
    return {
        _RECORDED_AS.get(name, name): value for name, value in settings.items() if value is not None
    }


def from_record(record: Mapping[str, Scalar]) -> dict[str, Any]:
    """The arguments of `Method` and `Reading` that a result file holds."""
    arguments = {}
    for name in [*vars(Method()), *vars(Reading())]:
        value = record.get(_RECORDED_AS.get(name, name))
        if value is None:
            continue
        if not isinstance(value, _TYPES.get(name, bool)):
            raise InputError(f"the recorded setting {name} has the wrong type: {value!r}")
        arguments[name] = value
    return arguments


def settings_from(arguments: Mapping[str, Any]) -> tuple[Method, Reading]:
    """Share out the arguments between `Method` and `Reading`."""
    for_reading = {name: value for name, value in arguments.items() if name in vars(Reading())}
    for_method = {name: value for name, value in arguments.items() if name not in for_reading}
    return Method(**for_method), Reading(**for_reading)


def fingerprint(path: str) -> str:
    """A small file's size and checksum. A large one's size, time and the checksum of its ends."""
    if path == "-" or not os.path.isfile(path):
        return "stream"
    with error_context(path), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size <= READ_WHOLE_UP_TO:
            return f"{status.st_size}-{zlib.crc32(file.read()):08x}"
        head = file.read(_END_SIZE)
        file.seek(-_END_SIZE, os.SEEK_END)
        tail = file.read()
        return f"{status.st_size}-{zlib.crc32(head + tail):08x}-{status.st_mtime_ns}"


class Sources:
    """The fingerprints of a task's files, taken before their values are read.

    An input's path is not recorded, so it may be moved. A file that it links to is known by path.
    """

    def __init__(self, addresses: Iterable[str], *others: str | None) -> None:
        named = map(parse_address, [*addresses, *filter(None, others)])
        self._named = [[address.pattern, fingerprint(address.path)] for address in named]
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
    """Why an existing output has to be made again. None if it is what this job would write."""
    try:
        record = read_settings(output, needed_field=needed_field) or {}
        _, linked = json.loads(str(record["sources"]))
    except InputError as error:
        return error.cause
    except (KeyError, TypeError, ValueError):
        return "it is not a result of precond"
    not_compared = (*STAMP, "sources", "mask")  # The mask is compared by its fingerprint, below.
    for name in {**settings, **record}:
        if name not in not_compared and settings.get(name) != record.get(name):
            flag = name.removeprefix("fixed_").replace("_", "-")
            return f"it was made with another setting of --{flag}"
    sources.add_linked(linked)
    fingerprints = str(sources)
    has_stream = '"stream"]' in fingerprints  # Nothing tells what a pipe held last time.
    if fingerprints != record["sources"] or has_stream:
        return "it was made from another input or mask, or from an earlier state of it"
    return None
