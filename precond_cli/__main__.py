"""The process: signals, and exceptions to exit codes."""

import gc
import io
import os
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from precond_cli.cli import report
from precond_cli.errors import ExitCode, PrecondError, concerning

_IMPORT_SECONDS = 0.2


def _leave(code: int) -> NoReturn:
    """Exit without waiting for threads, which may be blocked on a pipe or deep in BLAS."""
    # Without this module nothing has been written, and a signal handler must not import.
    atomic = sys.modules.get("precond_cli.formats.atomic")
    if discard := getattr(atomic, "discard_unfinished", None):
        discard()
    os._exit(code)


def _on_signal(number: int, _: FrameType | None) -> None:
    report.restore_cursor()
    _leave(128 + number)


def _run() -> int:
    # Imports make no garbage, and searching them for some takes a tenth of a small job's time.
    gc.disable()
    resume = threading.Timer(_IMPORT_SECONDS, gc.enable)
    resume.daemon = True
    resume.start()
    # OpenBLAS's idle threads spin for 2ⁿ cycles. Its default takes cores from our own threads.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    from precond_cli.cli import app

    try:
        with concerning(None):
            code = app.run(sys.argv[1:])
            sys.stdout.flush()
    except PrecondError as error:
        report.error(error)
        return error.exit_code
    return code


def _occupy_closed_streams() -> None:
    """Else the first file opened would become, say, stdout. Arrays sent there still fail."""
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
    _leave(code)


if __name__ == "__main__":
    main()
