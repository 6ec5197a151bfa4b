"""`verify` over files: pair each R with its P, and judge them block by block."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Backend
from precond_cli.errors import InputError, error_context
from precond_cli.fisher.settings import Settings
from precond_cli.fisher.stack import Stack
from precond_cli.fisher.verify.explain import Explanation, explain
from precond_cli.fisher.verify.judge import RowChecks, Tolerance, judge
from precond_cli.formats.base import StoredArray
from precond_cli.formats.inputs import open_arrays, split_address
from precond_cli.formats.storage.runs import read_run
from precond_cli.jobs.pairing import Partner, Partners
from precond_cli.jobs.runner.engine import Engine, WorkItem
from precond_cli.jobs.runner.masks import Mask, without_mask
from precond_cli.jobs.runner.minibatches import Batching
from precond_cli.jobs.runner.plan import CostModel
from precond_cli.jobs.runner.provenance import from_record
from precond_cli.jobs.summary import spread

COST_MODEL = CostModel(per_value=56, grams=6, columns=24, passes=2)
MOST_EXPLAINED = 20  # Explaining a matrix costs many times as much as checking it.
BYTES_TO_EXPLAIN = 200  # Per value of R.


@dataclass(frozen=True)
class Request:
    R: str
    P: str | None
    given: dict[str, Any]  # The arguments of `Settings` that the user gave.
    tolerance: Tolerance
    rows: list[range] | None = None


@dataclass(frozen=True)
class Finding:
    """For one minibatch. Rows are numbered as in the stored matrix."""

    batching: Batching
    ordinal: int
    tolerance: Tolerance
    checked_rows: int
    errors: list[float]  # The least, median and greatest.
    worst_row: int
    failed_rows: NDArray[np.intp]
    faults: dict[str, int]  # How many rows fail each test.
    explanation: Explanation | None = None


def parse_rows(text: str | None) -> list[range] | None:
    """0,5,10:20, where a range leaves out its end, as in Python."""
    if text is None:
        return None
    ranges = []
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(r"([0-9]{0,18})(:)?([0-9]{0,18})", part) if part else None
        if match:
            start = int(match[1] or 0)
            ranges.append(range(start, int(match[3] or 10**18) if match[2] else start + 1))
        if not match or not ranges[-1]:
            raise InputError(f"--rows must be like 0,5,10:20, not {text!r}")
    return ranges


def verify_files(request: Request, engine: Engine) -> Iterator[Finding]:
    explained = 0
    with ExitStack() as cleanup, engine.limiting_blas():

        def work(piece: WorkItem) -> list[Finding]:
            return engine.compute(piece, partial(_judge, request, piece))

        for piece, findings in engine.map(work, _pieces(request, engine, cleanup), cleanup):
            for finding in findings:
                if finding.faults.get("error") and request.P and explained < MOST_EXPLAINED:
                    explained += 1
                    why = engine.compute(piece, partial(_explain, piece, finding, engine.memory))
                    finding = replace(finding, explanation=why)
                yield finding


def _pieces(request: Request, engine: Engine, cleanup: ExitStack) -> Iterator[WorkItem]:
    given_mask = Mask.load(request.given.get("mask"), engine.warn)
    if request.P is None:
        settings = Settings(**request.given)
        yield from engine.pieces_of(request.R, settings, given_mask, COST_MODEL, cleanup)
        return
    inputs = cleanup.enter_context(open_arrays(request.R, warn=engine.warn))
    results = cleanup.enter_context(open_arrays(request.P, min_dims=0, warn=lambda skipped: None))
    partners = Partners(request.P, results, cleanup)
    for R in without_mask(inputs, given_mask):
        if partners.were_masked_by(R):
            continue
        partner = partners.of(R)
        batching = Batching.of(R, _settings(request.given, partner.P, engine))
        _require_matching_shapes(batching, partner)
        mask = given_mask or _recorded_mask(batching, partner)
        for piece in engine.pieces([R, partner.P], batching, mask, COST_MODEL):
            piece.beside = partner.beside
            yield piece
    if split_address(request.R)[1] is None:  # With chosen inputs, the other results are no fault.
        partners.require_all_paired()


def _settings(given: dict[str, Any], P: StoredArray, engine: Engine) -> Settings:
    """The recorded settings, with any that the user gave put over them."""
    with error_context(P.path):
        recorded = from_record(P.settings)
    kept = dict(recorded)
    if given.keys() & {"alpha", "lam"}:
        kept = {name: value for name, value in kept.items() if name not in ("alpha", "lam")}
    if recorded and any(recorded.get(name) != given[name] for name in given.keys() - {"mask"}):
        engine.warn(f"{P.path}: the options given replace the settings that it records")
    return Settings(**{**kept, **given, "eigs": False})


def _recorded_mask(batching: Batching, partner: Partner) -> Mask | None:
    if not batching.settings.mask:
        return None
    if "mask" not in partner.beside:
        hint = "name the whole result file, or pass --mask"
        raise InputError("it was made with a mask", where=partner.P.label, hint=hint)
    return Mask(partner.beside["mask"])


def _require_matching_shapes(batching: Batching, partner: Partner) -> None:
    expected, found = batching.result_shape, partner.P.shape
    if found != expected:
        *leading, rows, cols = expected
        hints = {
            (*leading, cols, rows): "P looks transposed: it must lie the same way round as R",
            (*leading, rows, cols + 1): "P has one more column: try --append-ones",
        }
        raise InputError(
            f"P has shape {found}, but {batching.label} calls for {expected}",
            where=partner.P.label,
            hint=hints.get(found),
        )
    for array in partner.beside.values():
        if np.prod(array.shape) != np.prod(batching.row_shape):
            cause = f"its shape is {array.shape}, but the rows have shape {batching.row_shape}"
            raise InputError(cause, where=array.label)


def _checked_rows(request: Request, piece: WorkItem) -> NDArray[np.bool_]:
    batching, block = piece.batching, piece.block
    checked = np.ones(block.stop - block.start, bool)
    if request.rows:
        if (last := max(run.start for run in request.rows)) >= batching.group_rows:
            raise InputError(
                f"--rows asks for row {last}, but the last is {batching.group_rows - 1}"
            )
        numbers = np.arange(block.start, block.stop) % batching.group_rows
        checked[:] = False
        for run in request.rows:
            checked |= (numbers >= run.start) & (numbers < run.stop)
    return block.stacked(checked)


def _judge(request: Request, piece: WorkItem, backend: Backend) -> list[Finding]:
    batching, block = piece.batching, piece.block
    own_rounding = float(np.finfo(batching.result_dtype).eps) / 2
    rounding = piece.readers[1].array.rounding if request.P else own_rounding
    tolerance = replace(request.tolerance, rounding=rounding)
    stored = {
        name: block.stacked(read_run(array, block.start, block.stop))
        for name, array in piece.beside.items()
        if name != "mask"
    }
    checks = judge(
        piece.stack(backend),
        piece.stack(backend, 1) if request.P else None,
        batching.settings,
        tolerance,
        checked=_checked_rows(request, piece),
        stored=stored,
        own_dtype=batching.result_dtype,
    )
    return list(_findings(piece, tolerance, checks))


def _findings(piece: WorkItem, tolerance: Tolerance, checks: RowChecks) -> Iterator[Finding]:
    batching, block, checked = piece.batching, piece.block, checks.checked
    offsets = batching.first_rows(block.first, block.count).tolist()
    spreads, failed = spread(checks.errors, checked).tolist(), checks.failed
    worst, counts = checks.worst_rows.tolist(), checked.sum(axis=1).tolist()
    faults = {name: rows.sum(axis=1).tolist() for name, rows in checks.faults.items()}
    for i, offset in enumerate(offsets):
        if counts[i]:
            yield Finding(
                batching,
                block.first + i,
                tolerance,
                counts[i],
                spreads[i],
                offset + worst[i],
                offset + failed[i].nonzero()[0],
                {name: rows[i] for name, rows in faults.items() if rows[i]},
            )


def _explain(
    piece: WorkItem, finding: Finding, memory: int, backend: Backend
) -> Explanation | None:
    block, i = piece.block, finding.ordinal - piece.block.first
    if BYTES_TO_EXPLAIN * block.batch * piece.batching.cols > backend.usable_memory(memory):
        return None
    real = piece.readers[0].real(block)
    R, P = (piece.load(which)[i, slice(None) if real is None else real[i]] for which in (0, 1))
    if not R.size:
        return None
    settings, rtol = piece.batching.settings, finding.tolerance.limit
    return explain(Stack.of(backend, R[None]), backend.to_device(P), settings, rtol)
