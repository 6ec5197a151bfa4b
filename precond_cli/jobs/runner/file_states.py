"""Noticing that an input changed while it was being read."""

import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from precond_cli.errors import InputError


class _State(NamedTuple):
    inode: int
    size: int
    modified_ns: int


class FileStates(dict[str, _State | None]):
    """Files as they were before they were read, by path."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self.add(paths)

    def add(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path not in self:
                self[path] = _state_of(path)

    def require_unchanged(self) -> None:
        for path, state in self.items():
            if state != _state_of(path):
                hint = "wait for the program that writes it, and run this again"
                raise InputError("the file changed while it was being read", where=path, hint=hint)


def _state_of(path: str) -> _State | None:
    """None for a pipe, or for a file that is not there."""
    try:
        status = os.fstat(0) if path == "-" else os.stat(path)
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return _State(status.st_ino, status.st_size, status.st_mtime_ns)
