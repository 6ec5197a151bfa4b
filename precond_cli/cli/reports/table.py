"""The table with a line for each array: in order, cut short, and as text, CSV or JSON."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from precond_cli.cli.reports.report import Report, counted
from precond_cli.errors import InputError
from precond_cli.formats.base import UNNAMED, label_of

LINES_ON_A_TERMINAL = 50
_LINES_AT_ONCE = 10_000


class Listing(NamedTuple):
    sort: str | None = None
    top: int | None = None


class Line(NamedTuple):
    path: str
    name: str | None
    cells: Sequence[str]
    columns: Mapping[str, object]  # For CSV.
    keys: Mapping[str, float]  # By the values of --sort. The greatest is the worst.


class Table:
    """It holds only the lines that it may still have to print."""

    def __init__(self, out: Report, listing: Listing, keys: Sequence[str]) -> None:
        """The first of the `keys` says which lines a terminal keeps."""
        if listing.sort not in (None, "name", *keys):
            known = ", ".join(["name", *keys])
            raise InputError(f"this command can --sort by {known}, not by {listing.sort!r}")
        if listing.top is not None and listing.top < 1:
            raise InputError(f"--top must be at least 1, not {listing.top}")
        self.headers: Sequence[str] = ()
        self.count = 0
        self._out, self._sort, self._most = out, listing.sort, listing.top
        self._may_cut = out.is_on_terminal and out.wants_text and not listing.top
        self._worst = next(iter(keys), None)
        self.is_arranged = listing != Listing()
        self._held: list[tuple[Line, list[Mapping[str, Any]]]] = []
        self._records: list[Mapping[str, Any]] = []
        self._paths: set[str] = set()  # Two are enough to know that there are several.
        self._has_begun = False

    @property
    def wants_lines(self) -> bool:
        out = self._out
        return out.wants_text or out.wants_csv or (out.wants_json and self.is_arranged)

    @property
    def _only_path(self) -> str | None:
        return next(iter(self._paths)) if len(self._paths) == 1 else None

    def title(self, text: str) -> None:
        path = self._only_path
        self._out.line(f"{path}: {text}" if path else text, style="bold")

    def begin_array(self) -> None:
        self._records = []

    def records(self, objects: Iterable[Mapping[str, Any]]) -> None:
        """The JSON of the array that is under way, which goes where its line goes."""
        if self._out.wants_json and self.is_arranged:
            self._records += objects
        else:
            self._out.records(objects)

    def add(self, line: Line) -> None:
        self.count += 1
        if len(self._paths) < 2:
            self._paths.add(line.path)
        self._held.append((line, self._records))
        self.begin_array()
        if self._may_cut and self.count > LINES_ON_A_TERMINAL:
            self._sort, self._most = self._sort or self._worst, LINES_ON_A_TERMINAL
        if self._most and len(self._held) > 2 * self._most:
            self._arrange()
        is_due = self._out.wants_csv or len(self._held) > _LINES_AT_ONCE
        if is_due and not self.is_arranged:
            self._print(by_name=False)

    def finish(self, total: Sequence[str] | None = None) -> None:
        """`total` holds the cells of a last line for all arrays, where there are many."""
        self._arrange()
        shown = len(self._held)
        is_many = self.count > min(self._most or math.inf, LINES_ON_A_TERMINAL)
        last = [[f"all {self.count:,}", *total]] if total and is_many else []
        self._print(last, by_name=bool(self._only_path) and not self._has_begun)
        if self._may_cut and self._most:
            which = f"worst by {self._sort}" if self._sort not in (None, "name") else "first"
            rest = f"--top {self.count} or --csv gives all"
            self._out.line(
                f"These are the {shown} {which} of {counted(self.count, 'array')}; {rest}."
            )

    def _arrange(self) -> None:
        if self._sort == "name":
            self._held.sort(key=lambda held: (_natural(held[0].path), _natural(held[0].name or "")))
        elif key := self._sort:
            self._held.sort(key=lambda held: -held[0].keys.get(key, -math.inf))
        del self._held[self._most or len(self._held) :]

    def _print(self, last: Sequence[Sequence[str]] = (), *, by_name: bool) -> None:
        out, rows = self._out, []
        for line, records in self._held:
            if out.wants_csv:
                if not self._has_begun:
                    out.csv(["input", "name", *line.columns])
                out.csv([line.path, line.name, *line.columns.values()])
            self._has_begun = True
            out.records(records)
            label = label_of(line.path, line.name)
            rows.append([(line.name or UNNAMED) if by_name else label, *line.cells])
        out.table(["array", *self.headers], [*rows, *last])
        self._held.clear()


def _natural(text: str) -> list[Any]:
    """step2 comes before step10."""
    parts = re.split(r"0*([0-9]+)", text)
    return [(len(part), part) if i % 2 else part for i, part in enumerate(parts)]
