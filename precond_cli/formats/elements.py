"""The types in which numbers are stored, and the floats that they are read as."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.formats.base import UnusableArray

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_OTHER_KINDS = {"c": "complex", "S": "text, not numeric", "U": "text, not numeric"}


class Element(NamedTuple):
    name: str
    stored: np.dtype[Any]
    dtype: np.dtype[Any]
    rounding: float

    def widen(self, stored: NDArray[Any], out: NDArray[Any]) -> None:
        if self == BFLOAT16:  # It is the upper half of a float32.
            np.left_shift(stored, 16, out=out.view(np.uint32), dtype=np.uint32)
        else:
            with np.errstate(all="ignore"):  # NaNs are reported later, with their position.
                np.copyto(out, stored, casting="unsafe")


BFLOAT16 = Element("bfloat16", np.dtype("<u2"), _FLOAT32, 2.0**-8)


@cache
def element_of(stored: np.dtype[Any]) -> Element:
    if stored == np.dtype("V2"):  # How ml_dtypes' bfloat16 is saved by NumPy and h5py.
        return BFLOAT16
    if stored.kind not in "biuf":
        raise UnusableArray(_OTHER_KINDS.get(stored.kind, "not numeric"))
    dtype = _FLOAT32 if np.can_cast(stored, _FLOAT32) else _FLOAT64
    rounding = max(float(np.finfo(stored).eps) / 2, 2.0**-53) if stored.kind == "f" else 0.0
    return Element(stored.name, stored, dtype, rounding)
