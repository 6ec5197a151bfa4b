"""Inputs for the benchmarks, and the error of a result."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def label(shape):
    return "×".join(map(str, shape))


def make(shape):
    """Seeded Gaussian float32 values, drawn in parallel."""
    R = np.empty(math.prod(shape), np.float32)
    length = 1 << 22

    def fill(start):
        np.random.default_rng(start).standard_normal(
            dtype=np.float32, out=R[start : start + length]
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, R.size, length)))
    return R.reshape(shape)


def saved(folder, shape):
    path = folder / f"R-{'x'.join(map(str, shape))}.npy"
    if not path.exists():
        np.save(path, make(shape))
    return path


def last_matrix(stack):
    return stack[(-1,) * (stack.ndim - 2)]


class Truth:
    """Three rows of a stack's last matrix at α = 0.1, each by its own float64 solve."""

    def __init__(self, R, xp=np):
        R = xp.asarray(last_matrix(R)).astype(np.float64)
        N, D = R.shape
        self.rows = [0, N // 2, N - 1]
        shift = 0.1 * float((R * R).sum()) * (N - 1) / (N * D)
        K = (R @ R.T if N <= D else R.T @ R) + shift * xp.eye(min(N, D))
        solved = []
        for n in self.rows:
            if N <= D:
                keep = xp.arange(N) != n
                weights = xp.linalg.solve(K[keep][:, keep], K[keep, n])
                solved.append((R[n] - weights @ R[keep]) / shift)
            else:
                solved.append(xp.linalg.solve(K - xp.outer(R[n], R[n]), R[n]))
        self.xp, self.P = xp, (N - 1) * xp.stack(solved)

    def error(self, P):
        xp, norm = self.xp, self.xp.linalg.norm
        found = xp.asarray(last_matrix(P)[self.rows])
        return float((norm(found - self.P, axis=1) / norm(self.P, axis=1)).max())


def timed(seconds, error, unit=1):
    """A table's cell. A result that disagrees with the definition has no time worth printing."""
    assert error < 1e-2, error
    return f"{seconds * unit:.3g} ({error:.0e})"
