"""The few operations that are written in LLVM's vector instructions, on bare pointers.

Every product is made of one tile of ROWS × COLS. Only its split into registers depends on the
processor, so the kernels are the same for all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from precond_cli.backends.compiled.cache import processor
from precond_cli.backends.compiled.catalogue import COLS, HALF, ROWS

_INDEX, _FUSED = types.intp, ("contract",)
Typed = tuple[Any, Callable[..., Any]]  # A signature, and the function that emits its code.


class _Part(NamedTuple):
    """Of a tile: as much as has its sums in registers at once."""

    top: int
    rows: int
    left: int
    cols: int


def _parts(width: int, bits: int) -> list[_Part]:
    """Lower rows come first. AVX-512 has room for a whole tile, and AVX2 for 12 vectors of sums."""
    cols = 512 // bits  # Two vectors of AVX2.
    if "+avx512f" in processor().features or width < cols:
        return [_Part(0, ROWS, 0, width)]
    if width == cols:
        return [_Part(4, 4, 0, width), _Part(0, 4, 0, width)]
    return [_Part(6, 2, 0, width), _Part(0, 6, 0, cols), _Part(0, 6, cols, cols)]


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

    def broadcast(self, scalar: Any) -> Any:
        empty = ir.VectorType(scalar.type, self._length)(ir.Undefined)
        one = self._builder.insert_element(empty, scalar, ir.IntType(32)(0))
        return self.shuffle(one, one, [0] * self._length)

    def multiply_add(self, scalar: Any, vector: Any, total: Any) -> Any:
        term = self._builder.fmul(self.broadcast(scalar), vector, flags=_FUSED)
        return self._builder.fadd(total, term, flags=_FUSED)


def _offset(builder: Any, line: int, stride: Any, column: int = 0) -> Any:
    return builder.add(builder.mul(stride, stride.type(line)), stride.type(column))


@intrinsic
def at(typing: Any, pointer: Any, offset: Any) -> Typed:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return pointer(pointer, _INDEX), build


@intrinsic
def in_type_of(typing: Any, pointer: Any, value: Any) -> Typed:
    """A number in the type that the pointer points to."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return values[1]

    return pointer.dtype(pointer, pointer.dtype), build


@intrinsic
def is_single(typing: Any, pointer: Any) -> Typed:
    """Whether it points to float32."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.get_constant(types.boolean, pointer.dtype == types.float32)

    return types.boolean(pointer), build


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
    is_half: Any,
) -> Typed:
    """C[r, c] = keep · C[r, c] + sign · Σ_k A[r · a_row + k · a_step] · B[k · b_step + c].

    With `is_half`, only for the left half. Lower rows are stored first, so C may be a part
    of B if A is lower triangular.
    """
    bits = C.dtype.bitwidth

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        *operands, is_half = values
        with builder.if_else(is_half) as (half, whole):
            for branch, width in (half, HALF), (whole, COLS):
                with branch:
                    for part in _parts(width, bits):
                        _build_part(builder, part, operands)

    n, flag = _INDEX, types.boolean
    return types.void(C, n, A, n, n, B, n, n, C.dtype, flag, flag), build


def _build_part(builder: Any, part: _Part, operands: list[Any]) -> None:
    C, c_row, A, a_row, a_step, B, b_step, steps, sign, keep = operands
    vectors = _Vectors(builder, part.cols)
    zero = ir.VectorType(sign.type, part.cols)([0.0] * part.cols)
    rows = range(part.top, part.top + part.rows)
    sums = {r: cgutils.alloca_once_value(builder, zero) for r in rows}
    with cgutils.for_range(builder, steps) as loop:
        row_of_B = builder.gep(B, [builder.mul(loop.index, b_step)])
        column_of_A = builder.gep(A, [builder.mul(loop.index, a_step)])
        b = vectors.load(row_of_B, steps.type(part.left))
        for r, total in sums.items():
            a = builder.load(builder.gep(column_of_A, [_offset(builder, r, a_row)]))
            builder.store(vectors.multiply_add(a, b, builder.load(total)), total)
    for r, total in sums.items():
        place = _offset(builder, r, c_row, part.left)
        old = builder.select(keep, vectors.load(C, place), zero)
        vectors.store(vectors.multiply_add(sign, builder.load(total), old), C, place)


def _converted(builder: Any, vector: Any, pointer: Any) -> Any:
    wanted = ir.VectorType(pointer.type.pointee, vector.type.count)
    if wanted == vector.type:
        return vector
    return (builder.fpext if wanted.element == ir.DoubleType() else builder.fptrunc)(vector, wanted)


@intrinsic
def copy_line(typing: Any, target: Any, source: Any) -> Typed:
    """COLS values, in the target's type."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, source = values
        vectors, start = _Vectors(builder, COLS), ir.IntType(64)(0)
        vectors.store(_converted(builder, vectors.load(source, start), target), target, start)

    return types.void(target, source), build


@intrinsic
def transpose(typing: Any, target: Any, target_row: Any, source: Any, source_row: Any) -> Typed:
    """A block of ROWS × ROWS, in the target's type. Each round interleaves the rows' halves."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, target_row, source, source_row = values
        vectors = _Vectors(builder, ROWS)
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
def eliminate(typing: Any, target: Any, factor: Any, source: Any, column: Any) -> Typed:
    """target += factor · source, over COLS values, but the value in `column` becomes `factor`."""
    lane = ir.IntType(target.dtype.bitwidth)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, factor, source, column = values
        vectors, start = _Vectors(builder, COLS), ir.IntType(64)(0)
        total = vectors.multiply_add(
            factor, vectors.load(source, start), vectors.load(target, start)
        )
        columns = ir.VectorType(lane, COLS)(list(range(COLS)))
        wanted = vectors.broadcast(builder.trunc(column, lane))
        is_column = builder.icmp_signed("==", columns, wanted)
        vectors.store(builder.select(is_column, vectors.broadcast(factor), total), target, start)

    return types.void(target, target.dtype, source, _INDEX), build
