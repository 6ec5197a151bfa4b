"""Stored values that are not the data: NetCDF's packed integers, fill values, and holes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.storage.arrays import TypedArray


class Holes(NamedTuple):
    """Where nothing is stored. `test` takes an index array for each axis, and they broadcast."""

    what: str
    test: Callable[[Sequence[NDArray[Any]]], NDArray[np.bool_]]

    def transposed(self) -> "Holes":
        return self._replace(test=lambda indices: self.test(indices[::-1]))


class Conventions(NamedTuple):
    """By NetCDF's rules, a value is stored · scale + offset, unless it is one of the fills."""

    scale: Any = None
    offset: Any = None
    is_unsigned: bool = False
    fills: tuple[Any, ...] = ()

    @property
    def packing(self) -> tuple[Any, Any, bool]:
        return self.scale, self.offset, self.is_unsigned


def conventions_of(dataset: Any, creation: Any, stored: np.dtype[Any]) -> Conventions:
    found = Conventions()
    if stored.kind not in "iuf":
        return found
    if h5a.get_num_attrs(dataset):
        scale, offset = (_numbers(dataset, name) for name in ("scale_factor", "add_offset"))
        if len(scale) > 1 or len(offset) > 1:
            raise InputError("its scale_factor or add_offset is not one number")
        is_unsigned = stored.kind == "i" and h5a.exists(dataset, b"_Unsigned")
        found = Conventions(
            next(iter(scale), None),
            next(iter(offset), None),
            is_unsigned and "true" in str(h5py.Dataset(dataset).attrs["_Unsigned"]).lower(),
            (*_numbers(dataset, "_FillValue"), *_numbers(dataset, "missing_value")),
        )
    fills = list(found.fills)
    # Zero is an ordinary value, and NetCDF's default fill does not count for bytes.
    if creation.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED and stored.itemsize > 1:
        value = np.zeros(1, stored)
        creation.get_fill_value(value)
        fills += value[value != 0].tolist()
    with np.errstate(all="ignore"):  # An attribute may be wider than the values.
        kept = (
            stored.type(fill) if stored.kind == "f" else fill
            for fill in fills
            if not np.isnan(fill)
        )
        return found._replace(fills=tuple(dict.fromkeys(map(float, kept))))


def _numbers(dataset: Any, name: str) -> NDArray[Any]:
    if not h5a.exists(dataset, name.encode()):
        return np.empty(0)
    attribute = h5a.open(dataset, name.encode())
    if attribute.dtype.kind not in "iuf" or attribute.shape is None:
        raise InputError(f"its {name} is not a number")
    values = np.empty(attribute.shape, attribute.dtype)
    attribute.read(values)
    return values.ravel()


def decoded(array: TypedArray, conventions: Conventions, holes: Holes | None) -> TypedArray:
    is_plain = holes is None and conventions == Conventions()
    return array if is_plain else _Decoded(array, conventions, holes)


class _Decoded(TypedArray):
    def __init__(self, stored: TypedArray, conventions: Conventions, holes: Holes | None) -> None:
        element = stored.element
        scale, offset, _, fills = conventions
        factors = [number for number in (scale, offset) if number is not None]
        if factors:
            dtype = np.result_type(element.dtype, *factors)
            step = element.step * abs(float(1 if scale is None else scale))
            rounding = max(element.rounding, float(np.finfo(dtype).eps) / 2)
            name = f"{dtype} packed as {element.name}"
            element = element._replace(name=name, dtype=dtype, rounding=rounding, step=step)
        super().__init__(stored.shape, element)
        self._stored = stored
        self._conventions = conventions
        self._holes = holes
        self.may_lack_values = bool(fills or holes)

    def fill(self, out: NDArray[Any], rows: range, columns: range) -> None:
        scale, offset, is_unsigned, fills = self._conventions
        raw = out if self._stored.dtype == self.dtype else np.empty(out.shape, self._stored.dtype)
        self._stored.fill(raw, rows, columns)
        absent = self._in_holes(rows, columns) | np.isin(raw, fills)
        if is_unsigned:
            raw[raw < 0] += 2.0 ** (8 * self.element.stored.itemsize)
        with np.errstate(all="ignore"):
            np.multiply(raw, 1 if scale is None else scale, out=out, dtype=self.dtype)
            out += 0 if offset is None else offset
        out[absent] = np.nan

    def absence_at(self, row: int, column: int) -> str | None:
        rows, columns = range(row, row + 1), range(column, column + 1)
        if self._holes and self._in_holes(rows, columns).any():
            return self._holes.what
        raw = np.empty((1, 1), self._stored.dtype)
        self._stored.fill(raw, rows, columns)
        return f"the fill value {raw.item():g}" if raw.item() in self._conventions.fills else None

    def _in_holes(self, rows: range, columns: range) -> Any:
        if self._holes is None:
            return False
        leading = np.unravel_index(np.array(rows)[:, None], self.shape[:-1] or 1)
        return self._holes.test([*leading, np.array(columns)][-len(self.shape) :])
