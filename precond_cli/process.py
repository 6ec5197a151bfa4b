"""What affects the whole process. The library uses only `uninterrupted` and `exit_hooks`."""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

_IMPORT_SECONDS = 0.2
_PATIENCE_SECONDS = 10  # For a thread in `uninterrupted`, whose file server may be down.

# Run just before the process ends, perhaps from a signal handler, which must not import.
exit_hooks: list[Callable[[], None]] = []

# These take no lock, since a signal handler can interrupt its holder.
_busy_threads: set[int] = set()
_postponed_exits: dict[int, int] = {}  # The exit code, by the thread that the handler ran in.
_is_leaving = False


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A few quick steps, in any thread, that the process does not `leave` in the middle of."""
    thread = threading.get_ident()
    _busy_threads.add(thread)
    if _is_leaving:  # It is too late to begin, so this thread only waits for the end.
        _busy_threads.discard(thread)
        threading.Event().wait()
    try:
        yield
    finally:
        _busy_threads.discard(thread)
        if thread in _postponed_exits:
            leave(_postponed_exits[thread])


def leave_soon(code: int) -> None:
    """For a signal handler, which cannot wait for the steps that it has interrupted itself."""
    thread = threading.get_ident()
    if thread in _busy_threads:
        _postponed_exits[thread] = code
    else:
        leave(code)


def leave(code: int) -> NoReturn:
    """Exit without joining threads, which may be blocked on a pipe or deep in BLAS."""
    global _is_leaving
    _is_leaving = True
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _busy_threads and time.monotonic() < deadline:
        time.sleep(0.001)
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
