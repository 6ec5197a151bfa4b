"""CUDA graphs. For one small matrix, Python takes longer to queue the kernels than they run."""

import threading
from collections.abc import Callable, Hashable

import cupy

from precond_cli.backends.base import Array

Work = Callable[[Array], list[Array]]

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

    def __call__(self, R: Array) -> list[Array]:
        self._input[...] = R
        self._graph.launch(cupy.cuda.get_current_stream())
        copies = [output.copy() for output in self._outputs]
        cupy.cuda.get_current_stream().synchronize()  # The next caller may use another stream.
        return copies


class Recordings:
    """Graphs of work that recurs, as in a training loop. The first few are kept, and no more."""

    def __init__(self) -> None:
        self._recorded: dict[Hashable, _Recording] = {}
        self._calls: dict[Hashable, int] = {}
        self._lock = threading.Lock()

    def run(self, key: Hashable, work: Work, R: Array) -> list[Array]:
        key = key, R.shape, R.dtype, threading.get_ident()  # A thread has its own cuBLAS handle.
        with self._lock:
            if key not in self._recorded and self._is_worth_recording(key, R):
                self._recorded[key] = _Recording(work, R)
        return self._recorded.get(key, work)(R)

    def _is_worth_recording(self, key: Hashable, R: Array) -> bool:
        """The first calls run unrecorded, since they may have to make kernels and handles."""
        if R.size > LARGEST_INPUT or len(self._recorded) >= MOST_RECORDINGS:
            return False
        if len(self._calls) > MOST_KEYS_COUNTED:
            self._calls.clear()
        self._calls[key] = self._calls.get(key, 0) + 1
        return self._calls[key] > CALLS_BEFORE_RECORDING
