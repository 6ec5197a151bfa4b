"""Words that the reports on matrices share."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from precond_cli.cli.reports.report import counted, in_flags, number
from precond_cli.fisher.method import Method
from precond_cli.jobs.runner.minibatches import Batching
from precond_cli.jobs.runner.operation import Done

CONDITION_IN_SPAN = "With fewer rows than columns, the condition is that of G in the rows' span."


def shape(lengths: Sequence[int]) -> str:
    return "×".join(map(str, lengths))


def read_as(batching: Batching) -> str:
    """How an array was cut into matrices."""
    settings = batching.reading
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
        f"features on axis {settings.feature_axis}": settings.feature_axis is not None,
        "flattened": settings.flatten and len(batching.shape) > 2,
        "ones appended": settings.append_ones,
        "masked": settings.mask,
        f"without {batching.left_out}": batching.left_out,
    }
    applying = ", ".join(remark for remark, applies in remarks.items() if applies)
    return f"{size}, {batching.stored_type}" + (f" ({applying})" if applying else "")


def size(batching: Batching) -> str:
    each = shape((batching.batch, batching.cols))
    return f"{batching.count:,} of {each}" if batching.index_shape else each


def method(settings: Method) -> str:
    shift = f"α = {number(settings.alpha, 7)}" if settings.alpha else f"λ = {settings.lam:.7g}"
    return ", ".join([shift, *settings.words])


def span(least: float, greatest: float) -> str:
    return " to ".join(dict.fromkeys([number(least), number(greatest)]))


def matrix(batching: Batching, ordinal: int) -> str:
    """The array's label, with the matrix's index if it has several."""
    [index] = batching.indices(ordinal, 1)
    return f"{batching.label} {index}" if index else batching.label


def identities(done: Done[Any]) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """For each matrix of a block: the JSON fields that say which it is, and its notices."""
    batching = done.batching
    notices: dict[int, list[str]] = {}
    for side, found in zip(done.batchings, done.notices, strict=False):
        for i, notice in found:
            source = f"{side.label}: " if len(done.batchings) > 1 else ""
            notices.setdefault(i, []).append(source + in_flags(notice.text))
    for i, index in enumerate(batching.indices(done.first, done.count)):
        yield {"input": batching.path, "name": batching.name, "index": index}, notices.get(i, [])


def finite(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None


def spread_for_json(spread: Sequence[float]) -> dict[str, float | None]:
    least, median, greatest = spread
    return {"min": finite(least), "median": finite(median), "max": finite(greatest)}
