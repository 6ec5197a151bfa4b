"""The compiled back end, and the starting of its compiler where the cache lacks a kernel."""

import threading

from precond_cli.backends.allocation import allotted_memory
from precond_cli.backends.compiled.backend import CompiledCpu
from precond_cli.backends.compiled.cache import find_cache
from precond_cli.backends.compiled.library import Library
from precond_cli.errors import Notice, NoticeKind, Notify, ResourceError

# The compiler takes about 220 MB beside the job's own, and both count towards a cgroup's limit.
LEAST_MEMORY_TO_COMPILE_MEANWHILE = 1 << 30


class Kernels:
    """One serves the whole process.

    It starts at most one compiler in the background, and at most one that it waits for.
    """

    def __init__(self) -> None:
        cache = find_cache()
        self._backend = CompiledCpu(Library(cache)) if cache else None
        self._lock = threading.Lock()
        self._has_waited = self._has_tried_meanwhile = False

    def required(self, notify: Notify) -> CompiledCpu:
        if self._backend is None:
            cause = "there is no private, writable folder to keep the compiled kernels in"
            raise ResourceError(cause, hint="name one in NUMBA_CACHE_DIR")
        if not self.if_ready(notify, may_wait=True):
            log = self._backend.library.log
            raise ResourceError("the kernels could not be compiled", hint=f"see {log}")
        return self._backend

    def if_ready(self, notify: Notify, *, may_wait: bool) -> CompiledCpu | None:
        if self._backend is None:
            return None
        library = self._backend.library
        if library.is_complete():
            return self._backend
        with self._lock:
            if may_wait and not self._has_waited:
                self._has_waited = self._has_tried_meanwhile = True
                _compile_now(library, notify)
            elif not self._has_tried_meanwhile:
                self._has_tried_meanwhile = True
                _compile_meanwhile(library, notify)
        return self._backend if library.is_complete() else None


def _compile_now(library: Library, notify: Notify) -> None:
    if compiler := library.start_compiler():
        text = "compiling the CPU kernels, which takes about 15 s and is done once"
        notify(Notice(NoticeKind.SLOW, text))
        compiler.wait()


def _compile_meanwhile(library: Library, notify: Notify) -> None:
    if not library.is_compiler_due() or allotted_memory() < LEAST_MEMORY_TO_COMPILE_MEANWHILE:
        return
    if compiler := library.start_compiler():
        text = (
            f"process {compiler.pid} is compiling the CPU kernels for later runs, once; "
            "it takes about 15 s, and may outlast this run"
        )
        notify(Notice(NoticeKind.SLOW, text))
