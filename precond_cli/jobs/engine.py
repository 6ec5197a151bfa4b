"""Where and in what portions an array is computed, within the job's threads and memory."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from precond_cli.backends.allocation import allotted_memory, allotted_threads
from precond_cli.backends.base import Backend
from precond_cli.backends.choice import Devices
from precond_cli.backends.cpu import CPU
from precond_cli.backends.threads import EXTRA_IN_FLIGHT, blas_threads, ordered_map
from precond_cli.errors import ResourceError, concerning
from precond_cli.fisher.settings import Settings
from precond_cli.fisher.stack import Stack
from precond_cli.formats.base import StoredArray
from precond_cli.formats.inputs import open_arrays, spooled
from precond_cli.jobs.masks import Mask
from precond_cli.jobs.minibatches import Block, Layout, RowReader
from precond_cli.jobs.resources import Resources, size_text

T = TypeVar("T")

SHARE_OF_ALLOCATION = 0.6  # The rest is for Python, libraries and the files' dirty pages.
GPU_READERS = 4
GPU_EIGEN_SIZE = 1024
WORTH_A_THREAD = 1e7  # Operations. Less than this is mostly Python, which threads cannot share.
CACHE_FRIENDLY_BYTES = 64 << 20


class Appetite(NamedTuple):
    """A command's working set: bytes per value of R, and float64 copies of K and of a column."""

    per_value: int
    grams: int
    columns: int
    passes: int = 1  # Its arithmetic, as a multiple of the preconditioner's.
    decomposes: bool = False


class Plan(NamedTuple):
    be: Backend
    per_block: int  # Minibatches.
    workers: int = 0  # Threads that take a block each. With none, BLAS has the threads.
    panel_length: int | None = None  # If a matrix is taken in panels.
    panel_workers: int = 0
    spare_bytes: int = 0


@dataclass
class Piece:
    """A block of work. `readers` are R and then any arrays laid out like it."""

    plan: Plan
    block: Block
    readers: list[RowReader]
    values: list[NDArray[Any] | None]
    beside: dict[str, StoredArray] = field(default_factory=dict)  # With a value for each row.

    @property
    def layout(self) -> Layout:
        return self.readers[0].layout

    @property
    def in_panels(self) -> bool:
        return self.plan.panel_length is not None

    def load(self, which: int) -> NDArray[Any]:
        values, reader = self.values[which], self.readers[which]
        if values is None:
            with concerning(reader.array.label):
                values = self.values[which] = reader.read_block(self.plan.be, self.block)
        return values

    def stack(self, be: Backend, which: int = 0) -> Stack:
        block, reader, plan = self.block, self.readers[which], self.plan
        facts: dict[str, Any] = reader.facts(block) | {"spare_bytes": plan.spare_bytes}
        if not self.in_panels:
            return Stack.of(be, self.load(which), **facts)

        def fetch(rows: slice, cols: slice) -> NDArray[Any]:
            in_array = slice(block.start + rows.start, block.start + rows.stop)
            with concerning(reader.array.label):
                return reader.read(be, in_array, cols)[None]

        shape = 1, block.batch, self.layout.cols
        return Stack(
            be, shape, fetch, panel_length=plan.panel_length, workers=plan.panel_workers, **facts
        )


class Engine:
    def __init__(self, resources: Resources, warn: Callable[[str], None]) -> None:
        self.threads = resources.threads or allotted_threads()
        self.memory = resources.max_memory or int(SHARE_OF_ALLOCATION * allotted_memory())
        self.devices = Devices(resources.device, self.threads, warn)
        self.warn = warn
        self.bytes_ahead = 0  # Of the inputs that wait, which may make a GPU worth starting.
        self.shares_blocks = True
        self._was_shared = False

    def for_one_thread(self, warn: Callable[[str], None]) -> "Engine":
        """An engine for one of the threads, with its share of the memory."""
        own = copy(self)
        own.shares_blocks, own.memory, own.warn = False, self.memory // self.threads, warn
        return own

    def limiting_blas(self) -> AbstractContextManager[object]:
        is_unlimited = self.threads == os.cpu_count()  # BLAS's own default, at no cost in time.
        return nullcontext() if is_unlimited else blas_threads(self.threads)

    def plan(self, array: StoredArray, layout: Layout, appetite: Appetite) -> Plan:
        N, D, count = layout.batch, layout.cols, layout.count
        n, settings = min(N, D), layout.settings
        decomposes = settings.eigs or settings.per_row_lambda or appetite.decomposes
        flops = appetite.passes * (N * D * (3 * n + 100) + n**3 * (10 if decomposes else 2))
        matrix_bytes = N * D * array.dtype.itemsize
        # A GPU decomposes one matrix at a time, and a small one no faster than the CPU does.
        offered = 0 if decomposes and n < GPU_EIGEN_SIZE else flops
        ahead = max(0, self.bytes_ahead / matrix_bytes - count)
        be = self.devices.pick(offered * count, flops_ahead=offered * ahead)
        memory = be.usable_memory(self.memory)
        gram_bytes = 8 * n * n * (appetite.grams + 3 * decomposes)
        per_value = appetite.per_value + 3 * array.dtype.itemsize
        footprint = per_value * N * D + gram_bytes + 8 * appetite.columns * N
        # One pass over a long matrix in small panels is faster than over all of it at once.
        is_long = max(N, D) > 32 * n and 8 * N * D > CACHE_FRIENDLY_BYTES
        if footprint > memory or (be is CPU and is_long and settings.precision == "double"):
            return self._plan_panels(be, layout, memory, gram_bytes, per_value)

        expected = max(count, file_size(array.path) // matrix_bytes)
        workers = self.threads if be is CPU else GPU_READERS
        # In flight but not being computed, a block is only its input or its result.
        waiting = 2 * array.dtype.itemsize * N * D
        most = memory // (workers * footprint + EXTRA_IN_FLIGHT * waiting)
        per_block = max(1, min(most, be.block_bytes // (8 * N * D)))
        if be is CPU:
            per_block = min(per_block, max(-(-expected // workers), int(WORTH_A_THREAD / flops)))
        if flops * min(count, per_block) >= WORTH_A_THREAD or per_block < count:
            self._was_shared = expected // per_block >= (max(workers, 2) if be is CPU else 2)
        if not (most and self._was_shared and self.shares_blocks):
            return Plan(be, per_block, spare_bytes=max(memory - footprint * per_block, memory // 4))
        return Plan(be, per_block, workers, spare_bytes=memory // (2 * workers))

    def _plan_panels(
        self, be: Backend, layout: Layout, memory: int, gram_bytes: int, per_value: int
    ) -> Plan:
        n, length = sorted((layout.batch, layout.cols))
        shortest = min(length, max(1, n // 8))
        needed = gram_bytes + per_value * n * shortest
        if needed > memory:
            raise ResourceError(
                f"the {n:,}×{n:,} Gram matrix and its inverse need {size_text(needed)} of memory, "
                f"and {size_text(memory)} is allowed on {be.name}",
                hint="raise --max-memory, or cut the rows into minibatches with --batch-size",
            )
        room = (memory - gram_bytes) * 2 // 3
        # A panel much shorter than K is wide would spend its time adding to K.
        worthwhile = min(4 * n, 4096)
        workers = self.threads if be is CPU and self.threads > 1 and self.shares_blocks else 0
        in_flight = workers + EXTRA_IN_FLIGHT
        fitting = (room - in_flight * 8 * n * n) // (n * (workers * per_value + in_flight * 8))
        if not workers or fitting < worthwhile:
            workers, fitting = 0, max(shortest, room // (per_value * n))
        panel_length = min(fitting, max(be.block_bytes // (8 * n), worthwhile))
        return Plan(be, 1, 0, panel_length, workers, spare_bytes=(memory - gram_bytes) // 2)

    def pieces_of(
        self,
        addresses: Iterable[str],
        settings: Settings,
        mask: Mask | None,
        appetite: Appetite,
        cleanup: ExitStack,
        on_links: Callable[[tuple[str, ...]], None] = lambda files: None,
    ) -> Iterator[Piece]:
        """The work on every array at these addresses. `on_links` hears of files they link to."""
        for address in addresses:
            for array in cleanup.enter_context(open_arrays(address, warn=self.warn)):
                if mask and mask.is_stored_as(array):
                    continue
                if array.files[1:]:
                    on_links(array.files[1:])
                layout = Layout.of(array, settings)
                yield from self.pieces([array], layout, mask, appetite, cleanup)

    def pieces(
        self,
        arrays: list[StoredArray],
        layout: Layout,
        mask: Mask | None,
        appetite: Appetite,
        cleanup: ExitStack,
    ) -> Iterator[Piece]:
        """The work on R and its companions. What comes from a pipe is read here, in order."""
        with concerning(layout.label):
            plan = self.plan(arrays[0], layout, appetite)
            if plan.panel_length or layout.splits_stored_rows:
                arrays = [cleanup.enter_context(spooled(array)) for array in arrays]
        masks = [mask.rows_of(layout) if mask else None] + [None] * (len(arrays) - 1)
        readers = [RowReader(array, layout, own) for array, own in zip(arrays, masks, strict=True)]
        for block in layout.blocks(plan.per_block):
            piece = Piece(plan, block, readers, [None] * len(readers))
            for which, array in enumerate(arrays):
                if not array.seekable:
                    piece.load(which)
            yield piece

    def map(self, work: Callable[[Piece], T], pieces: Iterable[Piece]) -> Generator[T, None, None]:
        """Do the pieces in order, with reading, computing and the caller's writing overlapped."""
        for workers, alike in groupby(pieces, lambda piece: piece.plan.workers):
            yield from ordered_map(work, alike, workers)

    def compute(self, piece: Piece, work: Callable[[Backend], T]) -> T:
        """Do a piece's arithmetic on its device, once its values have been read in this thread."""
        if not piece.in_panels:
            for which in range(len(piece.readers)):
                piece.load(which)
        with concerning(piece.layout.label):
            return self.devices.attempt(piece.plan.be, lambda be: be.run(partial(work, be)))


def file_size(path: str) -> int:
    with suppress(OSError):
        return os.fstat(0).st_size if path == "-" else os.path.getsize(path)
    return 0
