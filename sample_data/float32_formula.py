"""The formula as it is usually copied, in float32: float32_formula.py R.npy ALPHA P.npy."""

import sys

import numpy as np

R = np.load(sys.argv[1])
N, D = R.shape
lam = np.float32(sys.argv[2]) * (R * R).sum() / (N * D)
Q = R @ np.linalg.inv(lam * np.eye(D, dtype=np.float32) + R.T @ R / (N - 1))
gamma = (R * Q).sum(axis=1, keepdims=True)
np.save(sys.argv[3], Q * (1 + gamma / (N - 1 - gamma)))
