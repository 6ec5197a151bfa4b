"""Work spread over threads, with results in order and a bound on what is in flight."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, TypeVar

from precond_cli.backends.allocation import allotted_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

# Beyond one per worker: an item being fetched, one waiting, and one being consumed.
EXTRA_IN_FLIGHT = 3

default_threads = cache(allotted_threads)
_changing_limits = threading.Lock()
_limits: list[int] = []  # Those that any threads hold now.
_originals: list[Any] = []  # While there are any: the one limiter that can restore BLAS's own.


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Limit BLAS's pool, which ignores cgroups and Slurm.

    The pool is the whole process's, so the least of the limits that any threads hold applies.
    """
    with _changing_limits:
        _limits.append(count)
        limiter = _blas().limit(limits=min(_limits))
        if not _originals:
            _originals.append(limiter)
    try:
        yield
    finally:
        with _changing_limits:
            _limits.remove(count)
            if _limits:
                _blas().limit(limits=min(_limits))
            else:
                _originals.pop().restore_original_limits()


def free_threads() -> int:
    """As many as BLAS would have: one within an `ordered_map`."""
    return min(_limits or [default_threads()])


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`, on the free threads, for work that makes no use of BLAS."""
    if len(items) < 2:
        return map(work, items)
    threads = free_threads()
    if threads < 2:
        return map(work, items)
    return ordered_map(work, items, threads, uses_blas=False)


def ordered_map(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, *, uses_blas: bool = True
) -> Generator[Result, None, None]:
    """Like `map`, on `workers` threads with one BLAS thread each, or in this thread if 0.

    The items are drawn in a thread of their own, so that a result is delivered as soon as it is
    ready, even while the next item is awaited from a pipe.
    """
    if not workers:
        yield from map(work, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor
    from queue import Empty, Queue

    # The items being fetched and consumed are not in the queue. None marks the end.
    pending: Queue[Future[Result] | BaseException | None] = Queue(workers + EXTRA_IN_FLIGHT - 2)
    pool = ThreadPoolExecutor(workers)

    def feed() -> None:
        try:
            for item in items:
                pending.put(pool.submit(work, item))
            pending.put(None)
        except BaseException as error:
            pending.put(error)

    with blas_threads(1) if uses_blas else nullcontext():
        threading.Thread(target=feed, daemon=True).start()
        try:
            while (head := pending.get()) is not None:
                if isinstance(head, BaseException):
                    raise head
                yield head.result()
        finally:
            pool.shutdown(cancel_futures=True)  # The feeder's next submission now ends it.
            with suppress(Empty):
                while True:
                    pending.get_nowait()
