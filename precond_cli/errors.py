"""The failures that a user can act on, each with its exit code."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

_EXHAUSTED = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EMFILE, errno.EIO}


class ExitCode(IntEnum):
    DONE = 0
    CHECK_FAILED = 1
    BAD_INPUT = 2
    BREAKDOWN = 3
    ENVIRONMENT = 4
    BUG = 70
    CLOSED_PIPE = 141


class PrecondError(Exception):
    """A cause, with the file or array that it concerns and a hint at the fix."""

    exit_code: ExitCode

    def __init__(self, cause: str, *, where: str | None = None, hint: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.where, self.hint = cause, where, hint

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}" if self.where else self.cause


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


def install_hint(*extras: str) -> str:
    """How to get any one of these extras."""
    return "in the source folder, run pip install " + " or ".join(f'".[{e}]"' for e in extras)


@contextmanager
def error_context(where: str | None) -> Iterator[None]:
    """Name `where` in errors that name nothing yet, and translate the system's errors."""
    try:
        yield
    except PrecondError as error:
        error.where = error.where or where
        raise
    except BrokenPipeError:
        raise
    except OSError as error:
        kind = ResourceError if error.errno in _EXHAUSTED else InputError
        cause = error.strerror or str(error)
        raise kind(cause[:1].lower() + cause[1:], where=where) from error
    except MemoryError as error:
        raise ResourceError("out of memory", where=where, hint="lower --max-memory") from error
