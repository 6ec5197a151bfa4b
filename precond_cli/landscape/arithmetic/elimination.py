"""Linear equations in high precision."""

import math

from precond_cli.landscape.arithmetic.precise import ZERO, Matrix, Vector


class Elimination:
    """Gaussian elimination at any shape and rank, until what remains is zero or below 2^`floor`.

    Each pivot is the largest entry left. `rows` and `columns` say where they were, in order.
    """

    def __init__(self, matrix: Matrix, floor: float = -math.inf) -> None:
        work = [list(row) for row in matrix]
        self._work = work
        self._width = len(work[0]) if work else 0
        self.rows: list[int] = []
        self.columns: list[int] = []
        rows_left = list(range(len(work)))
        columns_left = list(range(self._width))
        while rows_left and columns_left:
            size, row, column = max(
                (work[i][j].size, i, j) for i in rows_left for j in columns_left
            )
            if size <= floor:
                break
            rows_left.remove(row)
            columns_left.remove(column)
            self.rows.append(row)
            self.columns.append(column)
            inverse = work[row][column] ** -1
            for i in rows_left:
                factor = work[i][column] * inverse
                if factor:
                    work[i][column] = factor  # Kept for `solve`, in place of the zero.
                    for j in columns_left:
                        work[i][j] -= factor * work[row][j]

    @property
    def rank(self) -> int:
        return len(self.rows)

    def solve(self, right: Vector) -> Vector:
        """Solve the pivots' equations for the pivots' unknowns. The other unknowns are zero."""
        pivots = list(zip(self.rows, self.columns, strict=True))
        right = list(right)
        for k, (row, column) in enumerate(pivots):
            for i in self.rows[k + 1 :]:
                right[i] -= self._work[i][column] * right[row]
        solution = [ZERO] * self._width
        for k, (row, column) in reversed(list(enumerate(pivots))):
            known = sum((self._work[row][j] * solution[j] for j in self.columns[k + 1 :]), ZERO)
            solution[column] = (right[row] - known) / self._work[row][column]
        return solution
