"""The failures that a user can act on, each with its exit code, and the notices short of one."""

import errno
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum, StrEnum
from typing import NamedTuple

_EXHAUSTED = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EMFILE, errno.EIO}


class ExitCode(IntEnum):
    DONE = 0
    CHECK_FAILED = 1
    BAD_INPUT = 2
    BREAKDOWN = 3
    ENVIRONMENT = 4
    BUG = 70
    CLOSED_PIPE = 141


def parameter(name: str) -> str:
    """A parameter's place in a message. Python's callers read its name, and `cli` spells a flag."""
    return f"\0<{name}>"


def spelled(text: str, spell: Callable[[str], str] = str) -> str:
    return re.sub(r"\0<(\w+)>", lambda match: spell(match[1]), text)


class PrecondError(Exception):
    """A cause, with the file or array that it concerns and a hint at the fix."""

    exit_code: ExitCode

    def __init__(self, cause: str, *, where: str | None = None, hint: str | None = None) -> None:
        super().__init__(spelled(cause))
        self._cause, self._where, self._hint = cause, where, hint

    @property
    def cause(self) -> str:
        return spelled(self._cause)

    @property
    def where(self) -> str | None:
        return self._where and spelled(self._where)

    @property
    def hint(self) -> str | None:
        return self.worded(str)[1]

    def place_at(self, where: str | None) -> None:
        """The innermost place that is known stays."""
        self._where = self._where or where

    def worded(self, spell: Callable[[str], str]) -> tuple[str, str | None]:
        """The message and the hint, with each parameter spelt this way."""
        message = f"{self._where}: {self._cause}" if self._where else self._cause
        return spelled(message, spell), self._hint and spelled(self._hint, spell)

    def __str__(self) -> str:
        return self.worded(str)[0]


class InputError(PrecondError, ValueError):
    """Bad usage or bad input."""

    exit_code = ExitCode.BAD_INPUT


class NumericalError(PrecondError, ArithmeticError):
    """No trustworthy result exists at this precision."""

    exit_code = ExitCode.BREAKDOWN


class ResourceError(PrecondError, RuntimeError):
    """The environment lacks something: a GPU, memory, disk space or an optional package."""

    exit_code = ExitCode.ENVIRONMENT


class GpuError(ResourceError):
    """The GPU is missing, unusable or out of memory. The CPU could do the work."""


class NoticeKind(StrEnum):
    ALL_PADDING = "all-padding"
    ONE_ROW = "one-row"
    TRACE_FLOOR = "trace-floor"
    ZERO_ROWS = "zero-rows"
    DOMINANT_ROWS = "dominant-rows"  # Usual in real networks, so a remark and never a warning.
    SKIPPED = "skipped"
    SETTINGS_REPLACED = "settings-replaced"
    DEVICE = "device"
    SLOW = "slow"


class Notice(NamedTuple):
    """Something that the user may not expect, though the result is right."""

    kind: NoticeKind
    text: str
    urgency: float = 0  # Where there is room for only a few remarks, the greatest are shown.


Notify = Callable[[Notice], None]


class PrecondWarning(UserWarning):
    """A notice, as the Python API gives it."""

    kind: NoticeKind


EXTRAS = {
    "cuda12": "cupy-cuda12x[ctk]>=14.2,<15",
    "cuda13": "cupy-cuda13x[ctk]>=14.2,<15",
    "cluster": "distributed>=2025.1",
    "fast": "numba>=0.61",
    "hdf5plugin": "hdf5plugin>=5",
    "plot": "matplotlib>=3.9",
}


def install_hint(*extras: str) -> str:
    """How to get any one of these extras into this Python. Those that uv makes have no pip."""
    import shlex
    import sys
    from importlib.util import find_spec

    python = shlex.quote(sys.executable)
    install = (
        f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    )
    return "run " + "\nor ".join(f"{install} {shlex.quote(EXTRAS[extra])}" for extra in extras)


@contextmanager
def error_context(where: str | None) -> Iterator[None]:
    """Name `where` in errors that name nothing yet, and translate the system's errors."""
    try:
        yield
    except PrecondError as error:
        error.place_at(where)
        raise
    except BrokenPipeError:
        raise
    except OSError as error:
        kind = ResourceError if error.errno in _EXHAUSTED else InputError
        cause = error.strerror or str(error)
        raise kind(cause[:1].lower() + cause[1:], where=where) from error
    except MemoryError as error:
        raise ResourceError("out of memory", where=where, hint="lower --max-memory") from error
