"""Starting a GPU. Each is opened once, and is handed out only after it has passed its check."""

import ctypes
import os
import threading
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from precond_cli.devices.self_check import require_agreement_with_cpu
from precond_cli.errors import GpuError, install_hint

if TYPE_CHECKING:
    from precond_cli.backends.cuda.gpu import Gpu

_opening = threading.Lock()


def open_gpu(index: int) -> "Gpu":
    with _opening:
        return _open_gpu(index)


def has_driver() -> bool:
    return _driver() is not None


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
        require_agreement_with_cpu(gpu)
    except GpuError:
        raise
    except (ImportError, OSError, RuntimeError) as error:  # A CUDA library is missing or too old.
        raise GpuError(f"CuPy cannot start: {' '.join(str(error).split())}") from error
    return gpu


def _start_context(driver: ctypes.CDLL, index: int, visible: ctypes.c_int) -> None:
    if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(visible)) == 0:
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), index)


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
