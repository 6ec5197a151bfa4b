"""`precondition`, as an operation of the runner."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Backend
from precond_cli.errors import InputError
from precond_cli.fisher.diagnostics import (
    GREATEST,
    ROWS_NAMED,
    Diagnostics,
    largest_of_each,
    notices_about,
    spreads_of,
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
        method = self.working_method
        return CostModel(
            per_value=16,
            grams=4,
            columns=12,
            decomposes=method.decomposes,
            is_single=method.tries_single,
        )

    def fields(self, subject: Subject) -> list[Field]:
        batching = subject.batchings[0]
        fields = [
            Field("P", Per.VALUE, batching.result_dtype),
            Field("gamma", Per.ROW),
            Field("beta", Per.ROW),
            Field("lambda", Per.ROW if self.method.has_lambda_for_each_row else Per.MATRIX),
            Field("scale", Per.MATRIX),
        ]
        if self.method.eigs:
            short = min(batching.batch, batching.cols)
            fields.append(Field("eigenvalues", Per.MATRIX, entry_shape=(short,)))
        if subject.mask:
            fields.append(Field("mask", Per.ROW, np.uint8))
        return fields

    def compute(self, item: WorkItem, backend: Backend, write: WritePanel) -> Computed[Summary]:
        R, batching = item.stack(backend), item.batching
        if item.in_panels:
            P = None
            found = stream(R, self.working_method, batching.result_dtype, write)
        else:
            P, found = solve(R, self.working_method, batching.result_dtype)
        notices = notices_about(R, found.row_squares, self.method)
        found = found.on_host(backend)
        values = {
            "gamma": found.gamma,
            "beta": found.beta,
            "lambda": found.lam,
            "scale": found.scale,
        }
        if found.eigenvalues is not None:  # A short minibatch has fewer.
            missing = min(batching.batch, batching.cols) - found.eigenvalues.shape[1]
            padding = (0, 0), (0, missing)
            values["eigenvalues"] = np.pad(found.eigenvalues, padding, constant_values=np.nan)
        if item.subject.mask and R.real is not None:
            values["mask"] = R.real.astype(np.uint8)
        if P is not None:
            # P may take R's place. That comes last, so the CPU still has R if the GPU fails.
            values["P"] = backend.to_host(P, out=item.load())
        return Computed(figures=self._summary(R, found, item), notices=[notices], values=values)

    def record(self) -> dict[str, Scalar]:
        return to_record(self.method, self.reading)

    def _summary(self, R: Stack, found: Diagnostics, item: WorkItem) -> Summary:
        rows, real = R.real_rows, R.real
        lam, row_lambda = found.lam, None
        if self.method.has_lambda_for_each_row:  # Their mean stands for the matrix.
            row_lambda = spreads_of(lam, real)
            total = lam.sum(axis=1) if real is None else lam.sum(axis=1, where=real)
            lam = total / np.maximum(rows, 1)
        beta = spreads_of(found.beta, real)
        top_betas, top_rows = largest_of_each(found.beta, real, self.outliers)
        top_rows[top_betas == -np.inf] = 0  # Such a row may lie past the array's end.
        longest = longest_rows(found.row_squares)
        ordinals = item.block.first + np.arange(len(rows))
        worst_betas = None
        if self.keeps_betas:
            i = beta[:, GREATEST].argmax()
            worst_betas = np.where(True if real is None else real[i], found.beta[i], np.nan)
        return Summary(
            rows=rows,
            lam=lam,
            scale=found.scale,
            gamma=spreads_of(found.gamma, real),
            beta=beta,
            row_lambda=row_lambda,
            top_betas=top_betas,
            top_numbers=item.batching.number(ordinals[:, None], top_rows),
            norm_ratios=longest.ratios,
            longest_numbers=item.batching.number(ordinals, longest.rows),
            eigenvalues=found.eigenvalues,
            worst_betas=worst_betas,
        )
