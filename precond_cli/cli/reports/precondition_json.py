"""The JSON of `precond precondition`: an object for each matrix.

A block may hold thousands of tiny matrices, so its arrays become lists once, and not per matrix.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.cli.reports import describe
from precond_cli.jobs.precondition import Precondition, Summary
from precond_cli.jobs.runner.masks import Labels
from precond_cli.jobs.runner.minibatches import Batching
from precond_cli.jobs.runner.operation import Done

Record = dict[str, Any]


def records_of(done: Done[Summary], operation: Precondition) -> Iterator[Record]:
    summary = done.figures
    rows, lambdas = summary.rows.tolist(), summary.lam.tolist()
    scales = summary.scale.tolist()
    gammas, betas = summary.gamma.tolist(), summary.beta.tolist()
    largest_betas = _largest_betas(done, operation.labels)
    longest_rows = _longest_rows(done, operation.labels)
    for i, (record, warnings) in enumerate(describe.identities(done)):
        record |= {
            "rows": rows[i],
            "cols": done.batching.cols,
            "alpha": operation.method.alpha,
            "lambda": lambdas[i],
            "scale": scales[i],
            "device": done.device,
            "gamma": describe.spread_for_json(gammas[i]),
            "beta": describe.spread_for_json(betas[i]),
            "largest_beta": next(largest_betas),
            "largest_norm": next(longest_rows),
            "warnings": warnings,
        }
        if summary.row_lambda is not None:
            record["row_lambda"] = describe.spread_for_json(summary.row_lambda[i].tolist())
        if summary.eigenvalues is not None:
            values = summary.eigenvalues_of(i)
            record["eigenvalues"] = values.tolist()
            record["condition"] = describe.finite(values[0] / values[-1]) if len(values) else None
        yield record


def _largest_betas(done: Done[Summary], labels: Labels | None) -> Iterator[list[Record]]:
    batching, summary = done.batching, done.figures
    betas, numbers = summary.top_betas.tolist(), summary.top_numbers.tolist()
    places = _places(batching, summary.top_numbers)
    for i in range(done.count):
        yield [
            _row(batching, labels, number, place, beta=beta)
            for beta, number, place in zip(betas[i], numbers[i], places[i], strict=True)
            if beta > -math.inf
        ]


def _longest_rows(done: Done[Summary], labels: Labels | None) -> Iterator[Record | None]:
    batching, summary = done.batching, done.figures
    ratios, numbers = summary.norm_ratios.tolist(), summary.longest_numbers.tolist()
    places = _places(batching, summary.longest_numbers)
    for ratio, number, place in zip(ratios, numbers, places, strict=True):
        if math.isnan(ratio):
            yield None
        else:
            yield _row(batching, labels, number, place, ratio=describe.finite(ratio))


def _places(batching: Batching, numbers: NDArray[Any]) -> list[Any]:
    """Nested as the numbers are, with each one's index along the stored axes in its place."""
    places: list[Any] = np.stack(np.unravel_index(numbers, batching.row_shape), axis=-1).tolist()
    return places


def _row(
    batching: Batching, labels: Labels | None, number: int, place: list[int], **figure: float | None
) -> Record:
    record: Record = {"row": number % batching.group_rows, "index": place, **figure}
    if labels:
        record["label"] = labels.of(batching, number)
    return record
