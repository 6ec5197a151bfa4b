"""The `xp` that `formulas.py` is given in a kernel: NumPy's functions, for single numbers."""

import math

from precond_cli.backends.compiled.kernels import helper

sqrt = math.sqrt


@helper
def maximum(a: float, b: float) -> float:
    """A NaN in `a` stays."""
    return b if a < b else a


@helper
def where(condition: bool, a: float, b: float) -> float:
    return a if condition else b
