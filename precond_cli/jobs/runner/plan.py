"""What a run may use, and the portions of work that fit that memory and fill those threads."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from precond_cli.backends.base import Backend
from precond_cli.backends.cpu import CPU
from precond_cli.backends.threads import EXTRA_IN_FLIGHT
from precond_cli.errors import GpuError, InputError, ResourceError
from precond_cli.fisher.solver import tries_single
from precond_cli.formats.base import StoredArray
from precond_cli.jobs.runner.minibatches import Batching

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
MOST_THREADS = 1024


@dataclass(frozen=True)
class Resources:
    device: str = "auto"
    threads: int | None = None
    max_memory: int | None = None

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
CACHE_FRIENDLY_BYTES = 64 << 20


class CostModel(NamedTuple):
    """A command's working set: bytes per value of R, and float64 copies of K and of a column."""

    per_value: int
    grams: int
    columns: int
    passes: int = 1  # Its arithmetic, as a multiple of the preconditioner's.
    decomposes: bool = False


class Plan(NamedTuple):
    backend: Backend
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
    def of(array: StoredArray, batching: Batching, cost_model: CostModel) -> "Cost":
        settings, values = batching.settings, batching.batch * batching.cols
        n, long = sorted((batching.batch, batching.cols))
        decomposes = settings.eigs or settings.per_row_lambda or cost_model.decomposes
        per_value = cost_model.per_value + 3 * array.dtype.itemsize
        gram_bytes = 8 * n * n * (cost_model.grams + 3 * decomposes)
        row_bytes = 8 * cost_model.columns * batching.batch
        # A long matrix goes faster in panels, which stay in the caches and share the threads.
        is_long = long > 32 * n and 8 * values > CACHE_FRIENDLY_BYTES
        return Cost(
            short=n,
            long=long,
            stored_bytes=values * array.dtype.itemsize,
            flops=cost_model.passes * (values * (3 * n + 100) + n**3 * (10 if decomposes else 2)),
            decomposes=decomposes,
            per_value=per_value,
            gram_bytes=gram_bytes,
            row_bytes=row_bytes,
            footprint=per_value * values + gram_bytes + row_bytes,
            prefers_panels=is_long and array.seekable and not tries_single(settings, long),
        )


def make_plan(
    cost: Cost, count: int, expected: int, threads: int, limit: int, backend: Backend
) -> Plan:
    """For an array of `count` minibatches, in a file that seems to hold `expected` like them.

    `threads` is 0 if none may be started. `workers` is None for work too small to care.
    """
    memory = backend.usable_memory(limit)
    if cost.footprint > memory or (backend is CPU and cost.prefers_panels):
        return _in_panels(cost, threads, memory, backend, is_device_short=memory < limit)
    workers = threads if backend is CPU or not threads else GPU_READERS
    # In flight but not being computed, a block is only its input and its result.
    fitting = memory // (workers * cost.footprint + EXTRA_IN_FLIGHT * 2 * cost.stored_bytes)
    per_block = backend.block_bytes // (8 * cost.short * cost.long)
    if backend is CPU and workers:
        per_block = min(per_block, max(-(-expected // workers), int(WORTH_A_THREAD / cost.flops)))
    per_block = max(1, min(per_block, fitting, memory // cost.footprint))
    enough_blocks = expected // per_block >= (max(workers, 2) if backend is CPU else 2)
    if not (workers and fitting and enough_blocks):
        spare = max(memory - cost.footprint * per_block, memory // 4)
        return Plan(backend, per_block, spare_bytes=spare)
    is_trifle = count <= per_block and cost.flops * count < WORTH_A_THREAD
    return Plan(
        backend, per_block, None if is_trifle else workers, spare_bytes=memory // (2 * workers)
    )


def _in_panels(
    cost: Cost, threads: int, memory: int, backend: Backend, *, is_device_short: bool
) -> Plan:
    n = cost.short
    shortest = min(cost.long, max(1, n // 8))
    needed = cost.gram_bytes + cost.per_value * n * shortest
    if needed > memory:
        raise (GpuError if is_device_short else ResourceError)(
            f"the {n:,}×{n:,} Gram matrix and its inverse need {size_text(needed)} of memory, "
            f"and {size_text(memory)} is allowed on {backend.name}",
            hint=("use --device cpu" if is_device_short else "raise --max-memory")
            + ", or cut the rows into minibatches with --batch-size",
        )
    spare = memory - cost.gram_bytes
    # The vectors with a value per row make the panels smaller, but never refuse a matrix.
    room = max((spare - cost.row_bytes) * 2 // 3, spare // 8)
    worthwhile = min(4 * n, 4096)  # A shorter panel would spend its time adding to K.
    workers = threads if backend is CPU and threads > 1 else 0
    in_flight = workers + EXTRA_IN_FLIGHT
    fitting = (room - in_flight * 8 * n * n) // (n * (workers * cost.per_value + in_flight * 8))
    if not workers or fitting < worthwhile:
        workers, fitting = 0, max(shortest, room // (cost.per_value * n))
    length = min(fitting, max(backend.block_bytes // (8 * n), worthwhile))
    return Plan(backend, 1, 0, length, workers, spare_bytes=spare // 2)
