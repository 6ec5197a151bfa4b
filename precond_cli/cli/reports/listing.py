"""A line of the table of arrays, and the order in which lines are listed."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Listing(NamedTuple):
    """The values of --sort and --top."""

    sort: str | None = None
    top: int | None = None


class Line(NamedTuple):
    path: str
    name: str | None
    cells: Sequence[str]
    columns: Mapping[str, object]  # For CSV.
    keys: Mapping[str, float]  # By the values of --sort. The greatest is the worst.


def natural_key(text: str) -> bytes:
    """It sorts step2 before step10, since each number is led by the count of its digits."""
    marked = re.sub(r"0*([0-9]+)", lambda digits: f"\0{len(digits[1]):05}{digits[1]}", text)
    return marked.encode("utf-8", "surrogatepass")
