"""What affects the whole process. Only the command calls these functions, never the library."""

import gc
import os
import threading
from collections.abc import Callable
from typing import NoReturn

_IMPORT_SECONDS = 0.2

# Run just before the process ends, perhaps from a signal handler, which must not import.
exit_hooks: list[Callable[[], None]] = []


def leave(code: int) -> NoReturn:
    """Exit without waiting for threads, which may be blocked on a pipe or deep in BLAS."""
    for hook in exit_hooks:
        hook()
    os._exit(code)


def keep_freed_memory() -> None:
    """Once glibc has freed an allocation this large, it keeps smaller ones for reuse.

    Otherwise each block's arrays go back to the kernel and are faulted in again, which takes as
    long as the arithmetic.
    """
    bytes((32 << 20) - (1 << 16))


def start_quickly() -> None:
    """Call this before NumPy is imported."""
    # Imports make no garbage, and searching them for some takes a tenth of a small job's time.
    gc.disable()
    resume = threading.Timer(_IMPORT_SECONDS, gc.enable)
    resume.daemon = True
    resume.start()
    # OpenBLAS's idle threads spin for 2ⁿ cycles. Its default takes cores from our own threads.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
