"""A GPU's trial, on two tiny matrices whose results the CPU knows.

A device can be there while NVRTC or cuBLAS is missing, and a driver, a compiler or a new
architecture can get a kernel wrong. Either shows here, before any of the user's data is touched.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Backend
from precond_cli.backends.cpu import CPU
from precond_cli.errors import GpuError
from precond_cli.fisher.method import Method
from precond_cli.fisher.solve import attempt
from precond_cli.fisher.stack import Stack

# One is wide and one is tall. Odd sides reach the kernels' edges, and a short side over 8 makes
# the warps of the inverse depend on each other.
SHAPES = ((11, 37), (37, 11))
# Of an array's largest value. The two devices may round a float32 in opposite directions.
TOLERANCES = {"P": 1e-6, "γ": 1e-10, "β": 1e-10}


def require_agreement_with_cpu(gpu: Backend) -> None:
    for rows, columns in SHAPES:
        R = _scattered_values(rows, columns)
        expected = CPU.run(partial(_results, CPU, R))
        found = gpu.run(partial(_results, gpu, R))
        for name, tolerance in TOLERANCES.items():
            error = abs(found[name] - expected[name]).max() / abs(expected[name]).max()
            if error <= tolerance:
                continue
            fault = f"is off by {error:.1e}" if np.isfinite(error) else "is not finite"
            raise GpuError(
                f"{gpu.name} disagrees with the CPU: its {name} for a {rows}×{columns} "
                f"test matrix {fault}",
                hint="use the CPU, and check the driver and the installation of CuPy",
            )


def _scattered_values(rows: int, columns: int) -> NDArray[np.float32]:
    """A stack of one well-conditioned matrix. Importing numpy.random would outlast the check."""
    values = np.sin(np.arange(1, rows * columns + 1) ** 2)
    return values.astype(np.float32).reshape(1, rows, columns)


def _results(backend: Backend, R: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
    """Through `attempt`, because `solve` would repair a wrong row and so hide the fault."""
    tried = attempt(Stack.of(backend, R), Method(), R.dtype)
    results = {"P": tried.P, "γ": tried.diagnostics.gamma, "β": tried.diagnostics.beta}
    return {name: backend.to_host(array) for name, array in results.items()}
