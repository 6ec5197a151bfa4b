"""Words that the reports on matrices share."""

import math
from collections.abc import Sequence
from typing import Any

from precond_cli.cli.report import counted, number
from precond_cli.fisher.settings import Settings
from precond_cli.jobs.minibatches import Layout

MOST_LINES = 20  # Of a table with a line per array or matrix.


def shape(lengths: Sequence[int]) -> str:
    return "×".join(map(str, lengths))


def reading(layout: Layout) -> str:
    """How an array was cut into matrices."""
    settings = layout.settings
    size = f"{counted(layout.batch, 'row')} × {counted(layout.cols, 'column')}"
    if layout.index_shape:
        kind = ("minibatch", "minibatches") if settings.batch_size else ("matrix", "matrices")
        size = f"{counted(layout.count, *kind)} of {size}"
    last = layout.group_rows % layout.batch
    remarks = {
        f"from {shape(layout.shape)}": layout.shape[-2:] != (layout.batch, layout.cols)
        or len(layout.shape) > 3,
        f"the last has {counted(last, 'row')}": last,
        "transposed": settings.transpose,
        "flattened": settings.flatten and len(layout.shape) > 2,
        "ones appended": settings.append_ones,
        "masked": settings.mask,
    }
    applying = ", ".join(remark for remark, applies in remarks.items() if applies)
    return f"{size}, {layout.stored_type}" + (f" ({applying})" if applying else "")


def method(settings: Settings) -> str:
    shift = f"α = {number(settings.alpha, 7)}" if settings.alpha else f"λ = {settings.lam:.7g}"
    return shift + ", per row" * settings.per_row_lambda + ", rescaled" * settings.rescale


def span(least: float, greatest: float) -> str:
    return " to ".join(dict.fromkeys([number(least), number(greatest)]))


def matrix(layout: Layout, ordinal: int) -> str:
    """The array's label, with the matrix's index if it has several."""
    return f"{layout.label} {layout.indices(ordinal, 1)[0]}" if layout.index_shape else layout.label


def identities(layout: Layout, first: int, count: int) -> list[dict[str, Any]]:
    """The JSON fields that say which matrices these are."""
    return [
        {"input": layout.path, "name": layout.name, "index": index}
        for index in layout.indices(first, count)
    ]


def finite(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None


def spread(values: Sequence[float]) -> dict[str, float | None]:
    return dict(zip(("min", "median", "max"), map(finite, values), strict=True))
