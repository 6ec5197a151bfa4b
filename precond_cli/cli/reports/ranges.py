"""The least and the greatest of each figure, added up over blocks and over arrays."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.cli.reports import describe


class Range(NamedTuple):
    """Two numbers, or two arrays where an axis was kept. NaN where there was nothing else."""

    least: Any
    greatest: Any


class Ranges(dict[str, Range]):
    """By the figure's name. NaN does not count."""

    def add(self, figures: Mapping[str, NDArray[Any]], over: tuple[int, ...] | None = None) -> None:
        """`over` are the axes to reduce, and all by default."""
        for name, values in figures.items():
            self._widen(name, Range(np.fmin.reduce(values, over), np.fmax.reduce(values, over)))

    def merge(self, other: "Ranges") -> None:
        for name, range_of_other in other.items():
            self._widen(name, range_of_other)

    def _widen(self, name: str, new: Range) -> None:
        old = self.get(name)
        if old is not None:
            new = Range(np.fmin(old.least, new.least), np.fmax(old.greatest, new.greatest))
        self[name] = new

    def has(self, name: str) -> bool:
        return name in self and not math.isnan(self[name].least)

    def span(self, name: str) -> str:
        return describe.span(*self[name]) if self.has(name) else ""

    def columns(self, *names: str) -> dict[str, float | None]:
        """For CSV."""
        columns = {}
        for name in names:
            least, greatest = self.get(name, (math.nan, math.nan))
            columns[f"{name}_min"] = describe.finite(least)
            columns[f"{name}_max"] = describe.finite(greatest)
        return columns

    @property
    def greatest(self) -> dict[str, float]:
        return {name: float(self[name].greatest) for name in self if self.has(name)}
