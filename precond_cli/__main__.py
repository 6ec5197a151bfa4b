"""The process: signals, and exceptions to exit codes."""

import io
import os
import signal
import sys
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from precond_cli import process
from precond_cli.cli.reports import report
from precond_cli.errors import ExitCode, PrecondError, error_context


def _on_signal(number: int, _: FrameType | None) -> None:
    report.restore_cursor()
    process.leave_soon(128 + number)


def _run() -> int:
    process.start_quickly()
    process.keep_freed_memory()
    from precond_cli.cli import app

    try:
        with error_context(None):
            code = app.run(sys.argv[1:])
            sys.stdout.flush()
    except PrecondError as error:
        report.error(error)
        return error.exit_code
    return code


def _occupy_closed_streams() -> None:
    """Fill closed descriptors 0 to 2, or the first file opened would become stdout or stderr."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            os.open(os.devnull, os.O_RDONLY)
    sys.stdout = sys.stdout or io.StringIO()
    sys.stderr = sys.stderr or io.StringIO()


def main() -> NoReturn:
    _occupy_closed_streams()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, a hang-up stays ignored.
            signal.signal(number, _on_signal)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Reports have Greek letters.
    try:
        code = _run()
    except BrokenPipeError:
        code = ExitCode.CLOSED_PIPE
    except Exception:
        sys.excepthook(*sys.exc_info())
        print("precond: this is a bug; please report it with the lines above", file=sys.stderr)
        code = ExitCode.BUG
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    process.leave(code)


if __name__ == "__main__":
    main()
