"""A call's stack in blocks, which are planned as a command's are."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple
from warnings import warn

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.array_module import ArrayModule
from precond_cli.backends.base import Array, Backend
from precond_cli.backends.threads import free_threads, ordered_map
from precond_cli.devices.choice import LOAD_SECONDS, cpu_for, seconds_saved
from precond_cli.errors import NoticeKind, PrecondWarning, spell_parameters
from precond_cli.fisher.diagnostics import Notices
from precond_cli.fisher.masks import with_zero_padding
from precond_cli.fisher.stack import Stack, slices_of
from precond_cli.jobs.runner.plan import Cost, CostModel, Panels, Plan, Side, make_plan

GPU_BLOCK_BYTES = 2 << 30
NO_LIMIT = 1 << 62  # On memory: the caller has the arrays there already.

# The functions' work, as far as it shapes their blocks.
PRECONDITIONING = CostModel(per_value=16, grams=4, columns=12)
DECOMPOSING = PRECONDITIONING._replace(decomposes=True)
VERIFYING = PRECONDITIONING._replace(passes=2)
UPDATING = PRECONDITIONING._replace(passes=2, panels=Panels.OF_ROWS)


class CallBlock(NamedTuple):
    """Some matrices of a call's stacks."""

    plan: Plan
    part: slice
    stacks: list[Stack]  # One for each of the call's arrays.

    def stack_of(self, values: Array, **facts: Any) -> Stack:
        """A further array, of shape (B, N, D), cut up as the others are."""
        return self.plan.stack(self.plan.backend, values.shape, slices_of(values), **facts)


Found = tuple[dict[str, Array], Notices]  # For a block: its arrays by name, and its notices.
Work = Callable[[CallBlock], Found]


def fastest(backend: Backend, shape: tuple[int, ...]) -> Backend:
    """A program is likely to call again, so the smallest call is worth loading the kernels for."""
    if not backend.is_host:
        return backend
    saving = math.prod(shape[:-2]) * seconds_saved(shape[-2], shape[-1]) / free_threads()
    return cpu_for(LOAD_SECONDS + saving)


def in_blocks(
    backend: Backend,
    model: CostModel,
    arrays: Mapping[str, Array],
    real: NDArray[np.bool_] | None,
    work: Work,
) -> dict[str, Array]:
    """Call this while the back end is active.

    The arrays that `work` gives are joined, in the leading shape of `arrays`. Its notices become
    warnings for the caller's caller.
    """
    first_name = next(iter(arrays))
    leading = arrays[first_name].shape[:-2]
    count = math.prod(leading)
    stacks = {name: R.reshape(count, R.shape[-2], R.shape[-1]) for name, R in arrays.items()}
    sides = tuple([(R.shape[1], R.shape[2], R.itemsize) for R in stacks.values()])
    plan = _plan(backend, model, sides, count, free_threads())

    def of_part(part: slice) -> Found:
        block = CallBlock(plan, part, stacks=[])
        flags = None if real is None else real[part]
        for name, R in stacks.items():
            values = R[part]
            if flags is not None:
                values = with_zero_padding(backend, values, flags)
            locate = partial(_place, name, leading, part.start)
            stack = block.stack_of(values, real=flags, has_mask=flags is not None, locate=locate)
            block.stacks.append(stack)
        return work(block)

    if count <= plan.per_block:
        found, notices = of_part(slice(0, count))
    else:
        found, notices = _joined(plan, count, of_part)
    if notices:
        _warn(notices, first_name, leading)
    if not leading:
        return {name: array[0] for name, array in found.items()}
    return {name: array.reshape(leading + array.shape[1:]) for name, array in found.items()}


@lru_cache(maxsize=256)
def _plan(
    backend: Backend,
    model: CostModel,
    sides: tuple[tuple[int, int, int], ...],
    count: int,
    threads: int,
) -> Plan:
    """A GPU's blocks serve only to bound its temporary memory."""
    return make_plan(
        backend,
        Cost.of([Side(*side) for side in sides], model),
        count=count,
        expected=count,
        threads=threads if backend.is_host and threads > 1 else 0,
        memory=NO_LIMIT,
        block_bytes=None if backend.is_host else GPU_BLOCK_BYTES,
    )


def _joined(plan: Plan, count: int, of_part: Callable[[slice], Found]) -> Found:
    backend, length = plan.backend, plan.per_block
    parts = [slice(at, min(at + length, count)) for at in range(0, count, length)]

    def in_any_thread(part: slice) -> Found:
        with backend.active():
            return of_part(part)

    joined: dict[str, Array] = {}
    all_notices: Notices = []
    results = ordered_map(in_any_thread, parts, plan.block_threads)
    for (found, notices), part in zip(results, parts, strict=True):
        all_notices += [(part.start + i, notice) for i, notice in notices]
        for name, array in found.items():
            if name not in joined:
                xp: ArrayModule = np if isinstance(array, np.ndarray) else backend.xp
                joined[name] = xp.empty((count, *array.shape[1:]), array.dtype)
            joined[name][part] = array
    return joined, all_notices


def _warn(notices: Notices, name: str, leading: tuple[int, ...]) -> None:
    """One warning for each kind."""
    by_kind: dict[NoticeKind, Notices] = {}
    for i, notice in notices:
        by_kind.setdefault(notice.kind, []).append((i, notice))
    for kind, alike in by_kind.items():
        i, notice = alike[0]
        others = len(alike) - 1
        text = spell_parameters(notice.text)
        if leading:
            more = f" and {others:,} more" if others else ""
            text += f" (in {_place(name, leading, 0, i)}{more})"
        warning = PrecondWarning(text)
        warning.kind = kind
        warn(warning, stacklevel=4)


def _place(name: str, leading: tuple[int, ...], first: int, i: int, *within: int | None) -> str:
    """As in R[2, 0, 5], for matrix i of the block that begins at `first`, and a place within it."""
    matrix = np.unravel_index(first + i, leading)
    indices = [int(at) for at in (*matrix, *within) if at is not None]
    return f"{name}{indices}" if indices else name
