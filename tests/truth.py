"""The slow twin: the definition, literally, and the inputs that are hard for the fast one."""

from pathlib import Path

import h5py
import mpmath
import numpy as np

ROOT = Path(__file__).parents[1]
DUMPS = sorted((ROOT / "sample_data").glob("[dw]*_*.npy"))
KALDI_CASES = ROOT / "tests/data/kaldi-cases.h5"


def leave_one_out(R, alpha=0.1, lam=None, rescale=False, per_row_lambda=False, rows=None):
    """A float64 solve per row, polished by residuals in extended precision."""
    R = np.asarray(R, np.float64)
    N, D = R.shape
    if N == 1 or not R.any():
        return R.copy()
    P = []
    for n in range(N) if rows is None else rows:
        others = np.delete(R, n, axis=0)
        trace, count = ((others**2).sum(), N - 1) if per_row_lambda else ((R**2).sum(), N)
        shift = lam or alpha * max(trace, 1e-20) / (count * D)
        A = shift * np.eye(D) + others.T @ others / (N - 1)
        p = np.linalg.solve(A, R[n])
        if D <= 100:
            precise = others.astype(np.longdouble)
            for _ in range(3):
                residual = R[n] - shift * p - precise.T @ (precise @ p) / (N - 1)
                p += np.linalg.solve(A, residual.astype(np.float64))
        P.append(p)
    P = np.array(P)
    return P * (np.linalg.norm(R) / np.linalg.norm(P)) if rescale else P


def exactly(R, lam=None, alpha=None):
    """The definition in 90 digits."""
    with mpmath.workdps(90):
        rows = [mpmath.matrix(r.tolist()) for r in R.astype(float)]
        everything = sum((r * r.T for r in rows), mpmath.zeros(R.shape[1]))
        lam = lam or alpha * sum(everything[d, d] for d in range(R.shape[1])) / R.size
        identity, others = mpmath.eye(R.shape[1]), len(R) - 1
        solved = (
            mpmath.lu_solve(lam * identity + (everything - r * r.T) / others, r) for r in rows
        )
        return np.array([list(map(float, p)) for p in solved])


def row_errors(P, expected):
    P, expected = np.asarray(P, np.float64), np.asarray(expected, np.float64)
    assert P.shape == expected.shape
    size = np.linalg.norm(expected, axis=-1)
    return np.linalg.norm(P - expected, axis=-1) / np.maximum(size, 1e-300)


def worst_error(P, expected):
    return row_errors(P, expected).max()


def float32_formula(R, alpha):
    """The formula as people copy it."""
    N, D = R.shape
    lam = np.float32(alpha) * (R * R).sum() / (N * D)
    Q = R @ np.linalg.inv(lam * np.eye(D, dtype=np.float32) + R.T @ R / (N - 1))
    gamma = (R * Q).sum(axis=1, keepdims=True)
    return Q * (1 + gamma / (N - 1 - gamma))


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def hard_cases(shapes=((70, 24), (24, 70)), seed=0):
    cases = {
        "N=D": gaussian(40, 40, seed=seed),
        "N=D+1": gaussian(41, 40, seed=seed),
        "D=1": gaussian(30, 1, seed=seed),
        "N=2": gaussian(2, 9, seed=seed),
    }
    for N, D in shapes:
        R = gaussian(N, D, seed=seed)
        row_is = np.arange(N)[:, None]
        near_copies = R[:1] + 1e-3 * R * (row_is > 1)
        kinds = {
            "plain": R,
            "outlier-1e3": R * np.where(row_is == 3, 1e3, 1),
            "outlier-1e6": R * np.where(row_is == 3, 1e6, 1),
            "two-outliers": R * np.where(row_is % (N - 2) == 1, 1e4, 1),
            "low-rank": R[:, :3] @ gaussian(3, D, seed=seed + 1),
            "repeated-rows": R[np.arange(N) % 5],
            "near-copies": near_copies,
            "large-mean": R + 1000,
            "near-1e20": R * 1e20,
            "graded-rows": R * np.logspace(0, -12, N)[:, None],
            "graded-columns": R * np.logspace(0, -6, D),
            "lonely-column": R * ((row_is == 5) | (np.arange(D) > 0)),
            "zero-rows": R * (row_is % 4 > 0),
        }
        cases |= {f"{kind}-{N}x{D}": X.astype(np.float32) for kind, X in kinds.items()}
    return cases


def kaldi_cases():
    """name: (R, Kaldi's P, the keyword arguments)."""
    with h5py.File(KALDI_CASES) as file:
        return {name: (g["R"][:], g["P"][:], _arguments(**g.attrs)) for name, g in file.items()}


def _arguments(mode, value):
    if mode == "lambda":
        return {"lam": float(value)}
    return {"alpha": float(value), "rescale": mode == "alpha-rescaled"}


def flags(alpha=None, lam=None, rescale=False, per_row_lambda=False):
    chosen = ["--alpha", alpha] if lam is None else ["--lambda", lam]
    return chosen + ["--rescale"] * rescale + ["--per-row-lambda"] * per_row_lambda


def solve_in_row_span(R, alpha, rows=None):
    """`leave_one_out` for a wide R, rotated into N columns first to keep the solves small."""
    (N, D), basis = R.shape, np.linalg.qr(R.T.astype(np.float64))[0]
    return leave_one_out(R @ basis, alpha * N / D, rows=rows) @ basis.T
