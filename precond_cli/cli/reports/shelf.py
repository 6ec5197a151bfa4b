"""Where a table's lines and their JSON wait until their order is known.

They go into SQLite's temporary database. That stays in memory up to 2 MB, and is otherwise a file
without a name, so any number of lines can be sorted within --max-memory.
"""

import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from precond_cli.cli.reports.listing import Line, natural_key
from precond_cli.errors import ResourceError

_TABLES = """
CREATE TABLE lines (number INTEGER PRIMARY KEY, figure REAL, path BLOB, name BLOB, pickled BLOB);
CREATE TABLE json (line INTEGER, text TEXT);
CREATE INDEX json_by_line ON json (line);
"""


class Shelf:
    """Each line has a number, which is its place when nothing else orders it."""

    def __init__(self) -> None:
        with _own_errors():
            self._database = sqlite3.connect("", check_same_thread=False)
            self._database.executescript(_TABLES)

    def add_json(self, number: int, text: str) -> None:
        self._change("INSERT INTO json VALUES (?, ?)", number, text)

    def add_line(self, number: int, line: Line, figure: float | None) -> None:
        path, name = natural_key(line.path), natural_key(line.name or "")
        values = number, figure, path, name, pickle.dumps(line)
        self._change("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", *values)

    def keep_first(self, count: int, sort: str | None) -> None:
        kept = f"SELECT number FROM lines ORDER BY {_order(sort)} LIMIT ?"
        self._change(f"DELETE FROM lines WHERE number NOT IN ({kept})", count)
        self._change("DELETE FROM json WHERE line NOT IN (SELECT number FROM lines)")

    def lines(self, sort: str | None) -> Iterator[tuple[int, Line]]:
        with _own_errors():
            query = f"SELECT number, pickled FROM lines ORDER BY {_order(sort)}"
            for number, pickled in self._database.execute(query):
                yield number, pickle.loads(pickled)

    def json_of(self, number: int) -> Iterator[str]:
        with _own_errors():
            query = "SELECT text FROM json WHERE line = ? ORDER BY rowid"
            for (text,) in self._database.execute(query, (number,)):
                yield text

    def _change(self, statement: str, *values: Any) -> None:
        with _own_errors():
            self._database.execute(statement, values)


def _order(sort: str | None) -> str:
    if sort is None:
        return "number"
    if sort == "name":
        return "path, name, number"
    return "figure DESC, number"  # A line without the figure comes last.


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        where, hint = "the temporary file for sorting", "set TMPDIR to a folder with room"
        raise ResourceError(str(error), where=where, hint=hint) from error
