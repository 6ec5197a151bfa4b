"""From stored arrays to pieces of work, done on the job's devices and threads."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from numpy.typing import NDArray

from precond_cli.backends.allocation import allotted_memory, allotted_threads
from precond_cli.backends.base import Backend
from precond_cli.backends.choice import Devices
from precond_cli.backends.threads import blas_threads, ordered_map
from precond_cli.errors import error_context
from precond_cli.fisher.settings import Settings
from precond_cli.fisher.stack import Stack
from precond_cli.formats.base import StoredArray
from precond_cli.formats.inputs import open_arrays, spooled
from precond_cli.jobs.runner.masks import Mask, without_mask
from precond_cli.jobs.runner.minibatches import Batching, Block, RowReader
from precond_cli.jobs.runner.plan import Cost, CostModel, Plan, Resources, make_plan

T = TypeVar("T")

SHARE_OF_ALLOCATION = 0.6  # The rest is for Python, libraries and the files' dirty pages.
GPU_EIGEN_SIZE = 1024  # A GPU decomposes a smaller matrix no faster than the CPU's threads do.


@dataclass
class WorkItem:
    """A block of work. `readers` are R and then any arrays laid out like it."""

    plan: Plan
    block: Block
    readers: list[RowReader]
    copies: ExitStack  # Of arrays from a pipe. They go once the array's last piece is done.
    beside: dict[str, StoredArray] = field(default_factory=dict)  # With a value for each row.
    _values: dict[int, NDArray[Any]] = field(default_factory=dict)

    @property
    def batching(self) -> Batching:
        return self.readers[0].batching

    @property
    def in_panels(self) -> bool:
        return self.plan.panel_length is not None

    @property
    def is_last(self) -> bool:
        return self.block.first + self.block.count == self.batching.count

    def load(self, which: int) -> NDArray[Any]:
        if which not in self._values:
            with error_context(self.readers[which].array.label):
                self._values[which] = self.readers[which].read_block(self.plan.backend, self.block)
        return self._values[which]

    def stack(self, backend: Backend, which: int = 0) -> Stack:
        block, reader, plan = self.block, self.readers[which], self.plan
        facts: dict[str, Any] = reader.facts(block) | {"spare_bytes": plan.spare_bytes}
        if not self.in_panels:
            return Stack.of(backend, self.load(which), **facts)

        def fetch(rows: slice, cols: slice) -> NDArray[Any]:
            in_array = slice(block.start + rows.start, block.start + rows.stop)
            with error_context(reader.array.label):
                return reader.read(backend, in_array, cols)[None]

        shape = 1, block.batch, self.batching.cols
        return Stack(
            backend,
            shape,
            fetch,
            panel_length=plan.panel_length,
            workers=plan.panel_workers,
            **facts,
        )


class Engine:
    def __init__(self, resources: Resources, warn: Callable[[str], None]) -> None:
        self.threads = resources.threads or allotted_threads()
        self.memory = resources.max_memory or int(SHARE_OF_ALLOCATION * allotted_memory())
        self.devices = Devices(resources.device, self.threads, warn)
        self.warn = warn
        self.bytes_ahead = 0  # Of the inputs that wait, which may make a GPU worth starting.
        self._threads_to_start = self.threads

    def for_one_thread(self, warn: Callable[[str], None]) -> "Engine":
        """An engine for one of the threads, with its share of the memory."""
        own = copy(self)
        own._threads_to_start, own.memory, own.warn = 0, self.memory // self.threads, warn
        return own

    def limiting_blas(self) -> AbstractContextManager[object]:
        is_unlimited = self.threads == os.cpu_count()  # BLAS's own default, at no cost in time.
        return nullcontext() if is_unlimited else blas_threads(self.threads)

    def plan(self, array: StoredArray, batching: Batching, cost_model: CostModel) -> Plan:
        cost, count = Cost.of(array, batching, cost_model), batching.count
        expected = max(count, file_size(array.path) // cost.stored_bytes)
        flops = 0 if cost.decomposes and cost.short < GPU_EIGEN_SIZE else cost.flops
        in_all = max(expected, self.bytes_ahead / cost.stored_bytes)
        backend = self.devices.pick(flops * count, cost.stored_bytes * count, times=in_all / count)
        planner = partial(make_plan, cost, count, expected, self._threads_to_start, self.memory)
        return self.devices.attempt(backend, planner)

    def pieces_of(
        self,
        address: str,
        settings: Settings,
        mask: Mask | None,
        cost_model: CostModel,
        cleanup: ExitStack,
        on_links: Callable[[tuple[str, ...]], None] = lambda files: None,
    ) -> Iterator[WorkItem]:
        """The work on every array at an address. `on_links` hears of files that they link to."""
        arrays = cleanup.enter_context(open_arrays(address, warn=self.warn))
        for array in without_mask(arrays, mask):
            if array.files[1:]:
                on_links(array.files[1:])
            yield from self.pieces([array], Batching.of(array, settings), mask, cost_model)

    def pieces(
        self,
        arrays: list[StoredArray],
        batching: Batching,
        mask: Mask | None,
        cost_model: CostModel,
    ) -> Iterator[WorkItem]:
        """The work on R and its companions. What comes from a pipe is read here, in order."""
        copies = ExitStack()
        with error_context(batching.label):
            plan = self.plan(arrays[0], batching, cost_model)
            if plan.panel_length or batching.splits_stored_rows:
                arrays = [copies.enter_context(spooled(array)) for array in arrays]
        masks = [mask.rows_of(batching) if mask else None] + [None] * (len(arrays) - 1)
        readers = [
            RowReader(array, batching, own) for array, own in zip(arrays, masks, strict=True)
        ]
        for block in batching.blocks(plan.per_block):
            piece = WorkItem(plan, block, readers, copies)
            for which, array in enumerate(arrays):
                if not array.seekable:
                    piece.load(which)
            yield piece

    def map(
        self, work: Callable[[WorkItem], T], pieces: Iterable[WorkItem], cleanup: ExitStack
    ) -> Iterator[tuple[WorkItem, T]]:
        """Do the pieces in order, with reading, computing and the caller's writing overlapped."""
        return cleanup.enter_context(closing(_in_order(work, pieces)))

    def compute(self, piece: WorkItem, work: Callable[[Backend], T]) -> T:
        """Do a piece's arithmetic on its device, once its values have been read in this thread."""
        if not piece.in_panels:
            for which in range(len(piece.readers)):
                piece.load(which)
        with error_context(piece.batching.label):
            return self.devices.attempt(
                piece.plan.backend, lambda backend: backend.run(partial(work, backend))
            )


def _in_order(
    work: Callable[[WorkItem], T], pieces: Iterable[WorkItem]
) -> Generator[tuple[WorkItem, T], None, None]:
    latest = 0

    def workers_for(piece: WorkItem) -> int:
        """A trifle goes the way of the piece before it, which saves starting a new pool."""
        nonlocal latest
        latest = latest if piece.plan.workers is None else piece.plan.workers
        return latest

    for workers, alike in groupby(pieces, workers_for):
        with closing(ordered_map(lambda piece: (piece, work(piece)), alike, workers)) as done:
            for piece, result in done:
                yield piece, result
                if piece.is_last:
                    piece.copies.close()


def file_size(path: str) -> int:
    """0 for a pipe, or for a file that cannot be found."""
    with suppress(OSError):
        return os.fstat(0).st_size if path == "-" else os.path.getsize(path)
    return 0
