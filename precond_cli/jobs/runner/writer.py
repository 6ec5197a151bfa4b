"""Where the fields of one subject go, block by block."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from precond_cli.errors import error_context
from precond_cli.fisher.panels import WritePanel
from precond_cli.formats.addresses import files_named
from precond_cli.formats.base import UNNAMED, ArraySink, Output, stem_of
from precond_cli.formats.outputs import Target
from precond_cli.formats.storage.runs import write_run
from precond_cli.jobs.runner.engine import Subject, WorkItem
from precond_cli.jobs.runner.minibatches import Batching
from precond_cli.jobs.runner.rows import write_rows


class Per(Enum):
    """What a field has an entry for. A block's values are (B, N, D), (B, N) or (B, …)."""

    VALUE = auto()
    ROW = auto()
    MATRIX = auto()


class Field(NamedTuple):
    name: str
    per: Per
    dtype: DTypeLike = np.float64
    entry_shape: tuple[int, ...] = ()  # Only for a field per matrix.

    def shape(self, batching: Batching) -> tuple[int, ...]:
        if self.per is Per.MATRIX:
            return *batching.index_shape, *self.entry_shape
        return batching.row_shape if self.per is Per.ROW else batching.result_shape


class Groups:
    """The names that results go under. Inputs that share an archive get distinct keys."""

    def __init__(self, addresses: Sequence[str], *, share_a_sequence: bool) -> None:
        self._are_shared = share_a_sequence and len(addresses) > 1
        self._from_many_files = len(set(files_named(*addresses))) > 1
        self._used: set[str] = set()

    def of_next_input(self) -> Callable[[Subject], str | None]:
        """A key that an input repeats stays repeated."""
        keys: dict[str | None, str] = {}  # By the subject's own name.

        def group_of(subject: Subject) -> str | None:
            if not self._are_shared:
                return subject.name
            if subject.name not in keys:
                keys[subject.name] = self._new_key(subject)
            return keys[subject.name]

        return group_of

    def _new_key(self, subject: Subject) -> str:
        """The first that is free of NAME, STEM/NAME, STEM/NAME#2, and so on."""
        stem = stem_of(subject.arrays[0].path)
        if subject.name:
            plain = subject.name
            longer = f"{stem}/{subject.name.lstrip('/')}"
        else:
            plain = stem if self._from_many_files else UNNAMED
            longer = stem
        candidates = chain([plain, longer], (f"{longer}#{n}" for n in count(2)))
        key = next(key for key in candidates if key.strip("/") not in self._used)
        self._used.add(key.strip("/"))
        return key


class FieldWriter:
    """It hands one subject's fields to every output that holds them."""

    def __init__(
        self,
        outputs: dict[Target, Output],
        fields: list[Field],
        primary: str,
        group: str | None,
        first: WorkItem,
    ) -> None:
        self._batching = batching = first.batching
        # Only whole rows can be written in order.
        by_rows = batching.batch > batching.cols and not batching.is_transposed
        panels_in_order = not first.in_panels or (by_rows and not first.plan.may_start_again)
        rows_in_order = panels_in_order and not batching.splits_stored_rows
        self._sinks: list[tuple[Field, tuple[int, ...], ArraySink]] = []
        for target, output in outputs.items():
            for field in fields:
                is_primary = field.name == primary
                is_held = target.holds_primary if is_primary else output.is_container
                if is_held:
                    shape, dtype = field.shape(batching), np.dtype(field.dtype)
                    in_order = is_primary and (field.per is not Per.VALUE or rows_in_order)
                    sink = output.create(group, field.name, shape, dtype, in_order=in_order)
                    self._sinks.append((field, shape, sink))

    def panels_of(self, item: WorkItem) -> WritePanel:
        def write_panel(values: NDArray[Any], row: int, column: int) -> None:
            for field, _, sink in self._sinks:
                if field.per is Per.VALUE:
                    write_rows(sink, self._batching, values, item.block.start + row, column)

        return write_panel

    def write(self, item: WorkItem, by_field: Mapping[str, NDArray[Any]]) -> None:
        """A field that went out in panels is absent."""
        block = item.block
        with error_context(self._batching.label):
            for field, shape, sink in self._sinks:
                values = by_field.get(field.name)
                if values is None:
                    continue
                if field.per is Per.VALUE:
                    write_rows(sink, self._batching, block.unstacked(values), block.start, 0)
                elif field.per is Per.ROW:
                    write_run(sink, shape, block.unstacked(values), block.start)
                else:
                    start = block.first * math.prod(field.entry_shape)
                    write_run(sink, shape, values.ravel(), start)
            if item.is_last:
                for _, _, sink in self._sinks:
                    sink.finish()
