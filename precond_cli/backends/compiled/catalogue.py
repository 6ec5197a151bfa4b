"""What the kernels and their callers agree on. Callers never import the kernels' source."""

from typing import NamedTuple

ROWS, COLS = 8, 16  # Of the tile that every product is made of.
HALF = COLS // 2  # The columns of a halved tile.
LARGEST_SIDE = 1024  # Past this K leaves the caches, and BLAS's blocking is as good.


class Kernel(NamedTuple):
    """One compiled variant of a function."""

    function: str
    types: str  # What its first arguments point to, in turn: f for float32, and d for float64.

    @property
    def name(self) -> str:
        return f"{self.function}_{self.types}"


def kernels_for(stored: str, working: str) -> list[Kernel]:
    """All that it takes to work in one type on an R that is stored in another, or the same."""
    return [
        Kernel("gram", working + stored + working),
        Kernel("invert", working + working + "d"),
        Kernel("apply_to_wide", working + working + stored + "d" + working),
        Kernel("apply_to_tall", working + working + stored + "d" + working),
        Kernel("scale_rows", stored + working + "d"),
        Kernel("weighted_squares", "d" + working + working),
        Kernel("transposed_product", 4 * working),
        Kernel("chain", working + "dd"),
    ]


ALL_KERNELS = list(
    dict.fromkeys(
        kernel for working in "df" for stored in "fd" for kernel in kernels_for(stored, working)
    )
)
