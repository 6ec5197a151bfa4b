"""One task of `precondition`: from its inputs, block by block, to its outputs."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Backend
from precond_cli.errors import concerning
from precond_cli.fisher.settings import Settings
from precond_cli.fisher.solver import Diagnostics, solve
from precond_cli.fisher.stack import Panel
from precond_cli.formats.atomic import check_target
from precond_cli.formats.base import ArraySink, Output
from precond_cli.formats.outputs import CONTAINERS, open_output
from precond_cli.jobs.engine import Appetite, Engine, Piece
from precond_cli.jobs.masks import Mask
from precond_cli.jobs.minibatches import write_rows
from precond_cli.jobs.provenance import Sources, to_record
from precond_cli.jobs.runs import write_run
from precond_cli.jobs.summary import Summary, summarise

APPETITE = Appetite(per_value=16, grams=4, columns=12)


class Target(NamedTuple):
    path: str
    format: str
    holds_P: bool = True


@dataclass(frozen=True)
class Task:
    inputs: tuple[str, ...]
    targets: tuple[Target, ...] = ()
    force: bool = False


class _Result(NamedTuple):
    P: NDArray[Any] | None  # None if it has been written already, or is not wanted.
    found: Diagnostics
    device: str


def run_task(
    task: Task,
    settings: Settings,
    mask: Mask | None,
    engine: Engine,
    report: Callable[[Summary], None],
) -> None:
    """The outputs appear only if all goes well."""
    is_recorded = any(target.format in CONTAINERS for target in task.targets)
    sources = Sources(task.inputs, mask.address if mask else None) if is_recorded else None

    def note_linked(files: tuple[str, ...]) -> None:
        for target in task.targets:
            check_target(target.path, force=True, inputs=files)
        if sources:
            sources.add_linked(files)

    def work(piece: Piece) -> tuple[Piece, _Result | None, Summary | None]:
        if piece.in_panels:
            return piece, None, None  # Its P is written as it is made, so that needs the sinks.
        result = engine.compute(piece, partial(_solve_whole, piece, wants_P))
        return piece, result, _summary(piece, result)

    wants_P = any(target.holds_P for target in task.targets)
    with ExitStack() as cleanup:
        outputs = [
            (cleanup.enter_context(open_output(path, format, force=task.force)), holds_P)
            for path, format, holds_P in task.targets
        ]
        pieces = engine.pieces_of(task.inputs, settings, mask, APPETITE, cleanup, note_linked)
        for piece, result, summary in cleanup.enter_context(closing(engine.map(work, pieces))):
            if piece.block.first == 0:
                sinks = _Sinks(outputs, piece)
            if result is None or summary is None:
                result = engine.compute(piece, partial(_solve_in_panels, piece, sinks))
                summary = _summary(piece, result)
            sinks.write(piece, result)
            report(summary)
        for output, _ in outputs:
            output.record_settings({**to_record(settings), "sources": str(sources)})


def _solve_whole(piece: Piece, wants_P: bool, be: Backend) -> _Result:
    solution, dtype = solve(piece.stack(be), piece.layout.settings), piece.layout.result_dtype
    P = solution.panel(solution.R.whole, dtype) if wants_P else None
    found = _on_host(be, solution.diagnostics(dtype))
    # Last, so that R is still there for the CPU if the GPU fails.
    return _Result(None if P is None else be.to_host(P, out=piece.load(0)), found, be.name)


def _solve_in_panels(piece: Piece, sinks: "_Sinks", be: Backend) -> _Result:
    solution, dtype = solve(piece.stack(be), piece.layout.settings), piece.layout.result_dtype

    def work(panel: Panel) -> tuple[NDArray[Any], int, int]:
        P = be.to_host(solution.panel(panel, dtype))[0]
        return P, piece.block.start + panel.rows.start, panel.cols.start

    for P, row, column in solution.R.map(work):
        sinks.write_P(P, row, column)
    return _Result(None, _on_host(be, solution.diagnostics(dtype)), be.name)


def _on_host(be: Backend, found: Diagnostics) -> Diagnostics:
    arrays = (getattr(found, field.name) for field in fields(found))
    return Diagnostics(*(None if array is None else be.to_host(array) for array in arrays))


def _summary(piece: Piece, result: _Result) -> Summary:
    real = piece.readers[0].real(piece.block)
    return summarise(piece.layout, piece.block, result.device, result.found, real)


class _Sinks:
    """Where the results for one array go."""

    def __init__(self, outputs: list[tuple[Output, bool]], first: Piece) -> None:
        self._layout = layout = first.layout
        settings, per_row, per_matrix = layout.settings, layout.row_shape, layout.index_shape
        self._shapes = {
            "gamma": per_row,
            "beta": per_row,
            "lambda": per_row if settings.per_row_lambda else per_matrix,
            "scale": per_matrix,
        }
        if settings.eigs:
            self._shapes["eigenvalues"] = (*per_matrix, min(layout.batch, layout.cols))
        if settings.mask:
            self._shapes["mask"] = per_row
        # Only whole rows can be written in order, and a failed GPU makes the CPU start again.
        by_rows = layout.batch > layout.cols and not settings.transpose
        in_order = not layout.splits_stored_rows and not (
            first.in_panels and not (by_rows and first.plan.be.name == "cpu")
        )
        self._of_P: list[ArraySink] = []
        self._others: list[tuple[str, ArraySink]] = []
        for output, holds_P in outputs:
            create = partial(output.create, layout.name)
            if holds_P:
                shape, dtype = layout.result_shape, layout.result_dtype
                self._of_P.append(create("P", shape, dtype, in_order=in_order))
            for name, shape in self._shapes.items() if output.is_container else ():
                dtype = np.dtype(np.uint8 if name == "mask" else np.float64)
                self._others.append((name, create(name, shape, dtype, in_order=False)))

    def write_P(self, P: NDArray[Any], row: int, column: int = 0) -> None:
        for sink in self._of_P:
            write_rows(sink, self._layout, P, row, column)

    def write(self, piece: Piece, result: _Result) -> None:
        block = piece.block
        with concerning(self._layout.label):
            if result.P is not None:
                self.write_P(block.unstacked(result.P), block.start)
            for name, sink in self._others:
                write_run(sink, self._shapes[name], *self._run_of(name, piece, result.found))
            if block.first + block.count == self._layout.count:
                for sink in (*self._of_P, *(sink for _, sink in self._others)):
                    sink.finish()

    def _run_of(self, name: str, piece: Piece, found: Diagnostics) -> tuple[NDArray[Any], int]:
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
