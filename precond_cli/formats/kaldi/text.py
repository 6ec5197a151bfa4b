"""Kaldi's text matrices: rows of numbers between brackets."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.base import StoredArray
from precond_cli.formats.storage.arrays import Element, RawArray
from precond_cli.formats.storage.files import bytes_of
from precond_cli.formats.storage.source import Source
from precond_cli.formats.storage.text import Text, text_before

_FLOAT32 = np.dtype(np.float32)
# Kaldi rounds to seven digits, and reading rounds again, to float32.
_TEXT = Element("text", _FLOAT32, _FLOAT32, rounding=5e-7 + 2.0**-24, step=2.0**-149)


def text_matrix(source: Source) -> Callable[[], StoredArray]:
    """What loads the matrix whose [ has just been read. The cursor moves past its ]."""
    text = text_before(source, b"]")
    if text is None:
        raise InputError("truncated: the text matrix has no closing ]")
    return partial(_parse, text, source)


def _parse(text: Text, source: Source) -> StoredArray:
    spool = source.spool()
    start = spool.size
    line_count = 0  # With the empty ones.
    rows = columns = 0
    for piece in text.pieces(errors="replace"):
        lines = piece.replace(";", "\n").split("\n")
        line_count += len(lines)
        filled = [line for line in lines if line.strip()]
        if not filled:
            continue
        values = _parse_rows(filled, rows_before=rows)
        if rows > 0 and values.shape[1] != columns:
            cause = f"the number of columns changed from {columns} to {values.shape[1]}"
            raise InputError(f"bad text matrix: {cause} at row {rows + 1}")
        rows += len(values)
        columns = values.shape[1]
        spool.append(bytes_of(values))
    # Kaldi writes a vector on the line of its bracket, and reads that line as a matrix too.
    is_vector = line_count == 1 and rows == 1
    shape = (columns,) if is_vector else (rows, columns)
    array = RawArray(spool, start, shape, _TEXT)
    array.may_be_one_row = is_vector
    array.is_text_or_gzip = True
    return array


def _parse_rows(lines: list[str], rows_before: int) -> NDArray[Any]:
    try:
        with np.errstate(all="ignore"):
            return np.loadtxt(lines, np.float32, comments=None, ndmin=2)
    except ValueError as error:
        # NumPy's message counts rows within this piece, and ends in advice on its own options.
        cause, _, _advice = str(error).partition(";")
        cause = re.sub(r"(?<= at row )\d+", lambda row: str(int(row[0]) + rows_before), cause)
        raise InputError(f"bad text matrix: {cause.rstrip('.')}") from None
