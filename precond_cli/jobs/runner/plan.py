"""What a run may use, and the portions of work that fit that memory and fill those threads."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from precond_cli.backends.base import Backend, block_length
from precond_cli.backends.threads import EXTRA_IN_FLIGHT
from precond_cli.errors import GpuError, InputError, ResourceError
from precond_cli.fisher.stack import is_faster_in_panels, shortest_useful_panel
from precond_cli.formats.base import StoredArray
from precond_cli.jobs.runner.minibatches import Batching

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
MOST_THREADS = 1024


@dataclass(frozen=True)
class Resources:
    device: str = "auto"
    threads: int | None = None
    max_memory: int | None = None
    job_bytes: int = 0  # Of all its inputs, done already or not.

    def __post_init__(self) -> None:
        if self.threads is not None and not 1 <= self.threads <= MOST_THREADS:
            raise InputError(f"--threads must be from 1 to {MOST_THREADS}, not {self.threads}")


def parse_size(text: str | None) -> int | None:
    """Bytes, from a text such as 512M, 1.5G or 4GiB."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]*)?) ?(?:([KMGT])I?)?B?", text.upper())
    size = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if size < _UNITS["M"]:
        raise InputError(f"--max-memory must be a size of at least 1M, such as 4G, not {text!r}")
    return size


def size_text(size: int) -> str:
    """Rounded up, and in a form that --max-memory takes."""
    if size < 10 * _UNITS["G"]:
        return f"{math.ceil(size / _UNITS['M'])}M"
    return f"{math.ceil(size / _UNITS['G'])}G"


GPU_READERS = 4
WORTH_A_THREAD = 1e7  # Operations. Less than this is mostly Python, which threads cannot share.


class Panels(Enum):
    """Which matrices an operation can take in panels, along their longer side."""

    NEVER = auto()
    ANY = auto()
    OF_ROWS = auto()  # A wide matrix stays whole.


class CostModel(NamedTuple):
    """An operation's working set: bytes per value of R, and float64 copies of K and of a column."""

    per_value: int
    grams: int
    columns: int
    passes: int = 1  # Its arithmetic, as a multiple of the preconditioner's.
    decomposes: bool = False
    panels: Panels = Panels.ANY
    extra_bytes: int = 0  # For each minibatch.
    extra_flops: int = 0
    is_single: bool = False


class Plan(NamedTuple):
    backend: Backend
    per_block: int  # Minibatches.
    workers: int | None = 0  # Threads that take a block each. With 0, BLAS has the threads.
    panel_length: int | None = None  # If a matrix is taken in panels.
    panel_workers: int = 0
    spare_bytes: int = 0
    cuts_only_rows: bool = False
    may_start_again: bool = False  # And so write its panels a second time.


class Cost(NamedTuple):
    """Of one minibatch, summed over a subject's arrays. A *line* is a panel of length one."""

    model: CostModel
    short: int  # The side of the largest Gram matrix.
    values: int
    stored_bytes: int
    flops: int
    lines: int  # 0 if nothing can be cut into panels.
    line_values: int
    line_bytes: int
    fixed_bytes: int  # Whatever the panels' length.
    row_bytes: int
    prefers_panels: bool

    @property
    def footprint(self) -> int:
        return self.lines * self.line_bytes + self.fixed_bytes + self.row_bytes

    @staticmethod
    def of(
        arrays: Sequence[StoredArray], batchings: Sequence[Batching], model: CostModel
    ) -> "Cost":
        short = values = stored_bytes = lines = line_values = line_bytes = 0
        flops, fixed_bytes, N = model.extra_flops, model.extra_bytes, batchings[0].batch
        for array, batching in zip(arrays, batchings, strict=False):
            D, itemsize = batching.cols, array.dtype.itemsize
            n, per_value = min(N, D), model.per_value + 3 * itemsize
            short, values = max(short, n), values + N * D
            stored_bytes += N * D * itemsize
            flops += model.passes * (N * D * (3 * n + 100) + n**3 * (10 if model.decomposes else 2))
            fixed_bytes += 8 * n * n * (model.grams + 3 * model.decomposes)
            if model.panels is Panels.NEVER or (model.panels is Panels.OF_ROWS and N <= D):
                fixed_bytes += per_value * N * D
            else:
                lines, line_values = max(N, D), line_values + n
                line_bytes += per_value * n
        is_long = is_faster_in_panels(short, lines)
        prefers_panels = is_long and arrays[0].seekable
        row_bytes = 8 * model.columns * N * len(batchings)
        sizes = lines, line_values, line_bytes, fixed_bytes, row_bytes
        return Cost(model, short, values, stored_bytes, flops, *sizes, prefers_panels)


def make_plan(
    cost: Cost, count: int, expected: int, threads: int, limit: int, backend: Backend
) -> Plan:
    """For an array of `count` minibatches, in a file that seems to hold `expected` like them.

    `threads` is 0 if none may be started. `workers` is None for work too small to care.
    """
    memory = backend.usable_memory(limit)
    workspace = cost.model.decomposes * backend.eigen_workspace_bytes
    cost = cost._replace(fixed_bytes=cost.fixed_bytes + workspace)
    if cost.footprint > memory or (backend.is_host and cost.prefers_panels):
        is_device_short = memory < limit and not backend.is_host
        return _in_panels(cost, threads, memory, backend, is_device_short=is_device_short)
    workers = threads if backend.is_host or not threads else GPU_READERS
    # In flight but not being computed, a block is only its input and its result.
    fitting = memory // (workers * cost.footprint + EXTRA_IN_FLIGHT * 2 * cost.stored_bytes)
    per_block = block_length(backend.block_bytes, cost.values + backend.overhead_values)
    if backend.is_host and workers:
        per_block = min(per_block, max(-(-expected // workers), int(WORTH_A_THREAD / cost.flops)))
    per_block = max(1, min(per_block, fitting, memory // cost.footprint))
    enough_blocks = expected // per_block >= (max(workers, 2) if backend.is_host else 2)
    if not (workers and fitting and enough_blocks):
        spare = max(memory - cost.footprint * per_block, memory // 4)
        return Plan(backend, per_block, spare_bytes=spare)
    is_small = count <= per_block and cost.flops * count < WORTH_A_THREAD
    return Plan(
        backend, per_block, None if is_small else workers, spare_bytes=memory // (2 * workers)
    )


def _in_panels(
    cost: Cost, threads: int, memory: int, backend: Backend, *, is_device_short: bool
) -> Plan:
    n, model = cost.short, cost.model
    shortest = min(cost.lines, max(1, n // 8))
    needed = cost.fixed_bytes + (cost.line_bytes * shortest if cost.lines else cost.row_bytes)
    if needed > memory:
        is_cut = cost.lines and model.panels is not Panels.OF_ROWS
        what = f"the {n:,}×{n:,} Gram matrix and its inverse need" if is_cut else "one matrix needs"
        hint = "use --device cpu" if is_device_short else "raise --max-memory"
        if model.panels is not Panels.NEVER:
            hint += ", or cut the rows into minibatches with --batch-size"
        allowed = f"{size_text(memory)} is allowed on {backend.name}"
        error = GpuError if is_device_short else ResourceError
        raise error(f"{what} {size_text(needed)} of memory, and {allowed}", hint=hint)
    spare = memory - cost.fixed_bytes
    # The vectors with a value per row make the panels smaller, but never refuse a matrix.
    room = max((spare - cost.row_bytes) * 2 // 3, spare // 8)
    worthwhile = shortest_useful_panel(n)
    workers = threads if backend.is_host and threads > 1 else 0
    in_flight = workers + EXTRA_IN_FLIGHT
    partial_sums = in_flight * (8 * n * n + model.extra_bytes // 3)
    fitting = (room - partial_sums) // (
        workers * cost.line_bytes + in_flight * 8 * cost.line_values
    )
    if not workers or fitting < worthwhile:
        workers, fitting = 0, max(shortest, room // cost.line_bytes)
    length = min(fitting, max(block_length(backend.block_bytes, cost.line_values), worthwhile))
    # A failed GPU hands over to the CPU, and single precision to double.
    may_start_again = model.is_single or not backend.is_host
    by_rows = model.panels is Panels.OF_ROWS
    return Plan(backend, 1, 0, length, workers, spare // 2, by_rows, may_start_again)
