"""Real Kaldi's PreconditionDirectionsAlpha, through ctypes. Import this before NumPy.

Install it with `micromamba create -p DIR -c conda-forge 'kaldi=5.5.1172=cpu*'`, and set
KALDI_PREFIX=DIR. Kaldi computes in float32.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

LIBRARIES = os.path.join(os.environ["KALDI_PREFIX"], "lib")
ctypes.CDLL(f"{LIBRARIES}/libstdc++.so.6")  # Newer than the system's, which NumPy would load.


class Matrix(ctypes.Structure):
    """The memory layout of kaldi::CuMatrixBase<float>."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("cols", ctypes.c_int32),
        ("rows", ctypes.c_int32),
        ("stride", ctypes.c_int32),
    )


_precondition = ctypes.CDLL(f"{LIBRARIES}/libkaldi-nnet2.so")[
    "_ZN5kaldi5nnet227PreconditionDirectionsAlphaERKNS_12CuMatrixBaseIfEEdPS2_"
]
_precondition.argtypes = (ctypes.POINTER(Matrix), ctypes.c_double, ctypes.POINTER(Matrix))
_precondition.restype = None


def with_kaldi(R, alpha, threads=1):
    """A loop over the stack, in this many threads."""
    import numpy as np

    P = np.empty_like(R)
    N, D = R.shape[-2:]

    def loop(first):
        for r, p in zip(*(a.reshape(-1, N, D)[first::threads] for a in (R, P)), strict=True):
            _precondition(Matrix(r.ctypes.data, D, N, D), alpha, Matrix(p.ctypes.data, D, N, D))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(loop, range(threads)))
    return P
