"""`precondition`, as an operation of the runner."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Backend
from precond_cli.errors import InputError
from precond_cli.fisher.diagnostics import (
    ROWS_NAMED,
    Diagnostics,
    largest_of_each,
    notices_about,
    spread,
)
from precond_cli.fisher.method import Method
from precond_cli.fisher.outliers import longest_rows
from precond_cli.fisher.panels import WritePanel, stream
from precond_cli.fisher.solve import solve
from precond_cli.fisher.stack import Stack
from precond_cli.formats.base import Scalar
from precond_cli.jobs.runner.engine import Subject, WorkItem
from precond_cli.jobs.runner.masks import Labels
from precond_cli.jobs.runner.minibatches import Reading
from precond_cli.jobs.runner.operation import Computed, Operation
from precond_cli.jobs.runner.plan import CostModel
from precond_cli.jobs.runner.provenance import to_record
from precond_cli.jobs.runner.writer import Field, Per

MOST_OUTLIERS = 1000


class Summary(NamedTuple):
    """For the B minibatches of a block. Spreads are (B, 3): the least, median and greatest."""

    rows: NDArray[Any]
    lam: NDArray[Any]
    scale: NDArray[Any]
    gamma: NDArray[Any]
    beta: NDArray[Any]
    row_lambda: NDArray[Any] | None  # A spread, if each row has its own λ.
    top_betas: NDArray[Any]  # (B, outliers), largest first, and −∞ past the real rows.
    top_numbers: NDArray[Any]  # Those rows' numbers through the whole array.
    norm_ratios: NDArray[Any]  # The longest row's norm over the median. NaN for all zeros.
    longest_numbers: NDArray[Any]
    eigenvalues: NDArray[Any] | None
    worst_betas: NDArray[Any] | None  # Of the minibatch with the largest. NaN for padding.

    def eigenvalues_of(self, i: int) -> NDArray[Any]:
        """Without the NaN that stand for a minibatch's padding."""
        assert self.eigenvalues is not None
        padded = self.eigenvalues[i]
        values: NDArray[Any] = padded[~np.isnan(padded)]
        return values


@dataclass(frozen=True)
class Precondition(Operation[Summary]):
    method: Method
    reading: Reading
    labels: Labels | None = None
    outliers: int = ROWS_NAMED
    shows_spectrum: bool = False  # In the report, even if no file is to hold it.
    keeps_betas: bool = False
    primary = "P"

    def __post_init__(self) -> None:
        if not 0 <= self.outliers <= MOST_OUTLIERS:
            raise InputError(f"--outliers must be from 0 to {MOST_OUTLIERS}, not {self.outliers}")

    @cached_property
    def working_method(self) -> Method:
        return replace(self.method, eigs=True) if self.shows_spectrum else self.method

    @property
    def can_gather(self) -> bool:
        return not self.keeps_betas  # `worst_betas` is not by minibatch.

    def cost(self, subject: Subject) -> CostModel:
        decomposes, is_single = self.working_method.decomposes, self.working_method.tries_single
        return CostModel(16, grams=4, columns=12, decomposes=decomposes, is_single=is_single)

    def fields(self, subject: Subject) -> list[Field]:
        batching, method = subject.batchings[0], self.method
        short = min(batching.batch, batching.cols)
        return [
            Field("P", Per.VALUE, batching.result_dtype),
            Field("gamma", Per.ROW),
            Field("beta", Per.ROW),
            Field("lambda", Per.ROW if method.per_row_lambda else Per.MATRIX),
            Field("scale", Per.MATRIX),
            *[Field("eigenvalues", Per.MATRIX, entry_shape=(short,))] * method.eigs,
            *[Field("mask", Per.ROW, np.uint8)] * bool(subject.mask),
        ]

    def compute(self, item: WorkItem, backend: Backend, write: WritePanel) -> Computed[Summary]:
        R, batching = item.stack(backend), item.batching
        if item.in_panels:
            P, found = None, stream(R, self.working_method, batching.result_dtype, write)
        else:
            P, found = solve(R, self.working_method, batching.result_dtype)
        notices = notices_about(R, found.row_squares, self.method)
        found = Diagnostics._make(None if a is None else backend.to_host(a) for a in found)
        values = {"gamma": found.gamma, "beta": found.beta, "lambda": found.lam}
        values["scale"] = found.scale
        if found.eigenvalues is not None:  # A short minibatch has fewer.
            missing = min(batching.batch, batching.cols) - found.eigenvalues.shape[1]
            padding = (0, 0), (0, missing)
            values["eigenvalues"] = np.pad(found.eigenvalues, padding, constant_values=np.nan)
        if item.subject.mask and R.real is not None:
            values["mask"] = R.real.astype(np.uint8)
        if P is not None:  # Last, so that R is still there for the CPU if the GPU fails.
            values["P"] = backend.to_host(P, out=item.load())
        return Computed(self._summary(R, found, item), [notices], values)

    def record(self) -> dict[str, Scalar]:
        return to_record(self.method, self.reading)

    def _summary(self, R: Stack, found: Diagnostics, item: WorkItem) -> Summary:
        rows, real, lam, row_lambda = R.real_rows, R.real, found.lam, None
        if lam.ndim == 2:
            row_lambda = spread(lam, real)
            lam = lam.sum(axis=1, where=True if real is None else real) / np.maximum(rows, 1)
        beta = spread(found.beta, real)
        top_betas, top_rows = largest_of_each(found.beta, real, self.outliers)
        top_rows[top_betas == -np.inf] = 0  # Such a row may lie past the array's end.
        longest = longest_rows(found.row_squares)
        ordinals = item.block.first + np.arange(len(rows))
        worst_betas = None
        if self.keeps_betas:
            _, _, greatest = beta.T
            i = greatest.argmax()
            worst_betas = np.where(True if real is None else real[i], found.beta[i], np.nan)
        return Summary(
            rows=rows,
            lam=lam,
            scale=found.scale,
            gamma=spread(found.gamma, real),
            beta=beta,
            row_lambda=row_lambda,
            top_betas=top_betas,
            top_numbers=item.batching.number(ordinals[:, None], top_rows),
            norm_ratios=longest.ratios,
            longest_numbers=item.batching.number(ordinals, longest.rows),
            eigenvalues=found.eigenvalues,
            worst_betas=worst_betas,
        )
