"""One task of `precondition`: from its inputs, block by block, to its outputs."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from precond_cli.backends.base import Backend
from precond_cli.fisher.settings import Settings
from precond_cli.fisher.solver import Diagnostics, solve
from precond_cli.fisher.stack import Panel
from precond_cli.formats.outputs import CONTAINERS, open_output
from precond_cli.formats.storage.atomic import check_target
from precond_cli.jobs.runner.engine import Engine, WorkItem
from precond_cli.jobs.runner.masks import Mask
from precond_cli.jobs.runner.plan import CostModel
from precond_cli.jobs.runner.provenance import Sources, to_record
from precond_cli.jobs.runner.writer import Sinks
from precond_cli.jobs.summary import Summary, summarise

COST_MODEL = CostModel(per_value=16, grams=4, columns=12)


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
    summary: Summary


_Solved = tuple[NDArray[Any] | None, Diagnostics, str]  # P, the diagnostics and the device.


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

    def work(piece: WorkItem) -> _Result | None:
        if piece.in_panels:
            return None  # Its P is written as it is made, so it waits for the sinks.
        return _finish(piece, *engine.compute(piece, partial(_solve_whole, piece, wants_P)))

    def run(address: str, cleanup: ExitStack) -> None:
        pieces = engine.pieces_of(address, settings, mask, COST_MODEL, cleanup, note_linked)
        for piece, result in engine.map(work, pieces, cleanup):
            if piece.block.first == 0:
                sinks = Sinks(outputs, piece)
            if result is None:
                solved = engine.compute(piece, partial(_solve_in_panels, piece, sinks))
                result = _finish(piece, *solved)
            sinks.write(piece, result.P, result.found)
            report(result.summary)

    wants_P = any(target.holds_P for target in task.targets)
    with ExitStack() as drafts:
        outputs = [
            (drafts.enter_context(open_output(path, format, force=task.force)), holds_P)
            for path, format, holds_P in task.targets
        ]
        for address in task.inputs:
            with ExitStack() as cleanup:
                run(address, cleanup)
        for output, _ in outputs if sources else ():
            output.record_settings({**to_record(settings), "sources": str(sources)})


def _solve_whole(piece: WorkItem, wants_P: bool, backend: Backend) -> _Solved:
    solution, dtype = (
        solve(piece.stack(backend), piece.batching.settings),
        piece.batching.result_dtype,
    )
    P = solution.panel(solution.R.whole, dtype) if wants_P else None
    found = _on_host(backend, solution.diagnostics(dtype))
    # Last, so that R is still there for the CPU if the GPU fails.
    return None if P is None else backend.to_host(P, out=piece.load(0)), found, backend.name


def _solve_in_panels(piece: WorkItem, sinks: Sinks, backend: Backend) -> _Solved:
    solution, dtype = (
        solve(piece.stack(backend), piece.batching.settings),
        piece.batching.result_dtype,
    )

    def work(panel: Panel) -> tuple[NDArray[Any], int, int]:
        P = backend.to_host(solution.panel(panel, dtype))[0]
        return P, piece.block.start + panel.rows.start, panel.cols.start

    for P, row, column in solution.R.map(work):
        sinks.write_P(P, row, column)
    return None, _on_host(backend, solution.diagnostics(dtype)), backend.name


def _on_host(backend: Backend, found: Diagnostics) -> Diagnostics:
    arrays = (getattr(found, field.name) for field in fields(found))
    return Diagnostics(*(None if array is None else backend.to_host(array) for array in arrays))


def _finish(piece: WorkItem, P: NDArray[Any] | None, found: Diagnostics, device: str) -> _Result:
    real = piece.readers[0].real(piece.block)
    return _Result(P, found, summarise(piece.batching, piece.block, device, found, real))
