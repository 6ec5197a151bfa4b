"""A stack of matrices on a device: whole, or a panel at a time if it is one large matrix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array, Backend
from precond_cli.backends.threads import ordered_map
from precond_cli.errors import InputError, NumericalError

T = TypeVar("T")
Rows = NDArray[np.intp]


class Panel(NamedTuple):
    """A run of whole rows of a tall matrix, or of whole columns of a wide one."""

    rows: slice
    cols: slice
    X: Array


def _position(matrix: int, row: int | None, column: int | None) -> str:
    parts = {"matrix": matrix, "row": row, "column": column}
    return ", ".join(f"{axis} {at}" for axis, at in parts.items() if at is not None)


@dataclass(frozen=True, eq=False)
class Stack:
    """Rows of padding must be zero. They then add nothing to any sum, and only `counts` knows."""

    backend: Backend
    shape: tuple[int, int, int]
    fetch: Callable[[slice, slice], Array]  # The values in these rows and columns, on any device.
    counts: NDArray[np.int64] | None = None  # Each matrix's real rows, if there is padding.
    panel_length: int | None = None
    workers: int = 0  # The threads that share the panels.
    spare_bytes: int = 1 << 62  # The memory left for rows that have to be solved again.
    dtype: type[np.floating[Any]] = np.float64
    locate: Callable[[int, int | None, int | None], str] = field(default=_position)

    @staticmethod
    def of(backend: Backend, R: Array, **more: Any) -> "Stack":
        R = backend.to_device(R)
        return Stack(backend, R.shape, lambda rows, cols: R[:, rows, cols], **more)

    @property
    def is_wide(self) -> bool:
        return self.shape[1] <= self.shape[2]

    @property
    def is_whole(self) -> bool:
        return self.panel_length is None

    @cached_property
    def real_rows(self) -> NDArray[np.int64]:
        return np.full(self.shape[0], self.shape[1]) if self.counts is None else self.counts

    @cached_property
    def N(self) -> Array:
        """The real rows, to broadcast against (B, N). A lone row counts as two, to keep N−1 > 0."""
        if self.counts is None:
            return max(self.shape[1], 2)
        return self.backend.to_device(np.maximum(self.counts, 2.0)[:, None])

    @cached_property
    def whole(self) -> Panel:
        return self.panel(slice(0, self.shape[1]), slice(0, self.shape[2]))

    def panel(self, rows: slice, cols: slice) -> Panel:
        values = self.backend.to_device(self.fetch(rows, cols))
        return Panel(rows, cols, self.backend.convert(values, self.dtype))

    def map(self, work: Callable[[Panel], T]) -> Iterator[T]:
        """One pass over the panels, in order."""
        if self.panel_length is None:
            return iter([work(self.whole)])
        _, N, D = self.shape
        length, step = max(N, D), self.panel_length

        def load_and_work(start: int) -> T:
            part = slice(start, min(start + step, length))
            rows, cols = (slice(0, N), part) if self.is_wide else (part, slice(0, D))
            with self.backend.active():
                return work(self.panel(rows, cols))

        return ordered_map(load_and_work, range(0, length, step), self.workers)

    def __iter__(self) -> Iterator[Panel]:
        return (self if self.is_whole else replace(self, workers=0)).map(lambda panel: panel)

    def sum(self, work: Callable[[Panel], Array]) -> Array:
        terms = self.map(work)
        total = next(terms)
        for term in terms:
            total += term
        return total

    def gram(self) -> Array:
        """K. Only its lower triangle can be relied on."""
        return self.sum(lambda panel: self.backend.gram(self.short_side_first(panel.X)))

    def short_side_first(self, X: Array) -> Array:
        return X if self.is_wide else X.mT

    def matrices(self, chosen: Rows) -> "Stack":
        """Some of the matrices, in float64."""
        if self.shape[0] == 1 and self.dtype == np.float64:
            return self

        def fetch(rows: slice, cols: slice) -> Array:
            return self.fetch(rows, cols)[chosen]

        return replace(
            self,
            shape=(len(chosen), *self.shape[1:]),
            fetch=fetch,
            counts=None if self.counts is None else self.counts[chosen],
            dtype=np.float64,
            locate=lambda i, row, column: self.locate(int(chosen[i]), row, column),
        )

    def require_finite_trace(self, trace: NDArray[Any]) -> None:
        """The trace shows a NaN or an infinity for free, so only then is R searched."""
        finite = np.isfinite(trace)
        if not finite.all():
            self.require_finite()
            place = self.locate(int(finite.argmin()), None, None)
            raise NumericalError(
                f"the squares of the values in {place} overflow float64",
                hint="scale the input down",
            )

    def require_finite(self) -> None:
        xp = self.backend.xp
        for rows, cols, X in self:
            finite = xp.isfinite(X)
            if not finite.all():
                i, n, d = (int(at) for at in np.unravel_index(int(finite.argmin()), X.shape))
                what = "NaN" if xp.isnan(X[i, n, d]) else "infinity"
                raise InputError(f"{what} at {self.locate(i, rows.start + n, cols.start + d)}")

    # The rest is for a stack of one matrix. Vectors are the rows of V and C.

    def matrix(self, i: int) -> "Stack":
        return self.matrices(np.array([i]))

    def take(self, chosen: Rows) -> Array:
        """These rows, which are in rising order."""
        taken = self.backend.xp.empty((len(chosen), self.shape[2]))
        for rows, cols, X in self:
            inside = slice(*np.searchsorted(chosen, [rows.start, rows.stop]))
            taken[inside, cols] = X[0, chosen[inside] - rows.start]
        return taken

    def dot(self, V: Array) -> Array:
        """V Rᵀ."""
        C = self.backend.xp.zeros((len(V), self.shape[1]))
        for rows, cols, X in self:
            C[:, rows] += V[:, cols] @ X[0].T
        return C

    def combine(self, C: Array) -> Array:
        """C R."""
        V = self.backend.xp.zeros((len(C), self.shape[2]))
        for rows, cols, X in self:
            V[:, cols] += C[:, rows] @ X[0]
        return V

    def without(self, row: int) -> "Stack":
        """The same matrix with one row set to zero."""

        def fetch(rows: slice, cols: slice) -> Array:
            values = self.fetch(rows, cols).copy()
            if rows.start <= row < rows.stop:
                values[0, row - rows.start] = 0
            return values

        return replace(self, fetch=fetch)

    def runs(self, chosen: Rows) -> list[Rows]:
        """Split rows into runs for which a few products by `dot` and `combine` fit in memory."""
        bytes_per_row = 8 * (3 * self.shape[1] + 10 * self.shape[2])
        length = max(1, min(self.spare_bytes // 2, 1 << 28) // bytes_per_row)
        return [chosen[start : start + length] for start in range(0, len(chosen), length)]
