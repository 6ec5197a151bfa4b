"""In what portions an array is computed, so that it fits the memory and fills the threads."""

from dataclasses import dataclass
from typing import NamedTuple

from precond_cli.backends.base import Backend
from precond_cli.backends.cpu import CPU
from precond_cli.backends.threads import EXTRA_IN_FLIGHT
from precond_cli.errors import GpuError, ResourceError
from precond_cli.fisher.solver import tries_single
from precond_cli.formats.base import StoredArray
from precond_cli.jobs.minibatches import Layout
from precond_cli.jobs.resources import size_text

GPU_READERS = 4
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
    workers: int | None = 0  # Threads that take a block each. With 0, BLAS has the threads.
    panel_length: int | None = None  # If a matrix is taken in panels.
    panel_workers: int = 0
    spare_bytes: int = 0


@dataclass(frozen=True)
class Cost:
    """Of one minibatch."""

    short: int
    long: int
    stored_bytes: int
    flops: int
    decomposes: bool
    per_value: int
    gram_bytes: int
    row_bytes: int
    footprint: int
    prefers_panels: bool

    @staticmethod
    def of(array: StoredArray, layout: Layout, appetite: Appetite) -> "Cost":
        settings, values = layout.settings, layout.batch * layout.cols
        n, long = sorted((layout.batch, layout.cols))
        decomposes = settings.eigs or settings.per_row_lambda or appetite.decomposes
        per_value = appetite.per_value + 3 * array.dtype.itemsize
        gram_bytes = 8 * n * n * (appetite.grams + 3 * decomposes)
        row_bytes = 8 * appetite.columns * layout.batch
        # A long matrix goes faster in panels, which stay in the caches and share the threads.
        is_long = long > 32 * n and 8 * values > CACHE_FRIENDLY_BYTES
        return Cost(
            short=n,
            long=long,
            stored_bytes=values * array.dtype.itemsize,
            flops=appetite.passes * (values * (3 * n + 100) + n**3 * (10 if decomposes else 2)),
            decomposes=decomposes,
            per_value=per_value,
            gram_bytes=gram_bytes,
            row_bytes=row_bytes,
            footprint=per_value * values + gram_bytes + row_bytes,
            prefers_panels=is_long and array.seekable and not tries_single(settings, long),
        )


def make_plan(cost: Cost, count: int, expected: int, threads: int, limit: int, be: Backend) -> Plan:
    """For an array of `count` minibatches, in a file that seems to hold `expected` like them.

    `threads` is 0 if none may be started. `workers` is None for work too small to care.
    """
    memory = be.usable_memory(limit)
    if cost.footprint > memory or (be is CPU and cost.prefers_panels):
        return _in_panels(cost, threads, memory, be, is_device_short=memory < limit)
    workers = threads if be is CPU or not threads else GPU_READERS
    # In flight but not being computed, a block is only its input and its result.
    fitting = memory // (workers * cost.footprint + EXTRA_IN_FLIGHT * 2 * cost.stored_bytes)
    per_block = be.block_bytes // (8 * cost.short * cost.long)
    if be is CPU and workers:
        per_block = min(per_block, max(-(-expected // workers), int(WORTH_A_THREAD / cost.flops)))
    per_block = max(1, min(per_block, fitting, memory // cost.footprint))
    enough_blocks = expected // per_block >= (max(workers, 2) if be is CPU else 2)
    if not (workers and fitting and enough_blocks):
        spare = max(memory - cost.footprint * per_block, memory // 4)
        return Plan(be, per_block, spare_bytes=spare)
    is_trifle = count <= per_block and cost.flops * count < WORTH_A_THREAD
    return Plan(be, per_block, None if is_trifle else workers, spare_bytes=memory // (2 * workers))


def _in_panels(
    cost: Cost, threads: int, memory: int, be: Backend, *, is_device_short: bool
) -> Plan:
    n = cost.short
    shortest = min(cost.long, max(1, n // 8))
    needed = cost.gram_bytes + cost.per_value * n * shortest
    if needed > memory:
        raise (GpuError if is_device_short else ResourceError)(
            f"the {n:,}×{n:,} Gram matrix and its inverse need {size_text(needed)} of memory, "
            f"and {size_text(memory)} is allowed on {be.name}",
            hint=("use --device cpu" if is_device_short else "raise --max-memory")
            + ", or cut the rows into minibatches with --batch-size",
        )
    spare = memory - cost.gram_bytes
    # The vectors with a value per row make the panels smaller, but never refuse a matrix.
    room = max((spare - cost.row_bytes) * 2 // 3, spare // 8)
    worthwhile = min(4 * n, 4096)  # A shorter panel would spend its time adding to K.
    workers = threads if be is CPU and threads > 1 else 0
    in_flight = workers + EXTRA_IN_FLIGHT
    fitting = (room - in_flight * 8 * n * n) // (n * (workers * cost.per_value + in_flight * 8))
    if not workers or fitting < worthwhile:
        workers, fitting = 0, max(shortest, room // (cost.per_value * n))
    length = min(fitting, max(be.block_bytes // (8 * n), worthwhile))
    return Plan(be, 1, 0, length, workers, spare_bytes=spare // 2)
