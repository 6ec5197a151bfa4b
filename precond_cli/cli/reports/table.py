"""The table with a line for each array: in order, cut short, and as text, CSV or JSON."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from precond_cli.cli.reports.listing import Line, Listing
from precond_cli.cli.reports.report import Report, counted, json_lines
from precond_cli.errors import InputError
from precond_cli.formats.base import UNNAMED, label_of

if TYPE_CHECKING:
    from precond_cli.cli.reports.shelf import Shelf

LINES_ON_A_TERMINAL = 50
_LINES_AT_ONCE = 10_000  # Of text, whose columns are as wide as the widest cell among them.
_LINES_BETWEEN_CUTS = 1000


class Table:
    """Lines are printed as they come, unless they are to be sorted or cut. Those are shelved."""

    def __init__(self, out: Report, listing: Listing, keys: Sequence[str]) -> None:
        """The first of the `keys` says which lines a terminal keeps."""
        if listing.sort not in (None, "name", *keys):
            known = ", ".join(["name", *keys])
            raise InputError(f"this command can --sort by {known}, not by {listing.sort!r}")
        if listing.top is not None and listing.top < 1:
            raise InputError(f"--top must be at least 1, not {listing.top}")
        self.headers: Sequence[str] = ()
        self.count = 0
        self.is_arranged = listing != Listing()
        self._out = out
        self._sort, self._most = listing
        self._may_cut = out.is_on_terminal and out.wants_text and not listing.top
        self._figure = listing.sort or next(iter(keys), None)
        self._number = 0  # Of the array that is under way. One that fails leaves a gap.
        self._unprinted: list[Line] = []
        self._paths: set[str] = set()  # Two are enough to know that there are several.
        self._has_printed = False

    @property
    def wants_lines(self) -> bool:
        out = self._out
        return out.wants_text or out.wants_csv or (out.wants_json and self.is_arranged)

    @property
    def _only_path(self) -> str | None:
        return next(iter(self._paths)) if len(self._paths) == 1 else None

    @property
    def _is_shelving(self) -> bool:
        return self.is_arranged or self._may_cut

    @cached_property
    def _shelf(self) -> "Shelf":
        from precond_cli.cli.reports.shelf import Shelf

        return Shelf()

    def title(self, text: str) -> None:
        path = self._only_path
        self._out.line(f"{path}: {text}" if path else text, style="bold")

    def begin_array(self) -> None:
        self._number += 1

    def records(self, objects: Iterable[Mapping[str, Any]]) -> None:
        """The JSON of the array that is under way, which goes where its line goes."""
        if self._out.wants_json and self.is_arranged:
            for text in json_lines(objects):
                self._shelf.add_json(self._number, text)
        else:
            self._out.records(objects)

    def add(self, line: Line) -> None:
        self.count += 1
        if len(self._paths) < 2:
            self._paths.add(line.path)
        if not self._is_shelving:
            self._queue(line, by_name=False)
            return
        self._shelf.add_line(self._number, line, line.keys.get(self._figure or ""))
        self.begin_array()
        if self._may_cut and self.count > LINES_ON_A_TERMINAL:
            self._sort, self._most = self._figure, LINES_ON_A_TERMINAL
        if self._most and self.count % (self._most + _LINES_BETWEEN_CUTS) == 0:
            self._shelf.keep_first(self._most, self._sort)

    def finish(self, total: Sequence[str] | None = None) -> None:
        """`total` holds the cells of a last line for all arrays, where there are many."""
        by_name = bool(self._only_path) and not self._has_printed
        if self._is_shelving:
            self._empty_shelf(by_name=by_name)
        is_many = self.count > min(self._most or math.inf, LINES_ON_A_TERMINAL)
        last = [[f"all {self.count:,}", *total]] if total and is_many else []
        self._print_text(last, by_name=by_name)
        if self._may_cut and self._most:
            which = f"worst by {self._sort}" if self._sort not in (None, "name") else "first"
            rest = f"--top {self.count} or --csv gives all"
            self._out.line(
                f"These are the {self._most} {which} of {counted(self.count, 'array')}; {rest}."
            )

    def _empty_shelf(self, *, by_name: bool) -> None:
        if self._most and self._most < self.count:
            self._shelf.keep_first(self._most, self._sort)
        for number, line in self._shelf.lines(self._sort):
            if self._out.wants_json:
                for text in self._shelf.json_of(number):
                    self._out.write(text)
            else:
                self._queue(line, by_name=by_name)

    def _queue(self, line: Line, *, by_name: bool) -> None:
        if self._out.wants_csv:
            if not self._has_printed:
                self._out.csv(["input", "name", *line.columns])
            self._out.csv([line.path, line.name, *line.columns.values()])
            self._has_printed = True
            return
        if len(self._unprinted) == _LINES_AT_ONCE:
            self._print_text(by_name=by_name)
        self._unprinted.append(line)

    def _print_text(self, last: Sequence[Sequence[str]] = (), *, by_name: bool) -> None:
        rows = []
        for line in self._unprinted:
            subject = (line.name or UNNAMED) if by_name else label_of(line.path, line.name)
            rows.append([subject, *line.cells])
        self._out.table(["array", *self.headers], [*rows, *last])
        self._unprinted.clear()
        self._has_printed = True
