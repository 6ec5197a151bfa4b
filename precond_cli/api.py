"""The Python interface: arrays in memory, computed on the device that holds them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar
from warnings import warn

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.allocation import allotted_threads
from precond_cli.backends.base import Array, Backend
from precond_cli.backends.choice import open_gpu
from precond_cli.backends.cpu import CPU
from precond_cli.backends.threads import ordered_map
from precond_cli.errors import InputError
from precond_cli.fisher.routine import RoutineSolution, is_routine
from precond_cli.fisher.settings import TRACE_FLOOR, Settings
from precond_cli.fisher.solver import Solution, solve
from precond_cli.fisher.stack import Stack
from precond_cli.fisher.verify.explain import Explanation, explain
from precond_cli.fisher.verify.judge import Tolerance, judge

T = TypeVar("T")

GPU_BLOCK_BYTES = 2 << 30
_DLPACK_CUDA = (2, 13)  # Device memory and managed memory.


@dataclass(frozen=True)
class Preconditioned:
    """For R of shape (…, N, D): `gamma` and `beta` are (…, N), and `lam` and `scale` are (…).

    With `per_row_lambda`, `lam` is (…, N). With `eigs`, `eigenvalues` is (…, min(N, D)).
    """

    P: Array
    gamma: Array
    beta: Array
    lam: Array
    scale: Array
    eigenvalues: Array | None = None


@dataclass(frozen=True)
class Verification:
    """True if P passed. `errors` is on the host, with one value for each row of R."""

    passed: bool
    max_error: float
    worst_row: int
    worst_matrix: tuple[int, ...]
    failed_rows: int
    rtol: float
    method: str
    errors: NDArray[Any]
    explanation: Explanation | None  # Of the worst matrix.

    def __bool__(self) -> bool:
        return self.passed


def precondition(
    R: Any,
    alpha: float | None = None,
    rescale: bool = False,
    *,
    lam: float | None = None,
    per_row_lambda: bool = False,
    precision: str = "double",
    eigs: bool = False,
) -> Preconditioned:
    """Precondition each row of R, a matrix or a stack, by the other rows of its matrix.

    λ is `alpha` · trace(RᵀR)/(N·D), with `alpha` 0.1 by default, or else the fixed `lam`.
    P is float64 if R is, and otherwise float32. A GPU array gives CuPy arrays on the same device.
    """
    settings = Settings(alpha, lam, rescale, per_row_lambda, precision, eigs)
    backend, R = _adopt(R, "R")
    dtype, leading = _result_dtype(R), R.shape[:-2]
    count = math.prod(leading)
    joined: list[Array] = []
    with backend.active():
        for part, arrays in _in_blocks(backend, R, lambda stack, _: _solve(stack, settings, dtype)):
            if part == slice(0, count):
                joined = arrays
                continue
            joined = joined or [backend.xp.empty((count, *a.shape[1:]), a.dtype) for a in arrays]
            for whole, array in zip(joined, arrays, strict=True):
                whole[part] = array
        return Preconditioned(*(a.reshape(leading + a.shape[1:])[()] for a in joined))


def _solve(R: Stack, settings: Settings, dtype: np.dtype[Any]) -> list[Array]:
    """The fields of `Preconditioned` for a block."""

    def fields(solution: Solution) -> list[Array]:
        P = solution.panel(solution.R.whole, dtype)
        found = solution.diagnostics(dtype)
        arrays = P, found.gamma, found.beta, found.lam, found.scale, found.eigenvalues
        return [array for array in arrays if array is not None]

    def queue(values: Array) -> list[Array]:
        solution = RoutineSolution(Stack.of(R.backend, values), settings)
        return [*fields(solution), solution.is_valid]

    if is_routine(R.shape, settings):
        *arrays, is_valid = R.backend.run_recurring(
            settings, queue, R.fetch(slice(None), slice(None))
        )
        if is_valid:
            return arrays
    solution = solve(R, settings)
    if R.shape[1] == 1:
        warn("a single row has no others to precondition it, so P is R", stacklevel=2)
    elif settings.alpha and solution.host_trace.min() < TRACE_FLOOR:
        warn(f"λ is set from the floor {TRACE_FLOOR:g} on trace(RᵀR)", stacklevel=2)
    return fields(solution)


def verify(
    R: Any,
    P: Any = None,
    alpha: float | None = None,
    rescale: bool = False,
    *,
    lam: float | None = None,
    per_row_lambda: bool = False,
    rtol: float | None = None,
    method: str = "certified",
) -> Verification:
    """Check every row of P against the definition. Without P, check what `precondition` gives."""
    settings = Settings(alpha, lam, rescale, per_row_lambda)
    backend, R = _adopt(R, "R")
    dtype = _result_dtype(R)
    if P is not None:
        home, P = _adopt(P.P if isinstance(P, Preconditioned) else P, "P")
        if P.shape != R.shape:
            raise InputError(f"P has shape {P.shape}, but R has shape {R.shape}")
        with backend.active():
            P = backend.to_device(P if home is backend else home.to_host(P)).reshape(
                -1, *R.shape[-2:]
            )
        dtype = P.dtype
    tolerance = Tolerance(method, rtol, float(np.finfo(dtype).eps) / 2 if dtype.kind == "f" else 0)

    def work(stack: Stack, part: slice) -> tuple[NDArray[Any], NDArray[Any]]:
        given = None if P is None else Stack.of(backend, P[part])
        checks = judge(stack, given, settings, tolerance, own_dtype=dtype)
        return checks.errors, checks.failed

    with backend.active():
        blocks = [found for _, found in _in_blocks(backend, R, work)]
        errors, failed = (np.concatenate(arrays) for arrays in zip(*blocks, strict=True))
        i, row = divmod(int(errors.argmax()), R.shape[-2])
        matrix = tuple(int(at) for at in np.unravel_index(i, R.shape[:-2]))
        why = None
        if P is not None and failed.any():
            why = explain(Stack.of(backend, R[matrix][None]), P[i], settings, tolerance.limit)
    return Verification(
        passed=not failed.any(),
        max_error=float(errors[i, row]),
        worst_row=row,
        worst_matrix=matrix,
        failed_rows=int(failed.sum()),
        rtol=tolerance.limit,
        method=method,
        errors=errors.reshape(R.shape[:-1]),
        explanation=why,
    )


def _adopt(array: Any, name: str) -> tuple[Backend, Array]:
    backend: Backend = CPU
    kind, index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (1, 0)
    if kind in _DLPACK_CUDA:
        backend = open_gpu(index)
        with backend.active():
            array = backend.to_device(array)
    elif isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        raise InputError(f"{name} has masked values; leave those rows out")
    else:
        array = np.asarray(array)
    if not np.can_cast(array.dtype, np.longdouble) or array.ndim < 2 or array.size == 0:
        raise InputError(
            f"{name} must be a real matrix or stack with no empty axis, "
            f"not {array.dtype} of shape {array.shape}"
        )
    return backend, array


def _result_dtype(R: Array) -> np.dtype[Any]:
    return np.dtype(np.float64 if R.dtype.kind == "f" and R.itemsize >= 8 else np.float32)


_threads = cache(allotted_threads)


def _in_blocks(
    backend: Backend, R: Array, work: Callable[[Stack, slice], T]
) -> Iterator[tuple[slice, T]]:
    """Blocks that suit the CPU's caches and threads, or that bound a GPU's temporary memory."""
    leading, (N, D) = R.shape[:-2], R.shape[-2:]
    stack = R.reshape(-1, N, D)
    length = max(1, (backend.block_bytes if backend is CPU else GPU_BLOCK_BYTES) // (8 * N * D))
    parts = [slice(at, min(at + length, len(stack))) for at in range(0, len(stack), length)]

    def one(part: slice) -> tuple[slice, T]:
        with backend.active():
            return part, work(
                Stack.of(backend, stack[part], locate=partial(_place, leading, part)), part
            )

    is_shared = backend is CPU and len(parts) >= max(2, _threads())
    return ordered_map(one, parts, _threads() if is_shared else 0)


def _place(leading: tuple[int, ...], part: slice, i: int, *within: int | None) -> str:
    at = (*np.unravel_index(part.start + i, leading), *within)
    return f"R{[int(index) for index in at if index is not None] or ''}"
