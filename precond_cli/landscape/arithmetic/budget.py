"""A time budget that counts work instead of reading a clock, so that answers are repeatable."""

from collections.abc import Iterator
from contextlib import contextmanager

DEFAULT_SECONDS = 5.0

# What each kind of work takes on one ordinary core, in seconds.
_NUMPY_CALL = 1e-6
_ARRAY_CELL = 2e-9
_PRECISE_OPERATION = 4e-6


class Budget:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._grace = seconds / 2

    @property
    def exhausted(self) -> bool:
        return self.seconds <= 0

    @property
    def overdrawn(self) -> bool:
        """Work that has begun may go on after exhaustion, but not beyond this."""
        return self.seconds < -self._grace

    @contextmanager
    def portion(self, seconds: float) -> Iterator["Budget"]:
        """A budget for one task. What the task uses is charged to this one."""
        part = Budget(seconds)
        try:
            yield part
        finally:
            self.seconds -= seconds - part.seconds

    def affords(self, cells: float) -> int:
        """How many times array work of this size still fits."""
        return max(0, int(self.seconds / (cells * _ARRAY_CELL)))

    def spend(self, calls: float, cells: float) -> None:
        self.seconds -= calls * _NUMPY_CALL + cells * _ARRAY_CELL

    def spend_precise(self, operations: float) -> None:
        self.seconds -= operations * _PRECISE_OPERATION
