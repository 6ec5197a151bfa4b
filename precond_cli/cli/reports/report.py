"""Text for people and JSON for programs: Rich on a terminal, plain text in a pipe."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, TextIO

from precond_cli.display.terminal import console_of
from precond_cli.errors import (
    GpuError,
    InputError,
    Notice,
    PrecondError,
    error_context,
    spell_parameters,
)

if TYPE_CHECKING:
    from rich.console import Console

_OBJECTS_AT_ONCE = 256
_as_json = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def number(value: float, digits: int = 4) -> str:
    return f"{value + 0.0:.{digits}g}"  # Adding zero turns -0 into 0.


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def json_lines(objects: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """Texts of whole lines. Each is short, however many objects there are."""
    lines = (_as_json(each) + "\n" for each in objects)
    while text := "".join(islice(lines, _OBJECTS_AT_ONCE)):
        yield text


def wrote(paths: Sequence[str]) -> str:
    names = ["standard output" if path == "-" else path for path in paths]
    return f"Wrote {' and '.join(names) if len(names) <= 2 else counted(len(names), 'file')}."


def flag(parameter: str) -> str:
    return {"lam": "--lambda", "variables": "--vars"}.get(
        parameter, f"--{parameter}".replace("_", "-")
    )


def in_flags(text: str) -> str:
    return spell_parameters(text, flag)


def error(problem: PrecondError) -> None:
    message, hint = problem.worded(flag)
    hint = hint or ("try --device cpu" if isinstance(problem, GpuError) else None)
    print(f"precond: error: {printable(message)}", file=sys.stderr)
    if not hint:
        return
    for line in f"hint: {hint}".split("\n"):
        print(f"  {printable(line)}", file=sys.stderr)


def notify(notice: Notice) -> None:
    warn(in_flags(notice.text))


def warn(message: str) -> None:
    print(f"precond: warning: {printable(message)}", file=sys.stderr)


class Report:
    """A command's report. `record` prints only with --json, and the other methods only without."""

    def __init__(
        self, *, as_json: bool, quiet: bool, as_csv: bool = False, to_stderr: bool = False
    ) -> None:
        if as_json and as_csv:
            raise InputError("--json and --csv cannot both be given")
        self.is_quiet = quiet
        self.wants_json = as_json and not quiet
        self.wants_csv = as_csv and not quiet
        self.wants_text = not (as_json or as_csv or quiet)
        self._to_stderr = to_stderr
        self.is_on_terminal = self._stream.isatty()

    @property
    def _stream(self) -> TextIO:
        # Looked up each time, because a progress bar swaps these to print above itself.
        return sys.stderr if self._to_stderr else sys.stdout

    def record(self, fields: Mapping[str, Any]) -> None:
        self.records([fields])

    def records(self, objects: Iterable[Mapping[str, Any]]) -> None:
        if self.wants_json:
            for text in json_lines(objects):
                self.write(text)

    def csv(self, cells: Iterable[object]) -> None:
        import csv

        csv.writer(self, lineterminator="\n").writerow(map(_inert, cells))

    def write(self, text: str) -> None:
        with self._writing():
            self._stream.write(text)
            self._stream.flush()

    def _writing(self) -> AbstractContextManager[None]:
        """Without this, a full disk would be blamed on the input that is being read."""
        return error_context("standard error" if self._to_stderr else "standard output")

    def line(self, text: str = "", style: str = "") -> None:
        if not self.wants_text:
            return
        if self.is_on_terminal:
            with self._writing():
                console_of(self._stream).print(printable(text), style=style)
        else:
            self.write(printable(text) + "\n")

    def fields(self, pairs: Sequence[tuple[str, str]]) -> None:
        """Labelled values, one to a line."""
        self.table(None, pairs)

    def table(self, headers: Sequence[str] | None, rows: Sequence[Sequence[str]]) -> None:
        if not self.wants_text or not rows:
            return
        cells = [[printable(cell) for cell in row] for row in rows]
        titles = headers and [printable(header) for header in headers]
        if self.is_on_terminal:
            with self._writing():
                _print_rich_table(console_of(self._stream), titles, cells)
            return
        lines = [titles, *cells] if titles else cells
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        self.write("\n".join(text) + "\n")


def _inert(cell: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    if not isinstance(cell, str):
        return cell
    is_risky = cell.lstrip().startswith(("=", "+", "-", "@")) and len(cell) > 1
    return f"'{printable(cell)}" if is_risky else printable(cell)


def _print_rich_table(
    console: "Console", headers: Sequence[str] | None, rows: Sequence[Sequence[str]]
) -> None:
    from rich import box
    from rich.padding import Padding
    from rich.table import Table

    rule = box.SIMPLE_HEAD if headers else None
    table = Table(box=rule, show_header=bool(headers), show_edge=False, pad_edge=False)
    for header in headers or ("", ""):
        table.add_column(header, overflow="fold")
    if not headers:
        table.columns[0].style, table.columns[0].no_wrap = "cyan", True
    elif max(len(row[0]) for row in rows) < 0.55 * console.width:
        table.columns[0].no_wrap = True  # So that a name can be copied.
    for row in rows:
        table.add_row(*row)
    console.print(Padding(table, (0, 0, 0, 2), expand=False))


def restore_cursor() -> None:
    """Undo a progress bar's hiding of the cursor. Safe in a signal handler."""
    if os.isatty(2):
        with suppress(OSError):
            os.write(2, b"\x1b[?25h\n")
