"""The usual case, queued on a device without once waiting for it, and checked at the end."""

from typing import Any

import numpy as np

from precond_cli.backends.base import Array
from precond_cli.fisher.settings import Settings
from precond_cli.fisher.solver import Redone, Solution, is_safe_whatever_the_data

# Within these, no warning applies and P fits float32.
TRACES = 1e-18, 1e40
LARGEST_ALPHA = 1e6


def is_routine(shape: tuple[int, ...], settings: Settings) -> bool:
    is_plain = settings.precision == "double" and not settings.eigs and shape[-2] > 1
    is_safe = is_safe_whatever_the_data(shape[-2], shape[-1], settings)
    return is_plain and is_safe and (settings.alpha or 0) <= LARGEST_ALPHA


class RoutineSolution(Solution):
    """For a whole stack without padding. If `is_valid` turns out false, use a `Solution`."""

    is_valid: Array

    @property
    def _unchanged(self) -> Any:
        return ()

    def _mend(self, rows: slice, sound: Array) -> list[Redone]:
        self.is_valid = (sound & (self._trace > TRACES[0]) & (self._trace < TRACES[1])).all()
        return []

    def _check_range(self, limits: "np.finfo[Any]") -> None:
        pass
