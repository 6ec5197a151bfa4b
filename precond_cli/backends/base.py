"""The primitives that the algorithm is written over. Matrices come in stacks of three axes.

The algorithm calls four coarse ones: `gram`, `invert`, `apply` and `scale_rows`. The first three
are written here over finer ones, and a back end may replace them in order to fuse their passes.
It may also `chain` all four, for the usual case.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import NamedTuple, TypeVar, cast

from numpy.typing import ArrayLike, DTypeLike

from precond_cli.backends.array_module import Array as Array
from precond_cli.backends.array_module import ArrayModule

T = TypeVar("T")


def diagonal(A: Array) -> Array:
    """A view of a stack's diagonals. It can be written to if the stack is in C order."""
    if not A.flags.c_contiguous:
        return A.diagonal(0, 1, 2)
    return A.reshape(len(A), -1)[:, :: A.shape[-1] + 1]


def all_along(flags: Array, axis: int) -> Array:
    """NumPy's types cannot tell that this is an array, and not a single flag."""
    return cast(Array, flags.all(axis=axis))


def any_along(values: Array, axis: int) -> Array:
    """As `all_along`."""
    return cast(Array, values.any(axis=axis))


def divided_up(total: int, step: int) -> int:
    """The quotient, rounded up."""
    return (total + step - 1) // step


def block_length(block_bytes: int, values: int) -> int:
    """How many matrices of this many values fill a block, counted in float64."""
    return max(1, block_bytes // (8 * values))


class ChainSettings(NamedTuple):
    alpha: float  # 0 if λ is fixed.
    lam: float
    rescale: bool
    wants_errors: bool


class Chained(NamedTuple):
    """What `Backend.chain` finds besides P: five values for each row, and four of shape (B, 1)."""

    rr: Array
    h: Array
    yy: Array
    beta: Array
    roundings: Array  # The estimated error, in units of one rounding. Only if it was wanted.
    trace: Array
    mu: Array
    scale: Array
    roundings_by_norm: Array  # As `roundings`, for the matrix as a whole.


class Triangular(Enum):
    """Which operand of a product is triangular, and in which way."""

    LOWER_LEFT = auto()
    LOWER_RIGHT = auto()
    UPPER_RIGHT = auto()
    BOTH = auto()  # WᵀW, for a lower triangular W.


class Operand:
    """Matrices on a device in their stored type. `X` is the same in the type of the arithmetic."""

    def __init__(self, backend: "Backend", stored: Array, dtype: DTypeLike, is_wide: bool) -> None:
        self.stored = stored
        self.dtype = dtype
        self.is_wide = is_wide
        self._backend = backend
        self._converted: Array | None = None

    @property
    def X(self) -> Array:
        if self._converted is None:
            self._converted = self.stored = self._backend.convert(self.stored, self.dtype)
        return self._converted


class Backend(ABC):
    name: str  # "cpu" or "cuda:0".
    is_host: bool
    xp: ArrayModule  # NumPy or CuPy.
    leaf_size: int  # The largest matrix that `leaf_inverse_factor` takes.
    eigen_workspace_bytes = 0  # For each matrix, however small.
    block_bytes: int  # How much of a stack to take at once, counted in float64.
    chained_block_bytes: int  # The same for `chain`, which needs only one matrix in the caches.
    overhead_values = 0  # What a matrix takes of a block besides its own values, however small.

    def gram(self, R: Operand) -> Array:
        """K = RRᵀ if R is wide, else RᵀR. Only the lower triangle can be relied on."""
        return self.times_own_transpose(R.X if R.is_wide else R.X.mT)

    def invert(self, K: Array, mu: Array) -> tuple[Array, Array]:
        """S = (μI + K)⁻¹, and the lower triangular W with S = WᵀW. Destroys K."""
        diagonal(K)[...] += mu
        W = self.zeros(K.shape, K.dtype)
        self._inverse_factor(K, W)
        return self.matmul_of(Triangular.BOTH, W.mT, W, out=K), W

    def matmul_of(
        self, which: Triangular, a: Array, b: Array, out: Array | None = None, *, sign: int = 1
    ) -> Array:
        """`matmul`, for a back end that can skip the zeros of a triangular operand."""
        return self.matmul(a, b, out, sign=sign)

    def _inverse_factor(self, A: Array, W: Array) -> None:
        """Fill zeroed W with inv(cholesky(A)). Reads A's lower triangle and destroys it."""
        n = A.shape[-1]
        if n <= self.leaf_size:
            self.leaf_inverse_factor(A, W)
            return
        half = divided_up(n, 2 * self.leaf_size) * self.leaf_size
        a, b = slice(0, half), slice(half, n)
        W_aa = W[:, a, a]
        A_bb = A[:, b, b]
        W_bb = W[:, b, b]
        self._inverse_factor(A[:, a, a], W_aa)
        L = self.matmul_of(Triangular.UPPER_RIGHT, A[:, b, a], W_aa.mT)
        self.matmul(L, L.mT, out=A_bb, sign=-1, add=True)
        self._inverse_factor(A_bb, W_bb)
        LW = self.matmul_of(Triangular.LOWER_RIGHT, L, W_aa)
        self.matmul_of(Triangular.LOWER_LEFT, W_bb, LW, out=W[:, b, a], sign=-1)

    def weighted_squares(self, S: Array, weights: Array) -> Array:
        """Σ_j S_ij² weights_j, in float64."""
        weighted = S * self.xp.sqrt(weights)[:, None]
        return self.row_dots(weighted, weighted)[0]

    def apply(self, S: Array, R: Operand, *, with_sums: bool = True) -> tuple[Array, Array | None]:
        """Y = S R if R is wide, else R S, and `row_dots(R, Y)` or None."""
        Y = self.matmul(S, R.X) if R.is_wide else self.matmul(R.X, S)
        return Y, self.row_dots(R.X, Y) if with_sums else None

    def transposed_product(self, A: Array, B: Array) -> Array:
        """AᵀB."""
        return self.matmul(A.mT, B)

    def can_chain(self, N: int, D: int) -> bool:
        """Whether `chain` takes matrices of this shape."""
        return False

    def chain(
        self, R: Operand, real_rows: Array | None, settings: ChainSettings, P: Array
    ) -> Chained:
        """All the steps from R to P, which is in C order, in one call that checks nothing.

        If any rows are padding, `real_rows` has each matrix's count of the others, in float64.
        """
        raise NotImplementedError

    @abstractmethod
    def scale_rows(
        self, Y: Array, factor: Array, dtype: DTypeLike, out: Array | None = None
    ) -> Array:
        """Each row of Y times its factor, rounded once to `dtype`. Only the host takes `out`."""

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """Enclose all work on the device, in each thread. Overflow gives infinity, silently."""

    def run(self, work: Callable[[], T]) -> T:
        """Do the work on the device, on behalf of any thread."""
        with self.active():
            return work()

    def run_recurring(
        self, key: Hashable, work: Callable[[Array], dict[str, Array]], R: Array
    ) -> dict[str, Array]:
        """work(R). It may not wait for the device, and `key` must tell it from any other work."""
        return work(R)

    @abstractmethod
    def usable_memory(self, limit: int) -> int:
        """How many bytes of `limit` the device can give."""

    @abstractmethod
    def empty_host(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """A host array that moves to and from the device at full speed."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self.xp.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self.xp.zeros(shape, dtype)

    @abstractmethod
    def to_device(self, a: ArrayLike) -> Array: ...

    @abstractmethod
    def to_host(self, a: Array, out: Array | None = None) -> Array:
        """The values of `a` on the host. They are in `out` only if they had to be copied."""

    @abstractmethod
    def convert(self, a: Array, dtype: DTypeLike) -> Array:
        """`a` in C order and of this type, copied only if it has to be."""

    @abstractmethod
    def matmul(
        self, a: Array, b: Array, out: Array | None = None, *, sign: int = 1, add: bool = False
    ) -> Array:
        """sign · a @ b, stored in `out` or added to it. The operands may be strided views."""

    @abstractmethod
    def times_own_transpose(self, X: Array) -> Array:
        """X @ X.mT. Only the lower triangle can be relied on."""

    @abstractmethod
    def leaf_inverse_factor(self, A: Array, W: Array) -> None:
        """W = inv(cholesky(A)), from A's lower triangle. A failure shows as NaN or infinity."""

    def eigenvalues(self, K: Array) -> Array:
        """Rising, from K's lower triangle."""
        return self.xp.linalg.eigvalsh(K, UPLO="L")

    def eigenpairs(self, K: Array) -> tuple[Array, Array]:
        """The eigenvalues, and the eigenvectors as columns."""
        values, vectors = self.xp.linalg.eigh(K, UPLO="L")
        return values, vectors

    @abstractmethod
    def row_dots(self, R: Array, Y: Array) -> Array:
        """r·r, r·y and y·y for each row, stacked, in float64."""
