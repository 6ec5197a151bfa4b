"""The failures that a user can act on, each with its exit code, and the notices short of one."""

import errno
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum, StrEnum
from typing import NamedTuple

# The system's errors that are the machine's fault, and not the input's.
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
    """Mark a parameter in a message, to be shown as `max_memory` or as `--max-memory`."""
    return f"\0<{name}>"


def spell_parameters(text: str, spell: Callable[[str], str] = str) -> str:
    """Replace each mark that `parameter` made by `spell(name)`: by default, the name itself."""
    return re.sub(r"\0<(\w+)>", lambda match: spell(match[1]), text)


class PrecondError(Exception):
    """A cause, with the file or array that it concerns and a hint at the fix."""

    exit_code: ExitCode

    def __init__(self, cause: str, *, where: str | None = None, hint: str | None = None) -> None:
        super().__init__(spell_parameters(cause))
        # These keep the marks that `parameter` made.
        self._cause = cause
        self._where = where
        self._hint = hint

    @property
    def cause(self) -> str:
        return spell_parameters(self._cause)

    @property
    def where(self) -> str | None:
        return None if self._where is None else spell_parameters(self._where)

    @property
    def hint(self) -> str | None:
        return None if self._hint is None else spell_parameters(self._hint)

    def place_at(self, where: str | None) -> None:
        """Name the file or array, unless code that was nearer to the fault has named one."""
        if not self._where:
            self._where = where

    def worded(self, spell: Callable[[str], str]) -> tuple[str, str | None]:
        """The message and the hint, with each parameter spelt this way."""
        message = f"{self._where}: {self._cause}" if self._where else self._cause
        hint = None if self._hint is None else spell_parameters(self._hint, spell)
        return spell_parameters(message, spell), hint

    def __str__(self) -> str:
        message, _ = self.worded(str)
        return message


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
    """How to get any one of these extras into this Python."""
    import shlex
    import sys
    from importlib.util import find_spec

    python = shlex.quote(sys.executable)
    has_pip = find_spec("pip") is not None  # The environments that uv makes have none.
    install = f"{python} -m pip install" if has_pip else f"uv pip install --python {python}"
    commands = [f"{install} {shlex.quote(EXTRAS[extra])}" for extra in extras]
    return "run " + "\nor ".join(commands)


@contextmanager
def error_context(where: str | None) -> Iterator[None]:
    """Name `where` in errors that name nothing yet, and translate the system's errors."""
    try:
        yield
    except PrecondError as error:
        error.place_at(where)
        raise
    except BrokenPipeError:  # No fault: the reader has seen enough, as `head` does.
        raise
    except OSError as error:
        kind = ResourceError if error.errno in _EXHAUSTED else InputError
        cause = error.strerror or str(error)
        raise kind(cause[:1].lower() + cause[1:], where=where) from error
    except MemoryError as error:
        raise ResourceError("out of memory", where=where, hint="lower --max-memory") from error
