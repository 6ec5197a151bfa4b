"""What a report says of each minibatch, without its rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.fisher.settings import TRACE_FLOOR
from precond_cli.fisher.solver import Diagnostics
from precond_cli.jobs.runner.minibatches import Batching, Block

ROWS_NAMED = 3


class Caution(NamedTuple):
    """Something about one minibatch that its user may not expect."""

    matrix: int  # Within the block.
    kind: str
    message: str


@dataclass(frozen=True)
class Summary:
    """For the B minibatches of a block. Spreads are (B, 3): the least, median and greatest."""

    batching: Batching
    first: int
    device: str
    rows: NDArray[Any]
    lam: NDArray[Any]
    scale: NDArray[Any]
    gamma: NDArray[Any]
    beta: NDArray[Any]
    row_lambda: NDArray[Any] | None  # A spread, if each row has its own λ.
    top_rows: list[tuple[float, int, int]]  # The block's largest: (β, minibatch, row).
    eigenvalues: NDArray[Any] | None
    cautions: list[Caution]


def spread(values: NDArray[Any], real: NDArray[np.bool_] | None) -> NDArray[Any]:
    """(B, N) → (B, 3), over the real rows."""
    if real is None:
        count, ordered = np.array(values.shape[-1]), np.sort(values)
    else:
        real = real | ~real.any(axis=-1, keepdims=True)  # All padding: report the padding's values.
        count, ordered = real.sum(axis=-1), np.where(real, values, np.nan)
        ordered.sort()
    at = np.array([0 * count, (count - 1) // 2, count // 2, count - 1])
    at = np.broadcast_to(at.T, (len(values), 4))
    picked = np.take_along_axis(ordered, at, axis=-1)
    picked[..., 1] += (picked[..., 2] - picked[..., 1]) / 2
    return picked[..., [0, 1, 3]]


def summarise(
    batching: Batching,
    block: Block,
    device: str,
    found: Diagnostics,
    real: NDArray[np.bool_] | None,
) -> Summary:
    rows = np.full(block.count, block.batch) if real is None else real.sum(axis=1)
    offsets = batching.first_rows(block.first, block.count)
    lam, row_lambda = found.lam, None
    if batching.settings.per_row_lambda:
        row_lambda = spread(lam, real)
        lam = lam.sum(axis=1, where=True if real is None else real) / np.maximum(rows, 1)
    beta = spread(found.beta, real)
    top_rows = []
    for i in np.argsort(-beta[:, 2], kind="stable")[:ROWS_NAMED].tolist():
        for row in _largest(found.beta[i], ROWS_NAMED):
            if real is None or real[i, row]:
                top_rows.append((float(found.beta[i, row]), block.first + i, int(offsets[i]) + row))
    return Summary(
        batching,
        block.first,
        device,
        rows,
        lam,
        found.scale,
        spread(found.gamma, real),
        beta,
        row_lambda,
        top_rows,
        found.eigenvalues,
        _cautions(batching, found.row_squares, rows, offsets, real),
    )


def _largest(values: NDArray[Any], count: int) -> list[int]:
    """The places of the largest values, largest first."""
    threshold = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    candidates = np.flatnonzero(values >= threshold)
    places: list[int] = candidates[np.argsort(-values[candidates], kind="stable")[:count]].tolist()
    return places


def _cautions(
    batching: Batching,
    squares: NDArray[Any],
    rows: NDArray[Any],
    offsets: NDArray[Any],
    real: NDArray[np.bool_] | None,
) -> list[Caution]:
    trace, uses_alpha = squares.sum(axis=1), batching.settings.alpha is not None
    is_zero = squares == 0 if real is None else (squares == 0) & real
    zeros, few = is_zero.sum(axis=1), np.clip(rows // 50, 1, 1000)
    conditions = {
        "padding": rows == 0,
        "one-row": rows == 1,
        "floor": (rows > 1) & (trace < TRACE_FLOOR) & uses_alpha,
        "zero-rows": (zeros > 0) & (zeros < rows),
        "dominant": (rows >= 8) & (few * squares.max(axis=1) > trace / 2) & uses_alpha,
    }
    cautions = []
    for kind, holds in conditions.items():
        for i in np.flatnonzero(holds).tolist():
            if kind == "padding":
                message = "every row is padding, so P is 0"
            elif kind == "one-row":
                message = "a single row has no others to precondition it, so P is R"
            elif kind == "floor":
                message = (
                    f"trace(RᵀR) is {trace[i]:.3g}, so λ is set from the floor {TRACE_FLOOR:g}"
                )
            elif kind == "zero-rows":
                message = (
                    f"only zeros in {name_rows(offsets[i] + np.flatnonzero(is_zero[i]))}; "
                    "padding changes the other rows unless --mask leaves it out"
                )
            elif not (message := _dominance(squares[i], int(few[i]), int(offsets[i]))):
                continue
            cautions.append(Caution(i, kind, message))
    return cautions


def _dominance(squares: NDArray[Any], few: int, offset: int) -> str:
    largest = np.array(_largest(squares, few))
    shares = np.cumsum(squares[largest]) / squares.sum()
    if shares[-1] <= 0.5:
        return ""
    count = int((shares <= 0.5).sum()) + 1
    subject, verb = name_rows(offset + largest[:count]), "holds" if count == 1 else "hold"
    return f"{subject} {verb} {shares[count - 1]:.1%} of the trace, which sets λ"


def name_rows(rows: NDArray[Any]) -> str:
    """As in "row 3", "rows 1, 4" and "9 rows (1, 4, 5, …)"."""
    shown = ", ".join(map(str, rows[:ROWS_NAMED]))
    if len(rows) > ROWS_NAMED:
        return f"{len(rows):,} rows ({shown}, …)"
    return f"row {shown}" if len(rows) == 1 else f"rows {shown}"
