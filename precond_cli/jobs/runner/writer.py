"""Where the results for one array go, block by block."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import error_context
from precond_cli.fisher.solver import Diagnostics
from precond_cli.formats.base import ArraySink, Output
from precond_cli.formats.storage.runs import write_run
from precond_cli.jobs.runner.engine import WorkItem
from precond_cli.jobs.runner.minibatches import write_rows


class Sinks:
    def __init__(self, outputs: list[tuple[Output, bool]], first: WorkItem) -> None:
        self._layout = batching = first.batching
        settings, per_row, per_matrix = batching.settings, batching.row_shape, batching.index_shape
        self._shapes = {
            "gamma": per_row,
            "beta": per_row,
            "lambda": per_row if settings.per_row_lambda else per_matrix,
            "scale": per_matrix,
        }
        if settings.eigs:
            self._shapes["eigenvalues"] = (*per_matrix, min(batching.batch, batching.cols))
        if settings.mask:
            self._shapes["mask"] = per_row
        # Only whole rows can be written in order, and a failed GPU makes the CPU start again.
        by_rows = batching.batch > batching.cols and not settings.transpose
        in_order = not batching.splits_stored_rows and not (
            first.in_panels and not (by_rows and first.plan.backend.name == "cpu")
        )
        self._of_P: list[ArraySink] = []
        self._others: list[tuple[str, ArraySink]] = []
        for output, holds_P in outputs:
            create = partial(output.create, batching.name)
            if holds_P:
                shape, dtype = batching.result_shape, batching.result_dtype
                self._of_P.append(create("P", shape, dtype, in_order=in_order))
            for name, shape in self._shapes.items() if output.is_container else ():
                dtype = np.dtype(np.uint8 if name == "mask" else np.float64)
                self._others.append((name, create(name, shape, dtype, in_order=False)))

    def write_P(self, P: NDArray[Any], row: int, column: int = 0) -> None:
        for sink in self._of_P:
            write_rows(sink, self._layout, P, row, column)

    def write(self, piece: WorkItem, P: NDArray[Any] | None, found: Diagnostics) -> None:
        block = piece.block
        with error_context(self._layout.label):
            if P is not None:
                self.write_P(block.unstacked(P), block.start)
            for name, sink in self._others:
                write_run(sink, self._shapes[name], *self._run_of(name, piece, found))
            if piece.is_last:
                for sink in (*self._of_P, *(sink for _, sink in self._others)):
                    sink.finish()

    def _run_of(self, name: str, piece: WorkItem, found: Diagnostics) -> tuple[NDArray[Any], int]:
        """A block's values of a field, flat, and where they begin."""
        block, mask = piece.block, piece.readers[0].mask
        if name == "mask":
            assert mask is not None
            return mask[block.start : block.stop].astype(np.uint8), block.start
        values = getattr(found, "lam" if name == "lambda" else name)
        if name == "eigenvalues":
            padded = np.full((block.count, self._shapes[name][-1]), np.nan)
            padded[:, : values.shape[1]] = values
            return padded.reshape(-1), block.first * padded.shape[1]
        if values.ndim == 2:
            return block.unstacked(values), block.start
        return np.ascontiguousarray(values), block.first
