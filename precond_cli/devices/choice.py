"""Which back end does the work: a GPU, the compiled kernels, or NumPy.

The back ends differ in the last bits of float64. So the choice rests on shapes and sizes, never on
a clock, and a rerun makes the same one. CuPy and llvmlite are imported only for work that repays
them.
"""

import math
import os
import re
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from precond_cli.backends.base import Backend, T
from precond_cli.backends.compiled.catalogue import LARGEST_SIDE
from precond_cli.backends.cpu import CPU, Cpu
from precond_cli.devices.opening import has_driver, open_gpu
from precond_cli.errors import (
    GpuError,
    InputError,
    Notice,
    NoticeKind,
    Notify,
    ResourceError,
    install_hint,
)

if TYPE_CHECKING:
    from precond_cli.devices.kernels import Kernels

# Fitted to whole commands on an H100 with 16 cores.
GPU_START_SECONDS = 0.6
GPU_CALL_SECONDS = 0.002  # The launches and transfers of one block, however small.
CPU_FLOPS_PER_THREAD = 2e10  # With NumPy alone.
FILE_BYTES_PER_SECOND = 6e9
TRANSFER_BYTES_PER_SECOND = 2e10  # To or from a GPU, over PCIe 4.
SINGLE_SPEED_UP = 1.7  # On the CPU.
KERNELS_SPEED_UP = 2.2

LOAD_SECONDS = 0.03  # To load the kernels from their cache.
WORTH_MENTIONING_SECONDS = 2.0
COMPILE_SECONDS = 15.0
LEAST_SPARE_MEMORY = 256 << 20  # With less, what the kernels take is better spent on R.


@lru_cache(maxsize=256)
def seconds_saved(N: int, D: int) -> float:
    """By the kernels, on one matrix and one core. Fitted to the benchmark's stacks."""
    n = min(N, D)
    if not 3 <= n <= LARGEST_SIDE:
        return 0.0
    return 4e-7 * min(n, 20) + 3.5e-9 * N * D + 4.5e-11 * min(n, 512) ** 3


def _log(notice: Notice) -> None:
    """Unlike a warning, this cannot become an exception in the caller's program."""
    import logging

    logging.getLogger("precond_cli").warning("precond: %s", notice.text)


def cpu_for(saving: float, notify: Notify | None = None) -> Cpu:
    """The back end for work on which the kernels would save this many seconds.

    If they are not compiled yet, only work that repays the wait waits for them. A command gives
    `notify`. A program that calls the library hears only of the compiler, through `logging`.
    """
    wish = _wish()
    if wish == "numpy" or (wish == "auto" and saving < LOAD_SECONDS):
        return CPU
    kernels = _kernels()
    if kernels is None:
        if wish == "compiled":
            raise ResourceError(
                "the compiled kernels need a working Numba", hint=install_hint("fast")
            )
        if notify and saving > WORTH_MENTIONING_SECONDS and not _has_numba():
            text = f"with Numba this job would be about twice as fast: {install_hint('fast')}"
            notify(Notice(NoticeKind.SLOW, text))
        return CPU
    if wish == "compiled":
        return kernels.required(notify or _log)
    return kernels.if_ready(notify or _log, may_wait=saving > COMPILE_SECONDS) or CPU


def _wish() -> str:
    wish = os.environ.get("PRECOND_KERNELS") or "auto"
    if wish not in ("auto", "compiled", "numpy"):
        raise InputError(f"PRECOND_KERNELS must be auto, compiled or numpy, not {wish!r}")
    return wish


@cache
def _has_numba() -> bool:
    return find_spec("numba") is not None and find_spec("llvmlite") is not None


@cache
def _kernels() -> "Kernels | None":
    if not _has_numba():
        return None
    try:
        from precond_cli.devices.kernels import Kernels

        return Kernels()
    except (ImportError, OSError):  # LLVM does not load, or the system allows no generated code.
        return None


class Devices:
    """The devices that `--device` allows, over the whole of a run."""

    def __init__(self, request: str, threads: int, notify: Notify) -> None:
        match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", request)
        if not match:
            raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {request!r}")
        self._cpu_flops = CPU_FLOPS_PER_THREAD * threads
        if _wish() != "numpy" and _has_numba():
            self._cpu_flops *= KERNELS_SPEED_UP
        self._notify = notify
        self._required = open_gpu(int(match[1] or 0)) if request.startswith("cuda") else None
        self._may_choose_gpu = request == "auto"
        self._seconds_so_far = 0.0
        self._giving_up = threading.Lock()

    def pick(
        self,
        flops: float,
        stored_bytes: int = 0,
        *,
        times: float = 1,
        is_single: bool = False,
        kernels_saving: float = 0,
        spare_memory: float = math.inf,
    ) -> Backend:
        """For work of this size, in a run that seems to hold it so many times.

        `kernels_saving` is for the whole run, and `spare_memory` is beyond the work's least need.
        """
        if gpu := self._gpu_for(flops, stored_bytes, times=times, is_single=is_single):
            return gpu
        if spare_memory < LEAST_SPARE_MEMORY:
            kernels_saving = 0
        return cpu_for(kernels_saving, self._notify)

    def _gpu_for(
        self, flops: float, stored_bytes: int, *, times: float, is_single: bool
    ) -> Backend | None:
        if self._required:
            return self._required
        cpu_flops = self._cpu_flops * SINGLE_SPEED_UP if is_single else self._cpu_flops
        on_cpu = flops / cpu_flops
        # Reading and writing go on meanwhile, so a GPU saves only the time beyond theirs.
        seconds = max(0, on_cpu - stored_bytes / FILE_BYTES_PER_SECOND)
        # Counting past work too lets a long stream of unknown length move to the GPU.
        self._seconds_so_far += seconds
        repays_start = max(self._seconds_so_far, seconds * times) > GPU_START_SECONDS
        if not (self._may_choose_gpu and repays_start and seconds > GPU_CALL_SECONDS):
            return None
        self._seconds_so_far += GPU_START_SECONDS  # Once started, it stays worth using.
        if not has_driver():
            return None
        try:
            gpu = open_gpu(0)
        except GpuError as error:
            self._give_up(error)
            return None
        on_gpu = GPU_CALL_SECONDS + flops / gpu.flops(is_single=is_single)
        on_gpu += 2 * stored_bytes / TRANSFER_BYTES_PER_SECOND
        return gpu if on_gpu < on_cpu else None

    def with_cpu_fallback(self, backend: Backend, work: Callable[[Backend], T]) -> T:
        """Do the work on `backend`, or on the CPU if `auto` chose a GPU that fails."""
        if backend.is_host or self._required:
            return work(backend)
        if self._may_choose_gpu:
            try:
                return work(backend)
            except GpuError as error:
                self._give_up(error)
        return work(CPU)

    def _give_up(self, error: GpuError) -> None:
        with self._giving_up:
            was_allowed = self._may_choose_gpu
            self._may_choose_gpu = False
        if was_allowed:
            self._notify(Notice(NoticeKind.DEVICE, f"using the CPU: {error.cause}"))
