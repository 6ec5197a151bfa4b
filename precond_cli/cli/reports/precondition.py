"""The report of `precond precondition`: a card for one array, a table for many, or JSON."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.cli.reports import describe, report
from precond_cli.cli.reports.describe import MOST_LINES, span
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.errors import ExitCode
from precond_cli.formats.base import UNNAMED
from precond_cli.jobs.runner.batch import Event, TaskResult
from precond_cli.jobs.runner.minibatches import Batching
from precond_cli.jobs.summary import ROWS_NAMED, Summary

WARNINGS_OF_A_KIND = 3
_BARS = "▁▂▃▄▅▆▇█"
_PICTURE_WIDTH = 40


class Totals:
    """The ranges of what many blocks gave, in constant memory."""

    def __init__(self, first: Summary) -> None:
        self.first, self.batching = first, first.batching
        self.matrices = 0
        self.devices: dict[str, None] = {}
        self.ranges: dict[str, tuple[float, float]] = {}
        self.top_rows: list[tuple[float, int, int]] = []

    def add(self, summary: Summary) -> None:
        self.matrices += len(summary.rows)
        self.devices[summary.device] = None
        self.top_rows = sorted(self.top_rows + summary.top_rows, key=lambda top: -top[0])
        del self.top_rows[ROWS_NAMED:]
        lam = summary.lam if summary.row_lambda is None else summary.row_lambda
        values = {"λ": lam, "scale": summary.scale, "γ": summary.gamma, "β": summary.beta}
        if summary.eigenvalues is not None and summary.rows.any():
            spectra = summary.eigenvalues[summary.rows > 0]
            values["eigenvalues"] = np.array([np.nanmin(spectra), np.nanmax(spectra)])
            values["condition"] = spectra[:, 0] / np.nanmin(spectra, axis=1)
        for name, found in values.items():
            least, greatest = self.ranges.get(name, (np.inf, -np.inf))
            self.ranges[name] = min(least, found.min()), max(greatest, found.max())

    def span(self, name: str) -> str:
        return span(*self.ranges[name]) if name in self.ranges else ""


class Reporter:
    def __init__(
        self,
        out: Report,
        tasks: int,
        show_progress: Callable[[float | None], None],
        *,
        keep_going: bool,
    ) -> None:
        self._out, self._tasks, self._keep_going = out, tasks, keep_going
        self._show_progress = show_progress
        self._arrays: list[Totals] = []  # The first few.
        self._overall: Totals | None = None
        self._array_count = 0
        self._outcomes: Counter[str] = Counter()
        self._cautions: Counter[str] = Counter()
        self._notes: list[str] = []
        self._written: list[str] = []
        self._exit_code = ExitCode.DONE

    def tell(self, event: Event) -> None:
        if isinstance(event, Summary):
            self._add(event)
        elif isinstance(event, TaskResult):
            self._conclude(event)
        else:
            self._caution(event.split(": ")[-1].split()[0], event)

    def _add(self, summary: Summary) -> None:
        batching = summary.batching
        for i, kind, message in summary.cautions:
            if self._cautions[kind] < WARNINGS_OF_A_KIND:
                message = f"{describe.matrix(batching, summary.first + i)}: {message}"
            self._caution(kind, message)
        if self._out.wants_json:
            self._out.record(*_records(summary))
        if self._out.wants_text:
            if summary.first == 0:
                self._array_count += 1
                if self._array_count <= MOST_LINES:
                    self._arrays.append(Totals(summary))
            if self._array_count <= MOST_LINES:
                self._arrays[-1].add(summary)
            self._overall = self._overall or Totals(summary)
            self._overall.add(summary)
        if self._tasks == 1 and batching.name is None:
            self._show_progress((summary.first + len(summary.rows)) / batching.count)

    def _caution(self, kind: str, message: str) -> None:
        self._cautions[kind] += 1
        if self._cautions[kind] > WARNINGS_OF_A_KIND:
            return
        if kind == "dominant":  # Usual in real networks: a remark, not a warning.
            self._notes.append(message)
        else:
            report.warn(message)

    def _conclude(self, outcome: TaskResult) -> None:
        task, error, skipped = outcome
        if error and not self._keep_going:
            raise error
        if error:
            report.error(error)
            self._exit_code = max(self._exit_code, error.exit_code)
            self._out.record(
                {"input": task.inputs[0], "error": str(error), "exit": error.exit_code}
            )
        elif not skipped:
            self._written += (target.path for target in task.targets)
        self._outcomes["failed" if error else "skipped" if skipped else "done"] += 1
        self._show_progress(self._outcomes.total() / self._tasks)

    def finish(self) -> ExitCode:
        out, unsaid = (
            self._out,
            self._cautions - Counter(dict.fromkeys(self._cautions, WARNINGS_OF_A_KIND)),
        )
        more_notes = unsaid.pop("dominant", 0)
        if unsaid:
            report.warn(f"and {unsaid.total():,} more like these")
        if self._overall and self._array_count == 1:
            out.line(self._overall.batching.label, style="bold")
            out.fields(list(_card(self._overall)))
        elif self._overall:
            self._print_table(self._overall)
        for note in self._notes:
            out.line(f"Note: {note.removeprefix(self._sole_label())}.", style="yellow")
        if more_notes:
            out.line(f"Note: so it is in {more_notes:,} more.", style="yellow")
        if self._written:
            out.line(report.wrote(self._written), style="green")
        if skipped := self._outcomes["skipped"]:
            out.line(f"Skipped {counted(skipped, 'input')}: already done.")
        if failed := self._outcomes["failed"]:
            report.warn(f"{failed:,} of {counted(self._tasks, 'input')} failed")
        if not self._tasks:
            out.line("This shard has no inputs.")
        return self._exit_code

    def _sole_label(self) -> str:
        return f"{self._arrays[0].batching.label}: " if self._array_count == 1 else ""

    def _print_table(self, overall: Totals) -> None:
        settings = overall.batching.settings
        is_one_file = self._tasks == 1 and len({t.batching.path for t in self._arrays}) == 1
        self._out.line(
            f"{overall.batching.path}: " * is_one_file + f"{counted(self._array_count, 'array')}, "
            f"{counted(overall.matrices, 'matrix', 'matrices')}, "
            f"{describe.method(settings)}, on {' and '.join(overall.devices)}",
            style="bold",
        )
        columns = ["λ", "γ", "β", *["scale"] * settings.rescale, *["condition"] * settings.eigs]
        rows = [
            [*_name_and_reading(totals.batching, is_one_file), *map(totals.span, columns)]
            for totals in self._arrays
        ]
        if self._array_count > MOST_LINES:
            rows[MOST_LINES // 2 :] = [
                [f"all {self._array_count:,}", "", *map(overall.span, columns)]
            ]
        self._out.table(["array", "read as", *columns], rows)


def _name_and_reading(batching: Batching, is_one_file: bool) -> tuple[str, str]:
    name = (batching.name or UNNAMED) if is_one_file else batching.label
    size = describe.shape((batching.batch, batching.cols))
    return name, f"{batching.count:,} of {size}" if batching.index_shape else size


def _card(totals: Totals) -> Iterator[tuple[str, str]]:
    batching, first, settings = totals.batching, totals.first, totals.batching.settings
    is_one = totals.matrices == 1
    yield "read as", describe.reading(batching)
    if is_one and settings.mask:
        yield "real rows", f"{first.rows[0]:,}"
    yield (
        "device",
        " and ".join(totals.devices) + ", single precision" * (settings.precision == "single"),
    )
    origin = f"α = {number(settings.alpha, 7)}" if settings.alpha else "fixed"
    yield "λ", f"{totals.span('λ')} ({origin}{', per row' * settings.per_row_lambda})"
    if settings.rescale:
        yield "scale", totals.span("scale")
    for name, spread in (("γ", first.gamma), ("β", first.beta)):
        yield name, totals.span(name) + f", median {number(spread[0, 1])}" * is_one
    places = [
        f"row {row}"
        + f" of {batching.indices(ordinal, 1)[0]}" * (not is_one)
        + f" ({number(beta)})"
        for beta, ordinal, row in totals.top_rows
    ]
    if places:
        yield "largest β", ", ".join(places)
    if "condition" not in totals.ranges:
        return
    least, greatest = totals.ranges["eigenvalues"]
    side = "G" if (first.rows[0] if is_one else batching.batch) >= batching.cols else "S"
    yield f"eigenvalues of {side}", f"{number(greatest)} down to {number(least)}"
    yield "condition", totals.span("condition")
    if is_one and first.eigenvalues is not None:
        yield "spectrum", f"{_picture(_real(first.eigenvalues[0]))} (log scale)"


def _real(eigenvalues: NDArray[Any]) -> NDArray[Any]:
    real: NDArray[Any] = eigenvalues[~np.isnan(eigenvalues)]
    return real


def _picture(eigenvalues: NDArray[Any]) -> str:
    at = np.linspace(0, len(eigenvalues) - 1, min(_PICTURE_WIDTH, len(eigenvalues)))
    heights = np.log(eigenvalues[at.round().astype(int)] / eigenvalues[-1])
    levels = heights / max(heights[0], 1e-3) * (len(_BARS) - 1)
    return "".join(_BARS[round(level)] for level in levels)


def _records(summary: Summary) -> list[dict[str, Any]]:
    batching = summary.batching
    records = describe.identities(batching, summary.first, len(summary.rows))
    columns = (summary.rows, summary.lam, summary.scale, summary.gamma, summary.beta)
    common = {"cols": batching.cols, "alpha": batching.settings.alpha}
    for record, rows, lam, scale, gamma, beta in zip(
        records, *(column.tolist() for column in columns), strict=True
    ):
        record |= {"rows": rows, **common, "lambda": lam, "scale": scale, "device": summary.device}
        record |= {"gamma": describe.spread(gamma), "beta": describe.spread(beta), "warnings": []}
    for i, _, message in summary.cautions:
        records[i]["warnings"].append(message)
    if summary.row_lambda is not None:
        for record, spread in zip(records, summary.row_lambda.tolist(), strict=True):
            record["row_lambda"] = describe.spread(spread)
    if summary.eigenvalues is not None:
        for record, values in zip(records, map(_real, summary.eigenvalues), strict=True):
            condition = describe.finite(values[0] / values[-1]) if len(values) else None
            record |= {"eigenvalues": values.tolist(), "condition": condition}
    return records
