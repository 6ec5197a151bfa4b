"""A stack of matrices on a device: whole, or a panel at a time if it is one large matrix."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array, Backend, Operand
from precond_cli.backends.threads import ordered_map
from precond_cli.errors import InputError, NumericalError

T = TypeVar("T")
Indices = NDArray[np.intp]  # Of some rows, or of some matrices.
Fetch = Callable[[slice, slice], Array]  # The values in these rows and columns, on any device.
_NO_MATRICES = np.arange(0)


class Panel(Operand):
    """A run of whole rows of a tall matrix, or of whole columns of a wide one."""

    def __init__(self, R: "Stack", rows: slice, cols: slice) -> None:
        super().__init__(R.backend, R.backend.to_device(R.fetch(rows, cols)), R.dtype, R.is_wide)
        self.rows, self.cols = rows, cols


def is_faster_in_panels(short: int, long: int) -> bool:
    """On the CPU, a long matrix's panels stay in the caches and share the threads."""
    return long > 16 * short and 8 * short * long > 32 << 20


def shortest_useful_panel(short: int) -> int:
    """A shorter one would spend its time adding to K."""
    return min(4 * short, 4096)


def slices_of(R: Array) -> Fetch:
    return lambda rows, cols: R[:, rows, cols]


def places_within(rising: Indices, rows: slice) -> slice:
    """The part of these rising row numbers that lies among `rows`."""
    first, end = np.searchsorted(rising, [rows.start, rows.stop])
    return slice(first, end)


def _position(matrix: int, row: int | None, column: int | None) -> str:
    parts = {"matrix": matrix, "row": row, "column": column}
    return ", ".join(f"{axis} {at}" for axis, at in parts.items() if at is not None)


@dataclass(eq=False)
class Stack:
    """Rows of padding must be zero. They then add nothing to any sum, and only `real` knows."""

    backend: Backend
    shape: tuple[int, int, int]
    fetch: Fetch
    real: NDArray[np.bool_] | None = None  # (B, N): which rows are not padding, if any are.
    has_mask: bool = False  # Whether the user said so. A short last minibatch is padded too.
    panel_length: int | None = None
    panel_threads: int = 0  # The threads that share the panels.
    spare_bytes: int = 1 << 62  # The memory left for rows that have to be solved again.
    dtype: type[np.floating] = np.float64
    label: str | None = None  # The array, where work on several could fail in either.
    locate: Callable[[int, int | None, int | None], str] = field(default=_position)
    spell_row: Callable[[int, int], str] = field(default=lambda i, row: str(row))  # For notices.

    def __post_init__(self) -> None:
        count, rows, cols = self.shape
        self.is_wide, self.is_whole = rows <= cols, self.panel_length is None
        self._whole: Panel | None = None
        # `N` counts the real rows, to broadcast against (B, N). `lone` lists the matrices that have
        # no two of them. Those count as having two, to keep N−1 > 0.
        if self.real is None:
            self.N: int | Array = max(rows, 2)
            self.lone = np.arange(count) if rows < 2 else _NO_MATRICES
        else:
            self.N = self.backend.to_device(np.maximum(self.real_rows, 2.0)[:, None])
            self.lone = np.flatnonzero(self.real_rows < 2)

    @cached_property
    def real_rows(self) -> NDArray[np.intp]:
        """How many each matrix has, on the host."""
        count, rows, _ = self.shape
        return np.full(count, rows) if self.real is None else np.count_nonzero(self.real, axis=1)

    @staticmethod
    def of(backend: Backend, R: Array, **more: Any) -> "Stack":
        R = backend.to_device(R)
        return Stack(backend, R.shape, slices_of(R), **more)

    @property
    def whole(self) -> Panel:
        if self._whole is None:
            self._whole = Panel(self, slice(0, self.shape[1]), slice(0, self.shape[2]))
        return self._whole

    def map(self, work: Callable[[Panel], T]) -> Iterator[T]:
        """One pass over the panels, in order."""
        if self.panel_length is None:
            return iter([work(self.whole)])
        _, N, D = self.shape
        if self.is_wide:
            return self._map_parts(D, lambda cols: work(Panel(self, slice(0, N), cols)))
        return self.map_rows(lambda rows: work(Panel(self, rows, slice(0, D))))

    def map_rows(self, work: Callable[[slice], T]) -> Iterator[T]:
        """The same over the panels' rows, for a stack that is whole or tall."""
        return self._map_parts(self.shape[1], work)

    def _map_parts(self, length: int, work: Callable[[slice], T]) -> Iterator[T]:
        step = self.panel_length or length

        def on_device(start: int) -> T:
            with self.backend.active():
                return work(slice(start, min(start + step, length)))

        return ordered_map(on_device, range(0, length, step), self.panel_threads)

    def __iter__(self) -> Iterator[tuple[slice, slice, Array]]:
        """Each panel's rows, columns and values, in this thread."""
        alone = self if self.is_whole else replace(self, panel_threads=0)
        return alone.map(lambda panel: (panel.rows, panel.cols, panel.X))

    def sum(self, work: Callable[[Panel], Array]) -> Array:
        terms = self.map(work)
        total = next(terms)
        for term in terms:
            total += term
        return total

    def gram(self) -> Array:
        """K. Only its lower triangle can be relied on."""
        if self.is_whole or self.dtype is np.float64:
            return self.sum(self.backend.gram)
        K = self.sum(lambda panel: self.backend.gram(panel).astype(np.float64))
        return K.astype(self.dtype)  # Many float32 terms would drift.

    def row_squares(self) -> Array:
        """‖r_n‖², of shape (B, N)."""

        def of_panel(panel: Panel) -> tuple[slice, Array]:
            rr, _, _ = self.backend.row_dots(panel.X, panel.X)
            return panel.rows, rr

        squares = self.backend.xp.zeros(self.shape[:2])
        for rows, part in self.map(of_panel):
            squares[:, rows] += part
        return squares

    def matrices(self, chosen: Indices) -> "Stack":
        """Some of the matrices, in float64."""
        if self.shape[0] == 1 and self.dtype == np.float64:
            return self

        def fetch(rows: slice, cols: slice) -> Array:
            return self.fetch(rows, cols)[chosen]

        return replace(
            self,
            shape=(len(chosen), *self.shape[1:]),
            fetch=fetch,
            real=None if self.real is None else self.real[chosen],
            dtype=np.float64,
            locate=lambda i, row, column: self.locate(int(chosen[i]), row, column),
        )

    def in_single(self) -> "Stack":
        """The same matrices, to be worked on in float32."""
        single = copy(self)
        single.dtype, single._whole = np.float32, None
        return single

    def require_finite_trace(self, trace: Array) -> None:
        """The trace shows a NaN or an infinity for free, so only then is R searched."""
        finite = np.isfinite(self.backend.to_host(trace))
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

    def take(self, chosen: Indices) -> Array:
        """These rows, which are in rising order."""
        taken = self.backend.xp.empty((len(chosen), self.shape[2]))
        _, N, D = self.shape
        if self.is_whole or self.is_wide:
            for _, cols, X in self:
                taken[:, cols] = X[0, chosen]
            return taken
        step = self.panel_length or N
        starts = np.unique(chosen // step) * step  # Only of the panels that hold any of the rows.
        for start in starts.tolist():
            inside = places_within(chosen, slice(start, start + step))
            X = Panel(self, slice(start, min(start + step, N)), slice(0, D)).X
            taken[inside] = X[0, chosen[inside] - start]
        return taken

    def dot(self, V: Array) -> Array:
        """V Rᵀ."""
        C = self.backend.xp.zeros((len(V), self.shape[1]))
        for rows, cols, X in self:
            C[:, rows] += V[:, cols] @ X[0].T
        return C

    def combine(self, C: Array, of: Callable[[Array], Array] = lambda X: X) -> Array:
        """C R, or C of(R)."""
        V = self.backend.xp.zeros((len(C), self.shape[2]))
        for rows, cols, X in self:
            V[:, cols] += C[:, rows] @ of(X[0])
        return V

    def without(self, row: int) -> "Stack":
        """The same matrix with one row set to zero."""

        def fetch(rows: slice, cols: slice) -> Array:
            values = self.fetch(rows, cols).copy()
            if rows.start <= row < rows.stop:
                values[0, row - rows.start] = 0
            return values

        return replace(self, fetch=fetch)

    def runs(self, chosen: Indices) -> list[Indices]:
        """Split rows into runs for which a few products by `dot` and `combine` fit in memory."""
        bytes_per_row = 8 * (3 * self.shape[1] + 10 * self.shape[2])
        length = max(1, min(self.spare_bytes // 2, 1 << 28) // bytes_per_row)
        return [chosen[start : start + length] for start in range(0, len(chosen), length)]
