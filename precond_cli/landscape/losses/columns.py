"""From the user's arrays to the columns of data that a formula names."""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import ArrayLike

from precond_cli.errors import InputError, parameter
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.formula.parser import Formula
from precond_cli.landscape.formula.tokens import ACCENTS

_MAX_COLUMNS = 1000


def checked(name: str, values: ArrayLike) -> FloatArray:
    """As floats, if they are finite real numbers."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} does not hold real numbers")
    if not array.size:
        raise InputError(f"{name} is empty")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinite values")
    return array.astype(float)


def offered_columns(arrays: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
    """All that a formula may name: the arrays, and each column of a 2-D one in three spellings."""
    offered: dict[str, ArrayLike] = {}
    for name, values in arrays.items():
        if np.ndim(values) == 2:
            for i, column in enumerate(np.asarray(values).T[:_MAX_COLUMNS]):
                for spelling in (f"{name}{i + 1}", f"{name}_{i + 1}", f"{name}[{i}]"):
                    offered[spelling] = column
    offered.update(arrays)  # An array's own name wins.
    return offered


def used_columns(formula: Formula, offered: Mapping[str, ArrayLike]) -> dict[str, FloatArray]:
    """Those that the formula names, all of one length. A single number is repeated."""
    columns = {name: _as_column(name, checked(name, offered[name])) for name in formula.columns}
    lengths = {name: len(column) for name, column in columns.items() if column.ndim > 0}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise InputError(f"the data's arrays differ in their numbers of rows: {counts}")
    rows = max(lengths.values(), default=1)
    return {name: np.broadcast_to(column, rows) for name, column in columns.items()}


def check_accents(formula: Formula, offered: Collection[str]) -> None:
    """Some write ŷ for the data's y, and others for a variable beside it."""
    for name in formula.variables:
        letter, _, accent = name.partition("_")
        if accent not in ACCENTS:
            continue
        for column in (letter + accent, "ŷ" if name == "y_hat" else name, letter):
            if column in offered and column not in formula.columns:
                raise InputError(
                    f"{name} could be a variable, or the data's {column}",
                    where="formula",
                    hint=f"write {column}, or list {name} in {parameter('variables')}",
                )


def _as_column(name: str, array: FloatArray) -> FloatArray:
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim > 1:
        hint = f"write {name}1, {name}2, ... for its columns" if array.ndim == 2 else None
        raise InputError(f"{name} has shape {array.shape}, not one number to a row", hint=hint)
    return array
