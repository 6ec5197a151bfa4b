"""What .npy files and Kaldi archives share: records of P that follow one another."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from precond_cli.errors import InputError
from precond_cli.formats.base import ArraySink, Setting, Writer
from precond_cli.formats.disk import Writable, copy, scratch
from precond_cli.formats.sinks import DroppedSink, Records, RecordSink


class SequenceWriter(Writer):
    is_container = False

    def __init__(self, path: str, target: Writable) -> None:
        self.path, self.target = path, target
        self.size = 0

    @abstractmethod
    def records(
        self, name: str | None, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Records: ...

    def create(
        self,
        group: str | None,
        field: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        in_order: bool = True,
    ) -> ArraySink:
        if field != "P":
            return DroppedSink()
        records = self.records(group, shape, dtype)
        offset, self.size = self.size, self.size + records.size
        if in_order or self.target.seekable:
            return RecordSink(self.target, offset, records)
        store = scratch(records.size)
        return RecordSink(
            store, 0, records, on_finish=lambda: copy(store, 0, records.size, self.target, offset)
        )

    def record_settings(self, settings: Mapping[str, Setting]) -> None:
        pass

    def complete(self) -> None:
        if not self.size:
            cause = "this format holds only P, and there is none to write"
            raise InputError(cause, where=self.path, hint="write to a .h5 or .npz file")
