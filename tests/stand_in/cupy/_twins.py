"""NumPy twins of the two kernels that pass over all of R, for arrays too large to emulate."""

import numpy as np

from cupy import _device


def scale_rows(source, factor, out, size, cols):
    for array in (source, out):
        if array.ctypes.data % (4 * array.itemsize):
            raise _device.CUDARuntimeError("a misaligned address")
    shape = size // cols, cols
    factors = _as_matrix(factor, (shape[0], 1)) if isinstance(factor, np.ndarray) else np.ones(1)
    _as_matrix(out, shape)[...] = _as_matrix(source, shape) * factors


def row_dots(R, Y, dots, rows, cols, lanes):
    R, Y = _as_matrix(R, (rows, cols)), _as_matrix(Y, (rows, cols))
    _as_matrix(dots, (3, rows))[...] = np.vecdot(R, R), np.vecdot(R, Y), np.vecdot(Y, Y)


def _as_matrix(array, shape):
    """A kernel knows nothing of strides."""
    assert array.flags.c_contiguous
    return array.reshape(shape)


TWINS = {"scale_rows": scale_rows, "row_dots": row_dots}
