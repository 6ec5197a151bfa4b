"""From stored arrays to items of work, done on the job's devices and threads."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, zip_longest
from typing import Any, TypeVar

from numpy.typing import NDArray

from precond_cli.backends.allocation import allotted_memory, allotted_threads
from precond_cli.backends.base import Backend
from precond_cli.backends.cpu import CPU
from precond_cli.backends.host import LEAST_MEMORY, cpu_for, lacks_kernels, seconds_saved
from precond_cli.backends.threads import blas_threads, default_threads, ordered_map
from precond_cli.devices.choice import Devices
from precond_cli.errors import (
    Notice,
    NoticeKind,
    Notify,
    ResourceError,
    error_context,
    install_hint,
)
from precond_cli.fisher.stack import Stack
from precond_cli.formats.base import StoredArray
from precond_cli.formats.inputs import spooled
from precond_cli.formats.storage.runs import read_run
from precond_cli.jobs.runner.masks import Mask
from precond_cli.jobs.runner.minibatches import Batching, Block
from precond_cli.jobs.runner.plan import Cost, CostModel, Plan, Resources, make_plan
from precond_cli.jobs.runner.rows import RowReader

T = TypeVar("T")

SHARE_OF_ALLOCATION = 0.6  # The rest is for Python, libraries and the files' dirty pages.
WORTH_MENTIONING_SECONDS = 2.0
GPU_EIGEN_SIZE = 1024  # A GPU decomposes a smaller matrix no faster than the CPU's threads do.


@dataclass(frozen=True)
class Subject:
    """Arrays with the same rows, which are worked on together.

    An array beyond the `batchings`, such as a P to be judged, is laid out like the first one's
    result, and is not masked.
    """

    arrays: Sequence[StoredArray]
    batchings: Sequence[Batching]
    mask: Mask | None = None
    name: str | None = None  # Of the group that its results go into.
    beside: Mapping[str, StoredArray] = field(default_factory=dict)  # With a value for each row.


@dataclass
class WorkItem:
    """A block of a subject. `which` counts the subject's arrays."""

    subject: Subject
    plan: Plan
    block: Block
    readers: list[RowReader]
    copies: ExitStack  # Of arrays from a pipe. They go once the subject's last item is done.
    _values: dict[int, NDArray[Any]] = field(default_factory=dict)

    @property
    def batching(self) -> Batching:
        return self.subject.batchings[0]

    @property
    def in_panels(self) -> bool:
        return self.plan.panel_length is not None

    @property
    def is_last(self) -> bool:
        return self.block.first + self.block.count == self.batching.count

    def load(self, which: int = 0) -> NDArray[Any]:
        if which not in self._values:
            with error_context(self.readers[which].array.label):
                self._values[which] = self.readers[which].read_block(self.plan.backend, self.block)
        return self._values[which]

    def beside(self, name: str) -> NDArray[Any]:
        block = self.block
        return block.stacked(read_run(self.subject.beside[name], block.start, block.stop))

    def stack(self, backend: Backend, which: int = 0) -> Stack:
        block, reader, plan = self.block, self.readers[which], self.plan
        facts: dict[str, Any] = reader.facts(block) | {"spare_bytes": plan.spare_bytes}
        shape = 1, block.batch, reader.batching.cols
        if not self.in_panels or (plan.cuts_only_rows and shape[1] <= shape[2]):
            return Stack.of(backend, self.load(which), **facts)

        def fetch(rows: slice, cols: slice) -> NDArray[Any]:
            in_array = slice(block.start + rows.start, block.start + rows.stop)
            with error_context(reader.array.label):
                return reader.read(backend, in_array, cols)[None]

        facts |= {"panel_length": plan.panel_length, "workers": plan.panel_workers}
        return Stack(backend, shape, fetch, **facts)


class Engine:
    def __init__(self, resources: Resources, notify: Notify) -> None:
        self.threads = resources.threads or allotted_threads()
        self.memory = resources.max_memory or int(SHARE_OF_ALLOCATION * allotted_memory())
        self.devices = Devices(resources.device, self.threads, notify)
        self.bytes_ahead = 0  # Of the inputs that wait, which may make a GPU worth starting.
        self._threads_to_start = self.threads
        self._job_bytes, self._notify = resources.job_bytes, notify
        self._has_room_for_kernels = self.memory >= LEAST_MEMORY
        self._saved = 0.0  # What the compiled kernels would have saved this task so far.

    def for_one_task(self) -> "Engine":
        """A task's back end must not depend on which other tasks are still to be done."""
        return copy(self)

    def for_one_thread(self) -> "Engine":
        """An engine for one of the threads, with its share of the memory."""
        own = copy(self)
        own._threads_to_start, own.memory = 0, self.memory // self.threads
        return own

    def limiting_blas(self) -> AbstractContextManager[object]:
        # Those are the defaults of BLAS and of our kernels, which cost no time to set.
        is_unlimited = self.threads == os.cpu_count() == default_threads()
        return nullcontext() if is_unlimited else blas_threads(self.threads)

    def plan(self, subject: Subject, model: CostModel) -> Plan:
        cost, count = Cost.of(subject.arrays, subject.batchings, model), subject.batchings[0].count
        expected = max(count, file_size(subject.arrays[0].path) // cost.stored_bytes)
        flops = 0 if model.decomposes and cost.short < GPU_EIGEN_SIZE else cost.flops
        in_all = max(expected, self.bytes_ahead / cost.stored_bytes)
        size = flops * count, cost.stored_bytes * count
        backend = self.devices.pick(*size, times=in_all / count, is_single=model.is_single)
        if backend.is_host and not model.decomposes:
            backend = self._cpu_for(subject, max(expected, self._job_bytes / cost.stored_bytes))
        planner = partial(make_plan, cost, count, expected, self._threads_to_start, self.memory)
        with suppress(ResourceError):  # The memory that the kernels take may be what it lacks.
            if backend.is_host:
                return planner(backend)
        backend = CPU if backend.is_host else backend
        return self.devices.with_cpu_fallback(backend, planner)

    def _cpu_for(self, subject: Subject, matrices_in_job: float) -> Backend:
        each = sum(seconds_saved(side.batch, side.cols) for side in subject.batchings)
        each /= self.threads
        self._saved += each * subject.batchings[0].count  # A stream's length shows only as it goes.
        saving = max(self._saved, each * matrices_in_job) * self._has_room_for_kernels
        if saving > WORTH_MENTIONING_SECONDS and lacks_kernels():
            text = f"with Numba this job would be about twice as fast: {install_hint('fast')}"
            self._notify(Notice(NoticeKind.SLOW, text))
        return cpu_for(saving)

    def items(self, subject: Subject, model: CostModel) -> Iterator[WorkItem]:
        """What comes from a pipe is read here, in order."""
        arrays, first, copies = subject.arrays, subject.batchings[0], ExitStack()
        with error_context(first.label):
            plan = self.plan(subject, model)
            if plan.panel_length or first.splits_stored_rows:
                arrays = [copies.enter_context(spooled(array)) for array in arrays]
        mask = subject.mask.rows_of(first) if subject.mask else None
        readers = [
            RowReader(array, own or first, mask if own else None)
            for array, own in zip_longest(arrays, subject.batchings)
        ]
        for block in first.blocks(plan.per_block):
            item = WorkItem(subject, plan, block, readers, copies)
            for which, array in enumerate(arrays):
                if not array.seekable:
                    item.load(which)
            yield item

    def compute(self, item: WorkItem, work: Callable[[Backend], T]) -> tuple[T, str]:
        """Read an item in this thread, and work on it on its device, whose name comes back."""
        for which in range(0 if item.in_panels else len(item.readers)):
            item.load(which)
        with error_context(item.batching.label):
            return self.devices.with_cpu_fallback(
                item.plan.backend, lambda chosen: (chosen.run(partial(work, chosen)), chosen.name)
            )


def in_order(
    work: Callable[[WorkItem], T], items: Iterable[WorkItem]
) -> Generator[tuple[WorkItem, T], None, None]:
    """Like `map`, on as many threads as each item's plan asks for."""
    latest = 0

    def workers_for(item: WorkItem) -> int:
        """Small items reuse the last pool, which is cheaper than starting another."""
        nonlocal latest
        latest = latest if item.plan.workers is None else item.plan.workers
        return latest

    for workers, alike in groupby(items, workers_for):
        with closing(ordered_map(lambda item: (item, work(item)), alike, workers)) as done:
            for item, result in done:
                yield item, result
                if item.is_last:
                    item.copies.close()


def file_size(path: str) -> int:
    """0 for a pipe, or for a file that cannot be found."""
    with suppress(OSError):
        return os.fstat(0).st_size if path == "-" else os.path.getsize(path)
    return 0
