"""Whether the CPU's work goes to NumPy or to the compiled kernels.

The two differ in the last bits of float64. So the choice rests on shapes and sizes, never on a
clock, and a rerun makes the same one.
"""

import os
from functools import cache
from importlib.util import find_spec

from precond_cli.backends.cpu import CPU, Cpu
from precond_cli.errors import InputError, ResourceError, install_hint

LOAD_SECONDS = 0.3  # To import Numba and load kernels from its cache.
COMPILE_SECONDS = 3.0  # If it can keep no cache.
SPEED_UP = 2.2
KERNEL_BYTES = 128 << 20  # Numba and LLVM.
LEAST_MEMORY = 4 * KERNEL_BYTES  # Under a lower limit, the memory is better spent on R.


def seconds_saved(N: int, D: int) -> float:
    """By the kernels, on one matrix and one core. Fitted to the benchmark's stacks."""
    n = min(N, D, 512)
    return 0.0 if n <= 8 else 4e-7 * min(n - 8, 20) + 3.5e-9 * N * D + 4.5e-11 * n**3


def has_kernels() -> bool:
    return _wish() != "numpy" and _is_installed()


@cache
def _is_installed() -> bool:
    return find_spec("numba") is not None


def lacks_kernels() -> bool:
    return _wish() == "auto" and not has_kernels()


def _wish() -> str:
    wish = os.environ.get("PRECOND_KERNELS") or "auto"
    if wish not in ("auto", "compiled", "numpy"):
        raise InputError(f"PRECOND_KERNELS must be auto, compiled or numpy, not {wish!r}")
    return wish


def cpu_for(saving: float) -> Cpu:
    """The back end for work on which the kernels would save this many seconds."""
    if _wish() == "compiled":
        if (loaded := _load()) is None:
            raise ResourceError("the compiled kernels need Numba", hint=install_hint("fast"))
        return loaded[0]
    loaded = _load() if saving > LOAD_SECONDS and has_kernels() else None
    return loaded[0] if loaded and saving > loaded[1] else CPU


@cache
def _load() -> tuple[Cpu, float] | None:
    """With what it costs to start. Numba refuses a NumPy that is newer than itself."""
    try:
        from precond_cli.backends.compiled.backend import COMPILED_CPU
        from precond_cli.backends.compiled.loading import can_cache
    except ImportError:
        return None
    return COMPILED_CPU, LOAD_SECONDS if can_cache() else COMPILE_SECONDS
