"""The Python interface: arrays in memory, computed on the device that holds them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from warnings import warn

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array, Backend, block_length
from precond_cli.backends.choice import open_gpu
from precond_cli.backends.cpu import CPU
from precond_cli.backends.host import LOAD_SECONDS, cpu_for, seconds_saved
from precond_cli.backends.threads import default_threads, free_threads, ordered_map
from precond_cli.errors import InputError, NoticeKind, PrecondWarning, error_context, spelled
from precond_cli.fisher.diagnostics import Diagnostics, Notices, warnings_about
from precond_cli.fisher.masks import flags_for_rows, real_flags
from precond_cli.fisher.method import Method
from precond_cli.fisher.panels import stream
from precond_cli.fisher.solve import solve
from precond_cli.fisher.stack import Stack, is_faster_in_panels, shortest_useful_panel

if TYPE_CHECKING:
    from precond_cli.fisher.verify.explain import Explanation

T = TypeVar("T")

GPU_BLOCK_BYTES = 2 << 30
CALLS_OF_A_LOOP = 100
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
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)  # For `verify`.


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
    explanation: "Explanation | None"  # Of the worst matrix.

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
    mask: Any = None,
) -> Preconditioned:
    """Precondition each row of R, a matrix or a stack, by the other rows of its matrix.

    λ is `alpha` · trace(RᵀR)/(N·D), with `alpha` 0.1 by default, or else the fixed `lam`.
    Rows where `mask` is 0 are padding: they do not count, may hold NaN, and their P is 0.
    P is float64 if R is, and otherwise float32. A GPU array gives CuPy arrays on the same device.
    """
    method = Method(alpha, lam, rescale, per_row_lambda, precision, eigs)
    backend, R = _adopt(R, "R")
    backend = _faster_cpu(R.shape) if backend.is_host else backend
    dtype, leading = _result_dtype(R), R.shape[:-2]
    count, notices = math.prod(leading), []
    out = np.empty((count, *R.shape[-2:]), dtype) if backend.is_host else None
    joined: list[Array] = []

    def work(stack: Stack, part: slice) -> tuple[list[Array], Notices]:
        if out is None:
            P, found = solve(stack, method, dtype, may_recur=True)
        else:
            P, found = None, _solve_on_host(stack, method, out[part])
        arrays = [a for a in (P, *found[:4], found.eigenvalues) if a is not None]
        return arrays, warnings_about(stack, found.row_squares, method)

    with backend.active():
        real = _real_rows(mask, R)
        for part, (arrays, more) in _in_blocks(backend, R, real, work):
            notices += [(part.start + i, notice) for i, notice in more]
            if part == slice(0, count):
                joined = arrays
                continue
            joined = joined or [backend.xp.empty((count, *a.shape[1:]), a.dtype) for a in arrays]
            for whole, array in zip(joined, arrays, strict=True):
                whole[part] = array
        joined = joined if out is None else [out, *joined]
        P, gamma, beta, lams, scale, *rest = (a.reshape(leading + a.shape[1:])[()] for a in joined)
    _warn_caller(notices, leading)
    settings = {"method": method, "real": None if real is None else real.ravel()}
    return Preconditioned(P, gamma, beta, lams, scale, rest[0] if rest else None, settings)


def _solve_on_host(R: Stack, method: Method, P: NDArray[Any]) -> Diagnostics:
    def write(panel: NDArray[Any], row: int, column: int) -> None:
        P[0, row : row + panel.shape[0], column : column + panel.shape[1]] = panel

    return solve(R, method, P.dtype, P)[1] if R.is_whole else stream(R, method, P.dtype, write)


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
    mask: Any = None,
) -> Verification:
    """Check every row of P against the definition. Without P, check what `precondition` gives.

    A result of `precondition` brings its own settings, and arguments that are given replace them.
    """
    from precond_cli.fisher.verify.comparison import Tolerance
    from precond_cli.fisher.verify.explain import explain
    from precond_cli.fisher.verify.judge import judge
    from precond_cli.formats.storage.arrays import element_of

    settings = Method(alpha, lam, rescale, per_row_lambda)
    if isinstance(P, Preconditioned):
        own, mask = (
            P.settings.get("method", settings),
            P.settings.get("real") if mask is None else mask,
        )
        alpha, lam = (own.alpha, own.lam) if alpha is None and lam is None else (alpha, lam)
        settings = Method(alpha, lam, rescale or own.rescale, per_row_lambda or own.per_row_lambda)
        P = P.P
    backend, R = _adopt(R, "R")
    backend = _faster_cpu(R.shape) if backend.is_host else backend
    dtype = _result_dtype(R)
    if P is not None:
        home, P = _adopt(P, "P")
        if P.shape != R.shape:
            raise InputError(f"P has shape {P.shape}, but R has shape {R.shape}")
        with backend.active():
            P = backend.to_device(P if home.name == backend.name else home.to_host(P))
            P = P.reshape(-1, *R.shape[-2:])
        dtype = P.dtype
    stored = element_of(dtype)
    tolerance = Tolerance(method, rtol, stored.rounding, stored.step)

    def work(stack: Stack, part: slice) -> tuple[NDArray[Any], NDArray[Any], Notices]:
        given = None if P is None else _stack_of(backend, P[part])
        checks = judge(stack, given, settings, tolerance, own_dtype=dtype)
        notices = [(part.start + i, notice) for i, notice in checks.warnings]
        return checks.errors, checks.failed, notices

    with backend.active():
        real = _real_rows(mask, R)
        blocks = [found for _, found in _in_blocks(backend, R, real, work)]
        errors, failed = (np.concatenate([block[k] for block in blocks]) for k in (0, 1))
        i, row = divmod(int(errors.argmax()), R.shape[-2])
        matrix, why = tuple(int(at) for at in np.unravel_index(i, R.shape[:-2])), None
        if P is not None and failed[i].any():
            rows = None if real is None else real[i]
            why = explain(backend, R[matrix], P[i], rows, settings, tolerance)
    _warn_caller([notice for block in blocks for notice in block[2]], R.shape[:-2])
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


def _adopt(array: Any, name: str, min_dims: int = 2) -> tuple[Backend, Array]:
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
    if not np.can_cast(array.dtype, np.longdouble) or array.ndim < min_dims or array.size == 0:
        raise InputError(
            f"{name} must be a real {'matrix or stack' if min_dims > 1 else 'array'} "
            "with no empty axis, "
            f"not {array.dtype} of shape {array.shape}"
        )
    return backend, array


def _result_dtype(R: Array) -> np.dtype[Any]:
    return np.dtype(np.float64 if R.dtype.kind == "f" and R.itemsize >= 8 else np.float32)


def _real_rows(mask: Any, R: Array) -> NDArray[np.bool_] | None:
    """Of shape (B, N), on the host."""
    if mask is None:
        return None
    home, mask = _adopt(mask, "mask", min_dims=1)
    with home.active(), error_context("mask"):
        return flags_for_rows(real_flags(home.to_host(mask)), R.shape[:-1]).reshape(-1, R.shape[-2])


def _warn_caller(notices: Notices, leading: tuple[int, ...]) -> None:
    """One warning for each kind, from the frame that called this module."""
    by_kind: dict[NoticeKind, Notices] = {}
    for i, notice in notices:
        by_kind.setdefault(notice.kind, []).append((i, notice))
    for kind, ((i, notice), *others) in by_kind.items():
        place = f" (in {_place(leading, 0, i)}{f' and {len(others):,} more' * bool(others)})"
        warning = PrecondWarning(spelled(notice.text) + place * bool(leading))
        warning.kind = kind
        warn(warning, stacklevel=3)


class _History:
    """The calls so far, by which a program's later ones may get the compiled kernels."""

    calls, saved = 0, 0.0


def _faster_cpu(shape: tuple[int, ...]) -> Backend:
    _History.calls += 1
    _History.saved += math.prod(shape[:-2]) * seconds_saved(*shape[-2:]) / default_threads()
    is_a_loop = _History.calls >= CALLS_OF_A_LOOP
    return cpu_for(max(_History.saved, 2 * LOAD_SECONDS * is_a_loop))


def _in_blocks(
    backend: Backend, R: Array, real: NDArray[np.bool_] | None, work: Callable[[Stack, slice], T]
) -> Iterator[tuple[slice, T]]:
    """Blocks that suit the CPU's caches and threads, or that bound a GPU's temporary memory."""
    leading, (N, D) = R.shape[:-2], R.shape[-2:]
    stack = R.reshape(-1, N, D)
    block_bytes = backend.block_bytes if backend.is_host else GPU_BLOCK_BYTES
    length = block_length(block_bytes, N * D + backend.overhead_values)
    parts = [slice(at, min(at + length, len(stack))) for at in range(0, len(stack), length)]

    def one(part: slice) -> tuple[slice, T]:
        with backend.active():
            values, flags = stack[part], None if real is None else real[part]
            if flags is not None:  # Not a product, because padding may hold NaN.
                values = backend.xp.where(backend.to_device(flags)[..., None], values, False)
            locate = partial(_place, leading, part.start)
            return part, work(_stack_of(backend, values, real=flags, locate=locate), part)

    is_shared = backend.is_host and len(parts) >= max(2, default_threads())
    return ordered_map(one, parts, default_threads() if is_shared else 0)


def _stack_of(backend: Backend, values: Array, **facts: Any) -> Stack:
    short, long = sorted(values.shape[1:])
    if backend.is_host and is_faster_in_panels(short, long):
        length = max(block_length(backend.block_bytes, short), shortest_useful_panel(short))
        threads = free_threads()
        facts |= {"panel_length": length, "workers": threads * (threads > 1)}
    return Stack.of(backend, values, **facts)


def _place(leading: tuple[int, ...], first: int, i: int, *within: int | None) -> str:
    at = (*np.unravel_index(first + i, leading), *within)
    return f"R{[int(index) for index in at if index is not None] or ''}"
