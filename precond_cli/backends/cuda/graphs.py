"""CUDA graphs. For one small matrix, Python takes longer to queue the kernels than they run."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from weakref import WeakSet

import cupy

from precond_cli.backends.base import Array

Work = Callable[[Array], dict[str, Array]]

LARGEST_INPUT = 1 << 22  # Values. A recording keeps about 40 bytes for each.
MOST_RECORDINGS = 8
CALLS_BEFORE_RECORDING = 2
MOST_KEYS_COUNTED = 4096


class _Recording:
    def __init__(self, work: Work, example: Array) -> None:
        self._input = cupy.empty(example.shape, example.dtype)
        # The graph goes on using what was freed while it was recorded, so nothing else may get it.
        self._pool = cupy.cuda.MemoryPool()
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream, cupy.cuda.using_allocator(self._pool.malloc):
            stream.begin_capture()
            try:
                self._outputs = work(self._input)
            finally:
                self._graph = stream.end_capture()
        self._stream = stream  # The pool files its free memory under this stream.

    def __call__(self, R: Array) -> dict[str, Array]:
        self._input[...] = R
        self._graph.launch(cupy.cuda.get_current_stream())
        copies = {name: output.copy() for name, output in self._outputs.items()}
        cupy.cuda.get_current_stream().synchronize()  # The next caller may use another stream.
        return copies


class _Thread(threading.local):
    """A graph uses its thread's cuBLAS handle, so it goes when the thread does."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, int] = {}
        self.recorded: dict[Hashable, _Recording | None] = {}  # None if recording failed.


class Recordings:
    """Graphs of work that recurs, as in a training loop. The first few are kept, and no more."""

    def __init__(self) -> None:
        self._own = _Thread()
        self._alive: WeakSet[_Recording] = WeakSet()
        self._lock = threading.Lock()

    def run(self, key: Hashable, work: Work, R: Array) -> dict[str, Array]:
        key = key, R.shape, R.dtype
        recorded = self._own.recorded
        with self._lock:
            if key not in recorded and self._is_worth_recording(key, R):
                recorded[key] = None
                with suppress(RuntimeError, MemoryError):  # A fault of the work itself shows below.
                    recorded[key] = recording = _Recording(work, R)
                    self._alive.add(recording)
        replay = recorded.get(key)
        return work(R) if replay is None else replay(R)

    def _is_worth_recording(self, key: Hashable, R: Array) -> bool:
        """The first calls run unrecorded, since they may have to make kernels and handles."""
        if R.size > LARGEST_INPUT or len(self._alive) >= MOST_RECORDINGS:
            return False
        calls = self._own.calls
        if len(calls) > MOST_KEYS_COUNTED:
            calls.clear()
        calls[key] = calls.get(key, 0) + 1
        return calls[key] > CALLS_BEFORE_RECORDING
