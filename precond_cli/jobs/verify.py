"""`verify`, as an operation of the runner: pair each R with its P, and judge them."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Backend
from precond_cli.errors import InputError, Notice, NoticeKind, Notify, error_context
from precond_cli.fisher.diagnostics import Spread, spreads_of
from precond_cli.fisher.method import Method, given_over_recorded
from precond_cli.fisher.panels import WritePanel
from precond_cli.fisher.verify.comparison import Tolerance
from precond_cli.fisher.verify.explain import Explanation, bytes_to_explain, explain
from precond_cli.fisher.verify.judge import RowChecks, judge
from precond_cli.formats.base import StoredArray
from precond_cli.formats.storage.arrays import element_of
from precond_cli.jobs.runner.engine import Engine, Subject, WorkItem
from precond_cli.jobs.runner.inputs import Inputs
from precond_cli.jobs.runner.masks import Mask
from precond_cli.jobs.runner.minibatches import Batching
from precond_cli.jobs.runner.operation import Computed, Operation
from precond_cli.jobs.runner.pairing import Pair
from precond_cli.jobs.runner.plan import CostModel
from precond_cli.jobs.runner.provenance import from_record, settings_from

_OF_SELECTION = {"mask", "padding_mask", "exclude"}  # They may differ from the record unremarked.
_NO_END = 10**18  # Of a range of rows.
MOST_EXPLAINED = 20  # Explaining a matrix costs a few times as much as checking it.


class Finding(NamedTuple):
    """For one minibatch. Rows are numbered as in the stored matrix."""

    ordinal: int
    method: Method
    tolerance: Tolerance
    checked_rows: int
    errors: Spread
    worst_row: int
    failed_rows: NDArray[np.intp]
    faults: dict[str, int]  # How many rows fail each test.
    explanation: Explanation | None = None


@dataclass(frozen=True)
class _Claim(Subject):
    """R, perhaps a P, and the method that P should have been made by."""

    method: Method = Method()  # noqa: RUF009  (It is frozen.)


def parse_rows(text: str | None) -> list[range] | None:
    """0,5,10:20, where a range leaves out its end, as in Python."""
    if text is None:
        return None
    ranges = [_range_of(part) for part in text.replace(" ", "").split(",")]
    if not all(ranges):
        raise InputError(f"--rows must be like 0,5,10:20, not {text!r}")
    return ranges


def _range_of(part: str) -> range:
    """Empty if this is neither a row nor a range of them."""
    match = re.fullmatch(r"([0-9]{0,18})(:)?([0-9]{0,18})", part)
    if not part or not match:
        return range(0)
    first, colon, last = match.groups()
    start = int(first or 0)
    if not colon:
        return range(start, start + 1)
    return range(start, int(last or _NO_END))


class Verify(Operation[list[Finding]]):
    def __init__(
        self, given: dict[str, Any], tolerance: Tolerance, rows: list[range] | None
    ) -> None:
        """`given` holds the arguments of `Method` and `Reading` that the user gave."""
        self.method, self.reading = settings_from(given)
        self._given = given
        self._tolerance = tolerance
        self._rows = rows
        self._explained = 0

    def subjects(self, address: str, partner: str | None, inputs: Inputs) -> Iterator[Subject]:
        if partner is None:
            for R in inputs.arrays(address):
                yield _Claim([R], [Batching.of(R, self.reading)], inputs.mask, method=self.method)
            return
        results = inputs.partners(partner, min_dims=0, are_results=True)
        method, reading = settings_from(self._settings_for(results.first, inputs.notify))
        matrices = replace(inputs, reading=reading).arrays(address, integers=results.has_result_for)
        for pair in results.pairs(address, matrices):
            batching = Batching.of(pair.first, reading)
            _require_matching_shapes(batching, pair)
            mask = inputs.mask or _recorded_mask(batching, pair)
            yield _Claim(
                [pair.first, pair.second], [batching], mask, beside=pair.beside, method=method
            )

    def _settings_for(self, P: StoredArray, notify: Notify) -> dict[str, Any]:
        """The recorded settings, with any that the user gave put over them."""
        with error_context(P.path):
            recorded, given = from_record(P.settings), self._given
        compared = given.keys() - _OF_SELECTION
        if recorded and any(recorded.get(name) != given[name] for name in compared):
            text = f"{P.path}: the options given replace the settings that it records"
            notify(Notice(NoticeKind.SETTINGS_REPLACED, text))
        if "exclude" in given and "exclude" in recorded:
            given = given | {"exclude": f"{recorded['exclude']}\n{given['exclude']}"}
        return given_over_recorded(recorded, given) | {"eigs": False}

    def cost(self, subject: Subject) -> CostModel:
        assert isinstance(subject, _Claim)
        decomposes = subject.method.decomposes
        return CostModel(per_value=56, grams=6, columns=24, passes=2, decomposes=decomposes)

    def compute(
        self, item: WorkItem, backend: Backend, write: WritePanel
    ) -> Computed[list[Finding]]:
        claim, dtype = item.subject, item.batching.result_dtype
        assert isinstance(claim, _Claim)
        has_P = len(claim.arrays) > 1
        stored = claim.arrays[1] if has_P else element_of(dtype)
        tolerance = replace(self._tolerance, rounding=stored.rounding, step=stored.step)
        checks = judge(
            item.stack(backend),
            item.stack(backend, 1) if has_P else None,
            claim.method,
            tolerance,
            checked=_checked_rows(self._rows, item),
            stored={name: partial(item.beside, name) for name in claim.beside if name != "mask"},
            own_dtype=dtype,
        )
        findings = list(_findings(item, claim.method, tolerance, checks))
        return Computed(figures=findings, notices=[checks.warnings])

    @property
    def can_gather(self) -> bool:
        return True

    def part_of(self, figures: list[Finding], minibatches: slice) -> list[Finding]:
        start = bisect_left(figures, minibatches.start, key=attrgetter("ordinal"))
        stop = bisect_left(figures, minibatches.stop, key=attrgetter("ordinal"))
        own = figures[start:stop]
        return [finding._replace(ordinal=finding.ordinal - minibatches.start) for finding in own]

    def follow_up(self, item: WorkItem, figures: list[Finding], engine: Engine) -> list[Finding]:
        if len(item.readers) == 1:  # There is no P to explain.
            return figures
        for at, finding in enumerate(figures):
            if finding.faults.keys() & {"error", "zero"} and self._explained < MOST_EXPLAINED:
                self._explained += 1
                why = engine.read_and_run(item, partial(_explain, item, finding)).value
                figures[at] = finding._replace(explanation=why)
        return figures


def _recorded_mask(batching: Batching, pair: Pair) -> Mask | None:
    if not batching.reading.mask:
        return None
    if "mask" not in pair.beside:
        hint = "name the whole result file, or pass --mask"
        raise InputError("it was made with a mask", where=pair.second.label, hint=hint)
    return Mask(pair.beside["mask"])


def _require_matching_shapes(batching: Batching, pair: Pair) -> None:
    expected, found = batching.result_shape, pair.second.shape
    if found != expected:
        *leading, rows, cols = expected
        hints = {
            (*leading, cols, rows): "P looks transposed: it must lie the same way round as R",
            (*leading, rows, cols + 1): "P has one more column: try --append-ones",
        }
        raise InputError(
            f"P has shape {found}, but {batching.label} calls for {expected}",
            where=pair.second.label,
            hint=hints.get(found),
        )
    for array in pair.beside.values():
        if np.prod(array.shape) != np.prod(batching.row_shape):
            cause = f"its shape is {array.shape}, but the rows have shape {batching.row_shape}"
            raise InputError(cause, where=array.label)


def _checked_rows(rows: list[range] | None, item: WorkItem) -> NDArray[np.bool_]:
    batching, block = item.batching, item.block
    checked = np.ones(block.stop - block.start, bool)
    if rows:
        last = max(run.start for run in rows)
        count = batching.group_rows
        if last >= count:
            raise InputError(f"--rows asks for row {last}, but the last is {count - 1}")
        numbers = np.arange(block.start, block.stop) % batching.group_rows
        checked[:] = False
        for run in rows:
            checked |= (numbers >= run.start) & (numbers < run.stop)
    return block.stacked(checked)


def _findings(
    item: WorkItem, method: Method, tolerance: Tolerance, checks: RowChecks
) -> Iterator[Finding]:
    batching = item.batching
    block = item.block
    checked = checks.checked
    failed = checks.failed
    spreads = spreads_of(checks.errors, checked).tolist()
    worst = checks.worst_rows.tolist()
    counts = checked.sum(axis=1).tolist()
    faults = {name: rows.sum(axis=1).tolist() for name, rows in checks.faults.items()}
    for i in range(block.count):
        if counts[i]:
            offset = batching.first_row(block.first + i)
            yield Finding(
                ordinal=block.first + i,
                method=method,
                tolerance=tolerance,
                checked_rows=counts[i],
                errors=Spread._make(spreads[i]),
                worst_row=offset + worst[i],
                failed_rows=offset + failed[i].nonzero()[0],
                faults={name: rows[i] for name, rows in faults.items() if rows[i]},
            )


def _explain(item: WorkItem, finding: Finding, backend: Backend) -> Explanation | None:
    i, spare = finding.ordinal - item.block.first, item.plan.spare_bytes
    if item.in_panels or bytes_to_explain(item.block.batch, item.batching.cols) > spare:
        return None
    real = item.readers[0].real(item.block)
    if real is not None:
        real = real[i]
    R, P = item.load(0)[i], item.load(1)[i]
    return explain(backend, R, P, real, finding.method, finding.tolerance, spare)
