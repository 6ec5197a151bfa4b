"""The few operations that are written in LLVM's vector instructions, on bare pointers.

Every product is made of one tile of ROWS × COLS. Only its split into registers depends on the
processor, so the kernels are the same for all.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from precond_cli.backends.compiled.cache import processor
from precond_cli.backends.compiled.catalogue import COLS, ROWS

_INDEX, _FUSED = types.intp, ("contract",)
Typed = tuple[Any, Callable[..., Any]]  # A signature, and the function that emits its code.


def _in_registers(bits: int) -> tuple[int, int]:
    """AVX-512 has room for the whole tile. AVX2 holds eight vectors of sums, and NEON sixteen."""
    return (ROWS, COLS) if "+avx512f" in processor().features else (4, 512 // bits)


class _Vectors:
    def __init__(self, builder: Any, length: int) -> None:
        self._builder, self._length = builder, length

    def _at(self, pointer: Any, offset: Any) -> Any:
        vector = ir.VectorType(pointer.type.pointee, self._length)
        return self._builder.bitcast(self._builder.gep(pointer, [offset]), vector.as_pointer())

    def load(self, pointer: Any, offset: Any) -> Any:
        return self._builder.load(self._at(pointer, offset), align=1)

    def store(self, value: Any, pointer: Any, offset: Any) -> None:
        self._builder.store(value, self._at(pointer, offset), align=1)

    def shuffle(self, a: Any, b: Any, lanes: list[int]) -> Any:
        return self._builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(lanes))(lanes))

    def spread(self, scalar: Any) -> Any:
        empty = ir.VectorType(scalar.type, self._length)(ir.Undefined)
        one = self._builder.insert_element(empty, scalar, ir.IntType(32)(0))
        return self.shuffle(one, one, [0] * self._length)

    def multiply_add(self, scalar: Any, vector: Any, total: Any) -> Any:
        term = self._builder.fmul(self.spread(scalar), vector, flags=_FUSED)
        return self._builder.fadd(total, term, flags=_FUSED)


def _offset(builder: Any, line: int, stride: Any, column: int = 0) -> Any:
    return builder.add(builder.mul(stride, stride.type(line)), stride.type(column))


@intrinsic
def at(typing: Any, pointer: Any, offset: Any) -> Typed:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return pointer(pointer, _INDEX), build


@intrinsic
def like(typing: Any, pointer: Any, value: Any) -> Typed:
    """A number in the type that the pointer points to."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return values[1]

    return pointer.dtype(pointer, pointer.dtype), build


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Typed:
    """Run the kernel at this address on a tuple of pointers and integers."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, arguments = values
        # Numba's functions first take a place for their result and one for an exception.
        unused = cgutils.alloca_once(builder, cgutils.voidptr_t)
        passed = [unused, unused]
        for value, kind in zip(
            cgutils.unpack_tuple(builder, arguments), signature.args[1], strict=True
        ):
            is_pointer = isinstance(kind, types.CPointer)
            passed.append(value if is_pointer else context.cast(builder, value, kind, _INDEX))
        function = ir.FunctionType(ir.IntType(32), [value.type for value in passed])
        builder.call(builder.inttoptr(address, function.as_pointer()), passed)

    return types.void(_INDEX, arguments), build


@intrinsic
def tile(
    typing: Any,
    C: Any,
    c_row: Any,
    A: Any,
    a_row: Any,
    a_step: Any,
    B: Any,
    b_step: Any,
    steps: Any,
    sign: Any,
    keep: Any,
) -> Typed:
    """C[r, c] = keep · C[r, c] + sign · Σ_k A[r · a_row + k · a_step] · B[k · b_step + c].

    Lower rows are stored first, so C may be a part of B if A is lower triangular.
    """
    rows, cols = _in_registers(C.dtype.bitwidth)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        C, c_row, A, a_row, a_step, B, b_step, steps, sign, keep = values
        vectors, zero = _Vectors(builder, cols), ir.VectorType(sign.type, cols)([0.0] * cols)
        for top, left in product(range(ROWS - rows, -1, -rows), range(0, COLS, cols)):
            sums = [cgutils.alloca_once_value(builder, zero) for _ in range(rows)]
            with cgutils.for_range(builder, steps) as loop:
                b = vectors.load(
                    builder.gep(B, [builder.mul(loop.index, b_step)]), steps.type(left)
                )
                column = builder.gep(A, [builder.mul(loop.index, a_step)])
                for r, total in enumerate(sums, top):
                    a = builder.load(builder.gep(column, [_offset(builder, r, a_row)]))
                    builder.store(vectors.multiply_add(a, b, builder.load(total)), total)
            for r, total in enumerate(sums, top):
                place = _offset(builder, r, c_row, left)
                old = builder.select(keep, vectors.load(C, place), zero)
                vectors.store(vectors.multiply_add(sign, builder.load(total), old), C, place)

    n = _INDEX
    return types.void(C, n, A, n, n, B, n, n, C.dtype, types.boolean), build


def _converted(builder: Any, vector: Any, pointer: Any) -> Any:
    wanted = ir.VectorType(pointer.type.pointee, vector.type.count)
    if wanted == vector.type:
        return vector
    return (builder.fpext if wanted.element == ir.DoubleType() else builder.fptrunc)(vector, wanted)


@intrinsic
def copy_line(typing: Any, target: Any, source: Any) -> Typed:
    """COLS values, in the target's type."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        (target, source), vectors, start = values, _Vectors(builder, COLS), ir.IntType(64)(0)
        vectors.store(_converted(builder, vectors.load(source, start), target), target, start)

    return types.void(target, source), build


@intrinsic
def transpose(typing: Any, target: Any, target_row: Any, source: Any, source_row: Any) -> Typed:
    """A block of ROWS × ROWS, in the target's type. Each round interleaves the rows' halves."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        (target, target_row, source, source_row), vectors = values, _Vectors(builder, ROWS)
        lines = [vectors.load(source, _offset(builder, r, source_row)) for r in range(ROWS)]
        half = ROWS // 2
        for _ in range(3):
            lines = [
                vectors.shuffle(a, b, [first + lane // 2 + lane % 2 * ROWS for lane in range(ROWS)])
                for a, b in zip(lines[:half], lines[half:], strict=True)
                for first in (0, half)
            ]
        for r, line in enumerate(lines):
            vectors.store(
                _converted(builder, line, target), target, _offset(builder, r, target_row)
            )

    return types.void(target, _INDEX, source, _INDEX), build


@intrinsic
def combine(typing: Any, target: Any, factor: Any, source: Any, keep: Any) -> Typed:
    """target = keep · target + factor · source, over COLS values."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        (target, factor, source, keep), vectors = values, _Vectors(builder, COLS)
        start, zero = ir.IntType(64)(0), ir.VectorType(factor.type, COLS)([0.0] * COLS)
        old = builder.select(keep, vectors.load(target, start), zero)
        vectors.store(vectors.multiply_add(factor, vectors.load(source, start), old), target, start)

    return types.void(target, target.dtype, source, types.boolean), build
