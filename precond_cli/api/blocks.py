"""A call's stack in blocks, on the back end that suits it."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from warnings import warn

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array, Backend, block_length
from precond_cli.backends.host import LOAD_SECONDS, cpu_for, seconds_saved
from precond_cli.backends.threads import default_threads, free_threads, ordered_map
from precond_cli.errors import NoticeKind, PrecondWarning, spelled
from precond_cli.fisher.diagnostics import Notices
from precond_cli.fisher.stack import Stack, is_faster_in_panels, shortest_useful_panel

GPU_BLOCK_BYTES = 2 << 30
CALLS_OF_A_LOOP = 100


class _History:
    """The calls so far, by which a program's later ones may get the compiled kernels."""

    calls, saved = 0, 0.0


def fastest(backend: Backend, shape: tuple[int, ...]) -> Backend:
    if not backend.is_host:
        return backend
    _History.calls += 1
    _History.saved += math.prod(shape[:-2]) * seconds_saved(*shape[-2:]) / default_threads()
    is_a_loop = _History.calls >= CALLS_OF_A_LOOP
    return cpu_for(max(_History.saved, 2 * LOAD_SECONDS * is_a_loop))


def in_blocks(
    backend: Backend,
    arrays: Mapping[str, Array],
    real: NDArray[np.bool_] | None,
    work: Callable[..., tuple[Sequence[Array], Notices]],
) -> list[Array]:
    """Blocks that suit the CPU's caches and threads, or that bound a GPU's temporary memory.

    `work` takes a block's slice and a `Stack` of each array. What it gives is joined, in the
    arrays' leading shape, and its notices become warnings for the caller's caller.
    """
    *leading, N, _ = (shapes := [R.shape for R in arrays.values()])[0]
    stacks = {name: R.reshape(-1, *R.shape[-2:]) for name, R in arrays.items()}
    count, columns = math.prod(leading), sum(shape[-1] for shape in shapes)
    block_bytes = backend.block_bytes if backend.is_host else GPU_BLOCK_BYTES
    length = block_length(block_bytes, N * columns + backend.overhead_values)
    parts = [slice(at, min(at + length, count)) for at in range(0, count, length)]

    def stack(name: str, part: slice) -> Stack:
        values, flags = stacks[name][part], None if real is None else real[part]
        if flags is not None:  # Not a product, because padding may hold NaN.
            values = backend.xp.where(backend.to_device(flags)[..., None], values, False)
        locate = partial(_place, name, leading, part.start)
        facts = {"real": flags, "has_mask": flags is not None, "locate": locate}
        return stack_of(backend, values, cuts_only_rows=len(arrays) > 1, **facts)

    def one(part: slice) -> tuple[Sequence[Array], Notices]:
        with backend.active():
            return work(part, *(stack(name, part) for name in arrays))

    is_shared = backend.is_host and len(parts) >= max(2, default_threads())
    joined: list[Array] = []
    notices: Notices = []
    blocks = ordered_map(one, parts, default_threads() if is_shared else 0)
    for (found, more), part in zip(blocks, parts, strict=True):
        notices += [(part.start + i, notice) for i, notice in more]
        if len(parts) == 1:
            joined = [*found]
            continue
        joined = joined or [
            _module_of(backend, a).empty((count, *a.shape[1:]), a.dtype) for a in found
        ]
        for whole, array in zip(joined, found, strict=True):
            whole[part] = array
    _warn(notices, next(iter(arrays)), leading)
    return [array.reshape((*leading, *array.shape[1:]))[()] for array in joined]


def _module_of(backend: Backend, array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else backend.xp


def stack_of(
    backend: Backend, values: Array, *, cuts_only_rows: bool = False, **facts: Any
) -> Stack:
    short, long = sorted(values.shape[1:])
    may_cut = values.shape[1] == long or not cuts_only_rows
    if backend.is_host and may_cut and is_faster_in_panels(short, long):
        length = max(block_length(backend.block_bytes, short), shortest_useful_panel(short))
        threads = free_threads()
        facts |= {"panel_length": length, "workers": threads * (threads > 1)}
    return Stack.of(backend, values, **facts)


def _warn(notices: Notices, name: str, leading: list[int]) -> None:
    """One warning for each kind."""
    by_kind: dict[NoticeKind, Notices] = {}
    for i, notice in notices:
        by_kind.setdefault(notice.kind, []).append((i, notice))
    for kind, ((i, notice), *others) in by_kind.items():
        place = f" (in {_place(name, leading, 0, i)}{f' and {len(others):,} more' * bool(others)})"
        warning = PrecondWarning(spelled(notice.text) + place * bool(leading))
        warning.kind = kind
        warn(warning, stacklevel=4)


def _place(name: str, leading: list[int], first: int, i: int, *within: int | None) -> str:
    at = (*np.unravel_index(first + i, leading), *within)
    return f"{name}{[int(index) for index in at if index is not None] or ''}"
