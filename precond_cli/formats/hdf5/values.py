"""Stored values that are not the data: NetCDF's packed integers, fill values, and holes."""

from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.hdf5.holes import Holes
from precond_cli.formats.storage.arrays import Element, TypedArray


class Packing(NamedTuple):
    """By NetCDF's rules, a value is stored · scale + offset. Both are NumPy scalars, or None."""

    scale: Any = None
    offset: Any = None
    is_unsigned: bool = False  # Whether signed integers stand for unsigned ones.


NOT_PACKED = Packing()


class Conventions(NamedTuple):
    packing: Packing = NOT_PACKED
    fills: tuple[float, ...] = ()  # The stored values that mean "missing".


def conventions_of(dataset: Any, creation: Any, stored: np.dtype[Any]) -> Conventions:
    if stored.kind not in "iuf":
        return Conventions()
    packing = NOT_PACKED
    fills: list[Any] = []
    if h5a.get_num_attrs(dataset):
        packing = _packing_of(dataset, stored)
        fills.extend(_numbers(dataset, "_FillValue"))
        fills.extend(_numbers(dataset, "missing_value"))
    # HDF5 has a fill value of its own. But zero is an ordinary value, and NetCDF's default fill
    # does not count for bytes.
    if creation.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED and stored.itemsize > 1:
        value = np.zeros(1, stored)
        creation.get_fill_value(value)
        if value[0] != 0:
            fills.append(value.item())
    fills = [fill for fill in fills if not np.isnan(fill)]
    if fills and stored.kind == "f":
        with np.errstate(all="ignore"):  # An attribute may be wider than the values.
            fills = [stored.type(fill) for fill in fills]
    distinct = dict.fromkeys(map(float, fills))
    return Conventions(packing, tuple(distinct))


def _packing_of(dataset: Any, stored: np.dtype[Any]) -> Packing:
    scales = _numbers(dataset, "scale_factor")
    offsets = _numbers(dataset, "add_offset")
    if len(scales) > 1 or len(offsets) > 1:
        raise InputError("its scale_factor or add_offset is not one number")
    is_unsigned = False
    if stored.kind == "i" and h5a.exists(dataset, b"_Unsigned"):
        is_unsigned = "true" in str(h5py.Dataset(dataset).attrs["_Unsigned"]).lower()
    return Packing(
        scale=scales[0] if len(scales) == 1 else None,
        offset=offsets[0] if len(offsets) == 1 else None,
        is_unsigned=is_unsigned,
    )


def _numbers(dataset: Any, name: str) -> NDArray[Any]:
    """The values of an attribute, or none if it is absent."""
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


def _unpacked_element(element: Element, packing: Packing) -> Element:
    factors = [number for number in (packing.scale, packing.offset) if number is not None]
    if not factors:
        return element
    dtype = np.result_type(element.dtype, *factors)
    scale = 1.0 if packing.scale is None else float(packing.scale)
    return element._replace(
        name=f"{dtype} packed as {element.name}",
        dtype=dtype,
        rounding=max(element.rounding, float(np.finfo(dtype).eps) / 2),
        step=element.step * abs(scale),
    )


class _Decoded(TypedArray):
    """The stored array, unpacked, and with NaN for each fill value and hole."""

    def __init__(self, stored: TypedArray, conventions: Conventions, holes: Holes | None) -> None:
        super().__init__(stored.shape, _unpacked_element(stored.element, conventions.packing))
        self._stored = stored
        self._packing = conventions.packing
        self._fills = conventions.fills
        self._holes = holes
        self.may_lack_values = len(self._fills) > 0 or holes is not None

    def fill(self, out: NDArray[Any], rows: range, columns: range) -> None:
        raw = out if self._stored.dtype == self.dtype else np.empty(out.shape, self._stored.dtype)
        self._stored.fill(raw, rows, columns)
        is_absent = np.isin(raw, self._fills)
        if self._holes:
            is_absent |= self._holes.test(self._indices(rows, columns))
        packing = self._packing
        if packing.is_unsigned:
            raw[raw < 0] += 2.0 ** (8 * self.element.stored.itemsize)
        scale = 1 if packing.scale is None else packing.scale
        offset = 0 if packing.offset is None else packing.offset
        with np.errstate(all="ignore"):
            np.multiply(raw, scale, out=out, dtype=self.dtype)
            out += offset
        out[is_absent] = np.nan

    def absence_at(self, row: int, column: int) -> str | None:
        rows = range(row, row + 1)
        columns = range(column, column + 1)
        if self._holes and self._holes.test(self._indices(rows, columns)).any():
            return self._holes.what
        raw = np.empty((1, 1), self._stored.dtype)
        self._stored.fill(raw, rows, columns)
        return f"the fill value {raw.item():g}" if raw.item() in self._fills else None

    def _indices(self, rows: range, columns: range) -> list[NDArray[Any]]:
        """A block of the table, as an array of indices for each axis."""
        if len(self.shape) < 2:
            return [np.array(columns)]
        leading = np.unravel_index(np.array(rows)[:, None], self.shape[:-1])
        return [*leading, np.array(columns)]
