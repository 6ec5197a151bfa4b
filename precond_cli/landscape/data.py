"""Named arrays as the data of a loss."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from precond_cli.errors import InputError
from precond_cli.landscape.floats import Array
from precond_cli.landscape.loss import FormulaLoss
from precond_cli.landscape.parser import parse

_MAX_COLUMNS = 1000


def checked(name: str, values: ArrayLike) -> Array:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} does not hold real numbers")
    if not array.size:
        raise InputError(f"{name} is empty")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinite values")
    return array.astype(float)


def formula_loss(
    text: str, variables: Sequence[str] | None, arrays: Mapping[str, ArrayLike]
) -> FormulaLoss:
    """A formula over these arrays. A 2-D array x has the columns x1, x2, … or x[0], x[1], …"""
    offered: dict[str, ArrayLike] = {}
    for name, values in arrays.items():
        if np.ndim(values) == 2:
            for i, column in enumerate(np.asarray(values).T[:_MAX_COLUMNS]):
                offered |= dict.fromkeys(
                    [f"{name}{i + 1}", f"{name}_{i + 1}", f"{name}[{i}]"], column
                )
    offered |= arrays
    formula = parse(text, variables, offered)
    columns = {name: _as_column(name, checked(name, offered[name])) for name in formula.columns}
    lengths = {name: len(column) for name, column in columns.items() if column.ndim}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise InputError(f"the data's arrays differ in their numbers of rows: {counts}")
    rows = max(lengths.values(), default=1)
    return FormulaLoss(formula, {name: np.broadcast_to(c, rows) for name, c in columns.items()})


def _as_column(name: str, array: Array) -> Array:
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim > 1:
        hint = f"write {name}1, {name}2, ... for its columns" if array.ndim == 2 else None
        raise InputError(f"{name} has shape {array.shape}, not one number to a row", hint=hint)
    return array
