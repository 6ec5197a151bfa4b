"""The usual check, a D×D solve for each row: solve_per_row.py R.npy P.npy."""

import sys

import numpy as np

R, P = (np.load(path).astype(np.float64) for path in sys.argv[1:])
N, D = R.shape
everything = 0.1 * (R * R).sum() / (N * D) * np.eye(D) + R.T @ R / (N - 1)
expected = np.array([np.linalg.solve(everything - np.outer(r, r / (N - 1)), r) for r in R])
print((np.linalg.norm(P - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())
