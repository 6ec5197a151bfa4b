"""From stored arrays to items of work, done on the job's devices and threads."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, zip_longest
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import NDArray

from precond_cli.backends.allocation import allotted_memory, allotted_threads
from precond_cli.backends.base import Backend
from precond_cli.backends.threads import blas_threads, default_threads, ordered_map
from precond_cli.devices.choice import Devices, seconds_saved
from precond_cli.errors import Notify, error_context
from precond_cli.fisher.stack import Fetch, Stack, slices_of
from precond_cli.formats.base import StoredArray
from precond_cli.formats.inputs import spooled
from precond_cli.formats.storage.runs import read_run
from precond_cli.jobs.runner.masks import Mask
from precond_cli.jobs.runner.minibatches import Batching, Block
from precond_cli.jobs.runner.plan import Cost, CostModel, Plan, Resources, Side, make_plan
from precond_cli.jobs.runner.rows import RowReader

T = TypeVar("T")

SHARE_OF_ALLOCATION = 0.6  # The rest is for Python, libraries and the files' dirty pages.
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
    """A block of a subject. `which` is the place of an array among the subject's."""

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
        """As `read`, but only once."""
        if which not in self._values:
            self._values[which] = self.read(which)
        return self._values[which]

    def read(self, which: int) -> NDArray[Any]:
        reader = self.readers[which]
        with error_context(reader.array.label):
            return reader.read_block(self.plan.backend, self.block)

    def beside(self, name: str) -> NDArray[Any]:
        block = self.block
        return block.stacked(read_run(self.subject.beside[name], block.start, block.stop))

    def stack(self, backend: Backend, which: int = 0) -> Stack:
        block, reader = self.block, self.readers[which]
        shape = block.count, block.batch, reader.batching.cols

        def read_panel(rows: slice, cols: slice) -> NDArray[Any]:
            in_array = slice(block.start + rows.start, block.start + rows.stop)
            with error_context(reader.array.label):
                return reader.read(backend, in_array, cols)[None]

        if self.plan.cuts(block.batch, reader.batching.cols):
            fetch: Fetch = read_panel
        else:
            fetch = slices_of(backend.to_device(self.load(which)))
        return self.plan.stack(backend, shape, fetch, **reader.facts(block))


class Outcome(NamedTuple, Generic[T]):
    """What some work on an item gave, and the name of the device that did it."""

    value: T
    device: str


class Engine:
    """The job's threads, memory and devices. It cuts subjects into items that fit them."""

    def __init__(self, resources: Resources, notify: Notify) -> None:
        self.threads = resources.threads or allotted_threads()
        self.memory = resources.max_memory or int(SHARE_OF_ALLOCATION * allotted_memory())
        self.devices = Devices(resources.device, self.threads, notify)
        self.bytes_ahead = 0  # Of the inputs that wait, which may make a GPU worth starting.
        self._threads_to_start = self.threads
        self._sharers = 1  # How many engines share the job's memory.
        self._job_bytes = resources.job_bytes

    def for_one_thread(self) -> "Engine":
        """An engine for one of the threads, with its share of the memory."""
        own = copy(self)
        own._threads_to_start = 0
        own.memory = self.memory // self.threads
        own._sharers = self.threads
        return own

    def limiting_blas(self) -> AbstractContextManager[object]:
        # BLAS and our kernels take every core by default, and setting a limit takes time.
        is_unlimited = self.threads == os.cpu_count() == default_threads()
        return nullcontext() if is_unlimited else blas_threads(self.threads)

    def items(
        self, subjects: Iterable[Subject], model_of: Callable[[Subject], CostModel]
    ) -> Iterator[WorkItem]:
        """The blocks of one input's subjects. What comes from a pipe is read here, in order."""
        bytes_so_far = 0  # A pipe's length shows only as it goes.
        for subject in subjects:
            first = subject.batchings[0]
            cost = _cost_of(subject, model_of(subject))
            bytes_so_far += cost.stored_bytes * first.count
            with error_context(first.label):
                plan = self._plan(subject, cost, job_bytes=max(self._job_bytes, bytes_so_far))
            yield from self._items_of(subject, plan)

    def _plan(self, subject: Subject, cost: Cost, *, job_bytes: int) -> Plan:
        model, count = cost.model, subject.batchings[0].count
        expected = max(count, file_size(subject.arrays[0].path) // cost.stored_bytes)
        flops = 0 if model.decomposes and cost.short < GPU_EIGEN_SIZE else cost.flops
        saving_each = 0.0  # The seconds that the compiled kernels would save on one minibatch.
        if not model.decomposes:
            saving_each = sum(seconds_saved(side.rows, side.cols) for side in cost.sides)
        # The saving is the whole job's, done already or not, so that a rerun chooses alike.
        backend = self.devices.pick(
            flops * count,
            cost.stored_bytes * count,
            times=max(expected, self.bytes_ahead / cost.stored_bytes) / count,
            is_single=model.is_single,
            kernels_saving=saving_each * job_bytes / cost.stored_bytes / self.threads,
            spare_memory=(self.memory - cost.least_bytes) * self._sharers,
        )

        def plan_on(chosen: Backend) -> Plan:
            memory = chosen.usable_memory(self.memory)
            return make_plan(
                chosen,
                cost,
                count=count,
                expected=expected,
                threads=self._threads_to_start,
                memory=memory,
                is_device_short=memory < self.memory and not chosen.is_host,
            )

        return self.devices.with_cpu_fallback(backend, plan_on)

    def _items_of(self, subject: Subject, plan: Plan) -> Iterator[WorkItem]:
        arrays, first = subject.arrays, subject.batchings[0]
        copies = ExitStack()
        if plan.panel_length or first.splits_stored_rows:
            with error_context(first.label):
                arrays = [copies.enter_context(spooled(array)) for array in arrays]
        mask = subject.mask.rows_of(first) if subject.mask else None
        readers = [
            RowReader(array, batching, mask) if batching else RowReader(array, first, mask=None)
            for array, batching in zip_longest(arrays, subject.batchings)
        ]
        for block in first.blocks(plan.per_block):
            item = WorkItem(subject, plan, block, readers, copies)
            for which, array in enumerate(arrays):
                if not array.seekable:
                    item.load(which)
            yield item

    def read_and_run(self, item: WorkItem, work: Callable[[Backend], T]) -> Outcome[T]:
        """Read an item in this thread, and do the work on its device, or the CPU if that fails."""

        def run_on(backend: Backend) -> Outcome[T]:
            return Outcome(backend.run(partial(work, backend)), backend.name)

        if not item.in_panels:
            for which in range(len(item.readers)):
                item.load(which)
        with error_context(item.batching.label):
            return self.devices.with_cpu_fallback(item.plan.backend, run_on)


def _cost_of(subject: Subject, model: CostModel) -> Cost:
    sides = [
        Side(batching.batch, batching.cols, array.dtype.itemsize)
        for array, batching in zip(subject.arrays, subject.batchings, strict=False)
    ]
    return Cost.of(sides, model, is_seekable=subject.arrays[0].seekable)


def in_order(
    work: Callable[[WorkItem], T], items: Iterable[WorkItem]
) -> Generator[tuple[WorkItem, T], None, None]:
    """Like `map`, on as many threads as each item's plan asks for."""
    latest = 0

    def workers_for(item: WorkItem) -> int:
        """Small items reuse the last pool, which is cheaper than starting another."""
        nonlocal latest
        if not item.plan.is_trivial:
            latest = item.plan.block_threads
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
