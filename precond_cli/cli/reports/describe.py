"""Words that the reports on matrices share."""

import math
from collections.abc import Sequence
from typing import Any

from precond_cli.cli.reports.report import counted, number
from precond_cli.fisher.settings import Settings
from precond_cli.jobs.runner.minibatches import Batching

MOST_LINES = 20  # Of a table with a line per array or matrix.


def shape(lengths: Sequence[int]) -> str:
    return "×".join(map(str, lengths))


def reading(batching: Batching) -> str:
    """How an array was cut into matrices."""
    settings = batching.settings
    size = f"{counted(batching.batch, 'row')} × {counted(batching.cols, 'column')}"
    if batching.index_shape:
        kind = ("minibatch", "minibatches") if settings.batch_size else ("matrix", "matrices")
        size = f"{counted(batching.count, *kind)} of {size}"
    last = batching.group_rows % batching.batch
    remarks = {
        f"from {shape(batching.shape)}": batching.shape[-2:] != (batching.batch, batching.cols)
        or len(batching.shape) > 3,
        f"the last has {counted(last, 'row')}": last,
        "transposed": settings.transpose,
        "flattened": settings.flatten and len(batching.shape) > 2,
        "ones appended": settings.append_ones,
        "masked": settings.mask,
    }
    applying = ", ".join(remark for remark, applies in remarks.items() if applies)
    return f"{size}, {batching.stored_type}" + (f" ({applying})" if applying else "")


def method(settings: Settings) -> str:
    shift = f"α = {number(settings.alpha, 7)}" if settings.alpha else f"λ = {settings.lam:.7g}"
    return shift + ", per row" * settings.per_row_lambda + ", rescaled" * settings.rescale


def span(least: float, greatest: float) -> str:
    return " to ".join(dict.fromkeys([number(least), number(greatest)]))


def matrix(batching: Batching, ordinal: int) -> str:
    """The array's label, with the matrix's index if it has several."""
    return (
        f"{batching.label} {batching.indices(ordinal, 1)[0]}"
        if batching.index_shape
        else batching.label
    )


def identities(batching: Batching, first: int, count: int) -> list[dict[str, Any]]:
    """The JSON fields that say which matrices these are."""
    return [
        {"input": batching.path, "name": batching.name, "index": index}
        for index in batching.indices(first, count)
    ]


def finite(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None


def spread(values: Sequence[float]) -> dict[str, float | None]:
    return dict(zip(("min", "median", "max"), map(finite, values), strict=True))
