"""The primitives that the algorithm is written over. Matrices come in stacks of three axes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = Any  # A NumPy or a CuPy array.
T = TypeVar("T")


class Backend(ABC):
    name: str  # "cpu" or "cuda:0".
    xp: Any  # NumPy or CuPy.
    leaf_size: int  # The largest matrix that `leaf_inverse_factor` takes.
    block_bytes: int  # How much of a stack to take at once, counted in float64.

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """Enclose all work on the device, in each thread. Overflow gives infinity, silently."""

    def run(self, work: Callable[[], T]) -> T:
        """Do the work on the device, on behalf of any thread."""
        with self.active():
            return work()

    def run_recurring(
        self, key: Hashable, work: Callable[[Array], list[Array]], R: Array
    ) -> list[Array]:
        """work(R). It may not wait for the device, and `key` must tell it from any other work."""
        return work(R)

    @abstractmethod
    def usable_memory(self, limit: int) -> int:
        """How many bytes of `limit` the device can give."""

    @abstractmethod
    def empty_host(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """A host array that moves to and from the device at full speed."""

    @abstractmethod
    def to_device(self, a: Array) -> Array: ...

    @abstractmethod
    def to_host(self, a: Array, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """The values of `a` on the host. They are in `out` only if they had to be copied."""

    @abstractmethod
    def convert(self, a: Array, dtype: DTypeLike) -> Array:
        """`a` in C order and of this type, copied only if it has to be."""

    @abstractmethod
    def matmul(
        self, a: Array, b: Array, out: Array = None, *, sign: int = 1, add: bool = False
    ) -> Array:
        """sign · a @ b, stored in `out` or added to it. The operands may be strided views."""

    @abstractmethod
    def gram(self, X: Array) -> Array:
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

    @abstractmethod
    def scale_rows(self, Y: Array, factor: Array, dtype: DTypeLike) -> Array:
        """Each row of Y times its factor, rounded once to `dtype`."""
