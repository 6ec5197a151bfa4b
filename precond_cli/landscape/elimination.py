"""Gaussian elimination in high precision, for matrices of any shape and rank."""

import math

from precond_cli.landscape.precise import ZERO, Matrix, Vector


class Elimination:
    """Complete pivoting, until what remains is zero or below 2^`floor`."""

    def __init__(self, matrix: Matrix, floor: float = -math.inf) -> None:
        self._work = work = [list(row) for row in matrix]
        self.rows: list[int] = []
        self.columns: list[int] = []
        rows, columns = list(range(len(work))), list(range(len(work[0]) if work else 0))
        self._width = len(columns)
        while rows and columns:
            size, row, column = max((work[i][j].size, i, j) for i in rows for j in columns)
            if size <= floor:
                break
            rows.remove(row)
            columns.remove(column)
            self.rows.append(row)
            self.columns.append(column)
            inverse = work[row][column] ** -1
            for i in rows:
                if factor := work[i][column] * inverse:
                    work[i][column] = factor
                    for j in columns:
                        work[i][j] -= factor * work[row][j]

    @property
    def rank(self) -> int:
        return len(self.rows)

    def solve(self, right: Vector) -> Vector:
        """Solve the pivots' equations for the pivots' unknowns. The other unknowns are zero."""
        pivots = list(zip(self.rows, self.columns, strict=True))
        right, solution = list(right), [ZERO] * self._width
        for k, (row, column) in enumerate(pivots):
            for i in self.rows[k + 1 :]:
                right[i] -= self._work[i][column] * right[row]
        for k, (row, column) in reversed(list(enumerate(pivots))):
            known = sum((self._work[row][j] * solution[j] for j in self.columns[k + 1 :]), ZERO)
            solution[column] = (right[row] - known) / self._work[row][column]
        return solution
