"""Which device does the work. CuPy is imported only once a GPU is known to be worth starting."""

import ctypes
import os
import re
import threading
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from precond_cli.backends.base import Backend, T
from precond_cli.backends.cpu import CPU
from precond_cli.backends.host import SPEED_UP, has_kernels
from precond_cli.errors import GpuError, InputError, Notice, NoticeKind, Notify, install_hint

if TYPE_CHECKING:
    from precond_cli.backends.cuda.gpu import Gpu

# Fitted to whole commands on an H100 with 16 cores.
GPU_START_SECONDS = 0.6
GPU_CALL_SECONDS = 0.002  # The launches and transfers of one block, however small.
CPU_FLOPS_PER_THREAD = 2e10  # With NumPy alone.
FILE_BYTES_PER_SECOND = 6e9
TRANSFER_BYTES_PER_SECOND = 2e10  # To or from a GPU, over PCIe 4.
SINGLE_SPEED_UP = 1.7  # On the CPU.

_opening = threading.Lock()


class Devices:
    """The devices that `--device` allows, over the whole of a run."""

    def __init__(self, request: str, threads: int, notify: Notify) -> None:
        match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", request)
        if not match:
            raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {request!r}")
        self._cpu_flops = CPU_FLOPS_PER_THREAD * threads * (SPEED_UP if has_kernels() else 1)
        self._notify = notify
        self._required = open_gpu(int(match[1] or 0)) if request.startswith("cuda") else None
        self._may_choose_gpu = request == "auto"
        self._seconds_so_far = 0.0

    def pick(
        self,
        flops: float,
        stored_bytes: int = 0,
        *,
        times: float = 1,
        is_single: bool = False,
    ) -> Backend:
        """The device for work of this size, in a run that seems to hold it so many times."""
        if self._required:
            return self._required
        on_cpu = flops / (self._cpu_flops * (SINGLE_SPEED_UP if is_single else 1))
        # Reading and writing go on meanwhile, so a GPU saves only the time beyond theirs.
        seconds = max(0, on_cpu - stored_bytes / FILE_BYTES_PER_SECOND)
        # Counting past work too lets a long stream of unknown length move to the GPU.
        self._seconds_so_far += seconds
        repays_start = max(self._seconds_so_far, seconds * times) > GPU_START_SECONDS
        if not (self._may_choose_gpu and repays_start and seconds > GPU_CALL_SECONDS):
            return CPU
        self._seconds_so_far += GPU_START_SECONDS  # Once started, it stays worth using.
        if not _driver():
            return CPU
        try:
            gpu = open_gpu(0)
        except GpuError as error:
            self._give_up(error)
            return CPU
        on_gpu = GPU_CALL_SECONDS + flops / gpu.flops(is_single=is_single)
        on_gpu += 2 * stored_bytes / TRANSFER_BYTES_PER_SECOND
        return gpu if on_gpu < on_cpu else CPU

    def with_cpu_fallback(self, backend: Backend, work: Callable[[Backend], T]) -> T:
        """Do the work on `be`, or on the CPU if `auto` chose a GPU that fails."""
        if backend.is_host or self._required:
            return work(backend)
        if self._may_choose_gpu:
            try:
                return work(backend)
            except GpuError as error:
                self._give_up(error)
        return work(CPU)

    def _give_up(self, error: GpuError) -> None:
        with _opening:
            was_allowed, self._may_choose_gpu = self._may_choose_gpu, False
        if was_allowed:
            self._notify(Notice(NoticeKind.DEVICE, f"using the CPU: {error.cause}"))


def open_gpu(index: int) -> "Gpu":
    with _opening:
        return _open_gpu(index)


@cache
def _driver() -> ctypes.CDLL | None:
    # Without a driver CuPy still imports, slowly, and then blames the driver's version.
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@cache
def _open_gpu(index: int) -> "Gpu":
    driver = _driver()
    if not driver:
        raise GpuError("no NVIDIA driver was found")
    if not find_spec("cupy"):
        raise GpuError("CuPy is not installed", hint=install_hint("cuda13", "cuda12"))
    _keep_kernel_cache_usable()
    visible = ctypes.c_int(0)
    starter = threading.Thread(target=_start_context, args=(driver, index, visible))
    starter.start()  # The context and the import each take about as long, so they overlap.
    try:
        from precond_cli.backends.cuda.gpu import Gpu

        starter.join()
        if index >= visible.value:
            raise GpuError(
                f"there is no cuda:{index}; visible GPUs: {visible.value}",
                hint="check nvidia-smi and CUDA_VISIBLE_DEVICES",
            )
        gpu = Gpu(index)
        gpu.run(lambda: _try_out(gpu))
    except GpuError:
        raise
    except (ImportError, OSError, RuntimeError) as error:  # A CUDA library is missing or too old.
        raise GpuError(f"CuPy cannot start: {' '.join(str(error).split())}") from error
    return gpu


def _start_context(driver: ctypes.CDLL, index: int, visible: ctypes.c_int) -> None:
    if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(visible)) == 0:
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), index)


def _try_out(gpu: Backend) -> None:
    """Use NVRTC and cuBLAS once, because a device can be there while they are missing."""
    import numpy as np

    ones = gpu.convert(gpu.to_device(np.ones((1, 2, 2), np.float32)), np.float64)
    gpu.to_host(gpu.matmul(ones, ones))


def _keep_kernel_cache_usable() -> None:
    """CuPy fails if it cannot write its cache, as under the read-only home of a cluster node."""
    folder = os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
    try:
        os.makedirs(folder, exist_ok=True)
        writable = os.access(folder, os.W_OK)
    except OSError:
        writable = False
    if not writable:
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
        os.environ["CUPY_CACHE_DIR"] = "/"  # CuPy's import creates this folder even so.
