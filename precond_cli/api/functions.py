"""The commands, as functions."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.api.arrays import adopt, beside, in_kind_of, real_rows, stored_type
from precond_cli.api.blocks import (
    DECOMPOSING,
    PRECONDITIONING,
    UPDATING,
    VERIFYING,
    CallBlock,
    Found,
    fastest,
    in_blocks,
)
from precond_cli.api.results import Preconditioned, Sweep, Update, Verification
from precond_cli.backends.base import Array
from precond_cli.errors import InputError
from precond_cli.fisher.diagnostics import Diagnostics, warnings_about
from precond_cli.fisher.method import Method, given_over_recorded, require_positive, result_dtype
from precond_cli.fisher.panels import stream
from precond_cli.fisher.solve import solve
from precond_cli.fisher.stack import Stack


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
    P is float64 if R is, and otherwise float32. A tensor gives tensors on its device.
    """
    method = Method(
        alpha=alpha,
        lam=lam,
        rescale=rescale,
        per_row_lambda=per_row_lambda,
        precision=precision,
        eigs=eigs,
    )
    backend, values = adopt(R, "R")
    backend, dtype = fastest(backend, values.shape), result_dtype(values.dtype)
    # On the host, each block writes its part of P in place.
    P = np.empty(values.shape, dtype) if backend.is_host else None

    def work(block: CallBlock) -> Found:
        [stack] = block.stacks
        fields = {}
        if P is None:
            fields["P"], found = solve(stack, method, dtype, may_recur=True)
        else:
            part_of_P = P.reshape(-1, *stack.shape[1:])[block.part]
            found = _solve_on_host(stack, method, part_of_P)
        fields |= {"gamma": found.gamma, "beta": found.beta, "lam": found.lam, "scale": found.scale}
        if found.eigenvalues is not None:
            fields["eigenvalues"] = found.eigenvalues
        return fields, warnings_about(stack, found.row_squares, method)

    with backend.active():
        real = real_rows(mask, values)
        model = DECOMPOSING if method.decomposes else PRECONDITIONING
        fields = in_blocks(backend, model, {"R": values}, real, work)
        if P is not None:
            fields["P"] = P
        fields = _all_in_kind_of(R, fields)
    settings = {"method": method, "real": None if real is None else real.ravel()}
    return Preconditioned(**fields, settings=settings)


def _all_in_kind_of(given: Any, fields: dict[str, Array]) -> dict[str, Any]:
    if isinstance(given, np.ndarray):
        return fields
    return {name: in_kind_of(given, array) for name, array in fields.items()}


def _solve_on_host(R: Stack, method: Method, P: NDArray[Any]) -> Diagnostics:
    def write(panel: NDArray[Any], row: int, column: int) -> None:
        P[0, row : row + panel.shape[0], column : column + panel.shape[1]] = panel

    if not R.is_whole:
        return stream(R, method, P.dtype, write)
    _, found = solve(R, method, P.dtype, out=P)
    return found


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

    arguments: dict[str, Any] = {
        "alpha": alpha,
        "lam": lam,
        "rescale": rescale,
        "per_row_lambda": per_row_lambda,
    }
    settings = Method(**arguments)
    if isinstance(P, Preconditioned):
        own = P.settings.get("method", settings)
        given = {name: value for name, value in arguments.items() if value}
        settings = Method(**given_over_recorded(asdict(own), given))
        if mask is None:
            mask = P.settings.get("real")
        P = P.P
    backend, R = adopt(R, "R")
    backend, dtype = fastest(backend, R.shape), result_dtype(R.dtype)
    if P is not None:
        as_given = P
        P = beside(backend, as_given, "P")
        if P.shape != R.shape:
            raise InputError(f"P has shape {P.shape}, but R has shape {R.shape}")
        with backend.active():
            dtype, P = stored_type(as_given, P), P.reshape(-1, *R.shape[-2:])
    stored = element_of(dtype)
    tolerance = Tolerance(reference=method, rtol=rtol, rounding=stored.rounding, step=stored.step)

    def work(block: CallBlock) -> Found:
        claimed = None if P is None else block.stack_of(P[block.part])
        checks = judge(block.stacks[0], claimed, settings, tolerance, own_dtype=stored.dtype)
        return {"errors": checks.errors, "failed": checks.failed}, checks.warnings

    with backend.active():
        real = real_rows(mask, R)
        found = in_blocks(backend, VERIFYING, {"R": R}, real, work)
        errors = found["errors"].reshape(-1, R.shape[-2])
        failed = found["failed"].reshape(errors.shape)
        i, row = divmod(int(errors.argmax()), R.shape[-2])
        matrix = tuple(int(at) for at in np.unravel_index(i, R.shape[:-2]))
        why = None
        if P is not None and failed[i].any():
            rows = None if real is None else real[i]
            why = explain(backend, R[matrix], P[i], rows, settings, tolerance)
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


def update(
    inputs: Any,
    gradients: Any,
    alpha: float = 0.1,
    *,
    lr: float = 1,
    max_change: float | None = None,
    mask: Any = None,
    bias: bool = True,
) -> Update:
    """A layer's Δ, from its inputs and the derivatives at its outputs, each (…, N, columns).

    Subtract Δ for a loss. Without a `bias`, no ones are appended, and Δ's last column is 0.
    """
    from precond_cli.fisher.update import finished_update, with_ones

    method = Method(alpha, rescale=True)
    require_positive("lr", lr)
    require_positive("max_change", max_change)
    backend, X = adopt(inputs, "inputs")
    backend, G = fastest(backend, X.shape), beside(backend, gradients, "gradients")
    if X.shape[:-1] != G.shape[:-1]:
        cause = f"the inputs have shape {X.shape} and the gradients {G.shape}"
        raise InputError(cause, hint="both need one row per sample, in the same order")
    dtype = np.result_type(result_dtype(X.dtype), result_dtype(G.dtype))

    def work(block: CallBlock) -> Found:
        of_X, of_G = block.stacks
        found, squares = finished_update(
            of_X, of_G, method, lr=float(lr), max_change=max_change, dtype=dtype, has_bias=bias
        )
        notices = warnings_about(of_X, squares.of_inputs, method)
        notices += warnings_about(of_G, squares.of_gradients, method)
        return found._asdict(), notices

    with backend.active():
        arrays = {"inputs": with_ones(backend, X) if bias else X, "gradients": G}
        fields = in_blocks(backend, UPDATING, arrays, real_rows(mask, X), work)
        return Update(**_all_in_kind_of(inputs, fields))


def sweep(R: Any, alphas: Sequence[float], *, mask: Any = None) -> Sweep:
    """What each α does to λ, the conditioning, β and the direction of P, from one decomposition."""
    from precond_cli.fisher import sweep as sweeping

    alphas = tuple(map(float, alphas))
    sweeping.check_alphas(alphas)
    backend, values = adopt(R, "R")

    def work(block: CallBlock) -> Found:
        [stack] = block.stacks
        effects, squares = sweeping.sweep(stack, alphas)
        return effects._asdict(), warnings_about(stack, squares, Method())

    with backend.active():
        fields = in_blocks(backend, DECOMPOSING, {"R": values}, real_rows(mask, values), work)
        on_device = {name: backend.to_device(array) for name, array in fields.items()}
        return Sweep(alphas, **_all_in_kind_of(R, on_device))
