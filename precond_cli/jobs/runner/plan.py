"""What a run may use, and the portions of work that fit that memory and fill those threads.

The Python functions plan their work here too.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from precond_cli.backends.base import Backend, block_length, divided_up
from precond_cli.backends.threads import EXTRA_IN_FLIGHT
from precond_cli.errors import GpuError, InputError, ResourceError
from precond_cli.fisher.stack import Fetch, Stack, is_faster_in_panels, shortest_useful_panel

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
    size = 0
    if match:
        number, unit = match.groups(default="")
        size = int(float(number) * _UNITS[unit])
    if size < _UNITS["M"]:
        raise InputError(f"--max-memory must be a size of at least 1M, such as 4G, not {text!r}")
    return size


def size_text(size: int) -> str:
    """Rounded up, and in a form that --max-memory takes."""
    if size < 10 * _UNITS["G"]:
        return f"{math.ceil(size / _UNITS['M'])}M"
    return f"{math.ceil(size / _UNITS['G'])}G"


GPU_READERS = 4
FLOPS_WORTH_A_THREAD = 1e7  # Less than this is mostly Python, which threads cannot share.


class Panels(Enum):
    """Which matrices an operation can take in panels, along their longer side."""

    NEVER = auto()
    ANY = auto()
    OF_ROWS = auto()  # A wide matrix stays whole.


class CostModel(NamedTuple):
    """An operation's working set and its arithmetic."""

    per_value: int  # Bytes for each value of R.
    grams: int  # Float64 arrays of the size of K.
    columns: int  # Float64 arrays with a value for each row.
    passes: int = 1  # Its arithmetic, as a multiple of the preconditioner's.
    decomposes: bool = False
    panels: Panels = Panels.ANY
    extra_bytes: int = 0  # For each minibatch.
    extra_flops: int = 0
    is_single: bool = False

    @property
    def only_preconditions(self) -> bool:
        return self.passes == 1 and not (self.decomposes or self.extra_flops)


class Side(NamedTuple):
    """One matrix of an array that is worked on. All the sides of a subject have the same rows."""

    rows: int
    cols: int
    itemsize: int


class Plan(NamedTuple):
    backend: Backend
    per_block: int = 1  # Minibatches.
    block_threads: int = 0  # Each takes a block. With 0, BLAS has the threads.
    is_trivial: bool = False  # Then it does not matter how many threads there are.
    panel_length: int | None = None  # If a matrix is taken in panels.
    panel_threads: int = 0
    spare_bytes: int = 0
    cuts_only_rows: bool = False
    may_start_again: bool = False  # And so write its panels a second time.

    def cuts(self, rows: int, cols: int) -> bool:
        """Whether a side of this shape is taken in panels."""
        return self.panel_length is not None and (rows > cols or not self.cuts_only_rows)

    def stack(
        self,
        backend: Backend,
        shape: tuple[int, int, int],
        fetch: Fetch,
        **facts: Any,
    ) -> Stack:
        """One side of a block. `backend` is the plan's, or the CPU once a GPU has failed."""
        if self.cuts(shape[1], shape[2]):
            facts |= {"panel_length": self.panel_length, "panel_threads": self.panel_threads}
        return Stack(backend, shape, fetch, spare_bytes=self.spare_bytes, **facts)


class Cost(NamedTuple):
    """Of one minibatch, summed over its sides. A *line* is a panel of length one."""

    model: CostModel
    sides: Sequence[Side]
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

    @property
    def shortest_panel(self) -> int:
        return min(self.lines, max(1, self.short // 8))

    @property
    def least_bytes(self) -> int:
        """With less memory, it cannot be done."""
        if self.lines:
            return self.fixed_bytes + self.line_bytes * self.shortest_panel
        return self.fixed_bytes + self.row_bytes

    @staticmethod
    def of(sides: Sequence[Side], model: CostModel, *, is_seekable: bool = True) -> "Cost":
        short = values = stored_bytes = lines = line_values = line_bytes = 0
        flops, fixed_bytes = model.extra_flops, model.extra_bytes
        grams = model.grams + 3 if model.decomposes else model.grams
        for N, D, itemsize in sides:
            n = min(N, D)
            per_value = model.per_value + 3 * itemsize
            short = max(short, n)
            values += N * D
            stored_bytes += N * D * itemsize
            flops_of_products = N * D * (3 * n + 100)
            flops_of_inverse = 10 * n**3 if model.decomposes else 2 * n**3
            flops += model.passes * (flops_of_products + flops_of_inverse)
            fixed_bytes += 8 * n * n * grams
            if model.panels is Panels.NEVER or (model.panels is Panels.OF_ROWS and N <= D):
                fixed_bytes += per_value * N * D
            else:
                lines = max(N, D)
                line_values += n
                line_bytes += per_value * n
        return Cost(
            model=model,
            sides=sides,
            short=short,
            values=values,
            stored_bytes=stored_bytes,
            flops=flops,
            lines=lines,
            line_values=line_values,
            line_bytes=line_bytes,
            fixed_bytes=fixed_bytes,
            row_bytes=8 * model.columns * sum(side.rows for side in sides),
            prefers_panels=is_seekable and is_faster_in_panels(short, lines),
        )


def make_plan(
    backend: Backend,
    cost: Cost,
    *,
    count: int,
    expected: int,
    threads: int,
    memory: int,
    is_device_short: bool = False,
    block_bytes: int | None = None,
) -> Plan:
    """For an array of `count` minibatches, in a file that seems to hold `expected` like them.

    `threads` is 0 if none may be started. `is_device_short` says that a GPU, and not the user, has
    set the `memory`.
    """
    if cost.model.decomposes:
        cost = cost._replace(fixed_bytes=cost.fixed_bytes + backend.eigen_workspace_bytes)
    if cost.footprint > memory or (backend.is_host and cost.prefers_panels):
        if cost.least_bytes > memory:
            raise _too_large(backend, cost, memory, is_device_short=is_device_short)
        return _in_panels(backend, cost, threads=threads, memory=memory)

    if threads and not backend.is_host:
        threads = GPU_READERS
    first = cost.sides[0]
    is_chained = cost.model.only_preconditions and backend.can_chain(first.rows, first.cols)
    if block_bytes is None:
        block_bytes = backend.chained_block_bytes if is_chained else backend.block_bytes
    per_block = block_length(block_bytes, cost.values + backend.overhead_values)
    if backend.is_host and threads:
        even_share = _even_share(expected, most=per_block, threads=threads)
        per_block = min(per_block, max(even_share, int(FLOPS_WORTH_A_THREAD / cost.flops)))
    # In flight but not being computed, a block is only its input and its result.
    fitting = memory // (threads * cost.footprint + EXTRA_IN_FLIGHT * 2 * cost.stored_bytes)
    per_block = max(1, min(per_block, fitting, memory // cost.footprint))

    blocks = divided_up(expected, per_block) if backend.is_host else expected // per_block
    # With fewer blocks than threads, BLAS makes better use of them. The chain does not use BLAS.
    fewest_blocks = max(threads, 2) if backend.is_host and not is_chained else 2
    if not (threads and fitting and blocks >= fewest_blocks):
        spare = max(memory - cost.footprint * per_block, memory // 4)
        return Plan(backend, per_block=per_block, spare_bytes=spare)
    return Plan(
        backend,
        per_block=per_block,
        block_threads=threads,
        is_trivial=count <= per_block and cost.flops * count < FLOPS_WORTH_A_THREAD,
        spare_bytes=memory // (2 * threads),
    )


def _even_share(matrices: int, *, most: int, threads: int) -> int:
    """A block's length, so that each thread gets as many blocks and none is left to work alone."""
    rounds = divided_up(matrices, most * threads)
    return divided_up(matrices, rounds * threads)


def _too_large(backend: Backend, cost: Cost, memory: int, *, is_device_short: bool) -> Exception:
    n, panels = cost.short, cost.model.panels
    if cost.lines and panels is not Panels.OF_ROWS:
        what = f"the {n:,}×{n:,} Gram matrix and its inverse need"
    else:
        what = "one matrix needs"
    hint = "use --device cpu" if is_device_short else "raise --max-memory"
    if panels is not Panels.NEVER:
        hint += ", or cut the rows into minibatches with --batch-size"
    allowed = f"{size_text(memory)} is allowed on {backend.name}"
    error = GpuError if is_device_short else ResourceError
    return error(f"{what} {size_text(cost.least_bytes)} of memory, and {allowed}", hint=hint)


def _in_panels(backend: Backend, cost: Cost, *, threads: int, memory: int) -> Plan:
    n, model = cost.short, cost.model
    spare = memory - cost.fixed_bytes
    # The vectors with a value per row make the panels smaller, but never refuse a matrix.
    room = max((spare - cost.row_bytes) * 2 // 3, spare // 8)
    worthwhile = shortest_useful_panel(n)
    if threads == 1 or not backend.is_host:
        threads = 0
    in_flight = threads + EXTRA_IN_FLIGHT
    partial_sums = in_flight * (8 * n * n + model.extra_bytes // 3)
    bytes_per_line = threads * cost.line_bytes + in_flight * 8 * cost.line_values
    fitting = (room - partial_sums) // bytes_per_line
    if not threads or fitting < worthwhile:
        threads = 0
        fitting = max(cost.shortest_panel, room // cost.line_bytes)
    fastest = max(block_length(backend.block_bytes, cost.line_values), worthwhile)
    return Plan(
        backend,
        panel_length=min(fitting, fastest),
        panel_threads=threads,
        spare_bytes=spare // 2,
        cuts_only_rows=model.panels is Panels.OF_ROWS,
        # A failed GPU hands over to the CPU, and single precision to double.
        may_start_again=model.is_single or not backend.is_host,
    )
