"""Small arrays of one shape, computed as one block. Alone, each would be nearly all Python."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import PrecondError
from precond_cli.fisher.diagnostics import Notices
from precond_cli.jobs.runner.engine import Outcome, WorkItem, file_size
from precond_cli.jobs.runner.operation import Computed, Operation

MOST_GATHERED = 256
VALUES_WORTH_A_THREAD = 1 << 18

BlockResult = Outcome[Computed[Any]]


class Gathered(WorkItem):
    """Whole arrays, which stand as further minibatches of the first."""

    def __init__(self, members: list[WorkItem]) -> None:
        first, times = members[0], len(members)
        block = replace(
            first.block,
            count=times * first.block.count,
            stop=times * first.block.stop,
            groups=times * first.block.groups,
        )
        is_trivial = block.stop * first.batching.cols < VALUES_WORTH_A_THREAD
        plan = first.plan._replace(is_trivial=first.plan.is_trivial and is_trivial)
        super().__init__(first.subject, plan, block, first.readers, ExitStack())
        self.members = members

    def read(self, which: int) -> NDArray[Any]:
        return np.concatenate([member.load(which) for member in self.members])

    def beside(self, name: str) -> NDArray[Any]:
        return np.concatenate([member.beside(name) for member in self.members])


def gathered(items: Iterable[WorkItem]) -> Iterator[WorkItem]:
    """The same work in the same order, with neighbours of one kind joined."""
    waiting: list[WorkItem] = []
    waiting_kind = None
    try:
        for item in items:
            kind = _kind_of(item)
            if kind != waiting_kind:
                yield from _joined(waiting)
                waiting, waiting_kind = [], kind
            waiting.append(item)
            most = min(MOST_GATHERED, item.plan.per_block // item.block.count)
            if kind is None or len(waiting) >= most:
                yield from _joined(waiting)
                waiting = []
    except PrecondError:  # The arrays before a damaged one are still reported.
        yield from _joined(waiting)
        raise
    yield from _joined(waiting)


def _joined(items: list[WorkItem]) -> list[WorkItem]:
    return [Gathered(items)] if len(items) > 1 else items


def _kind_of(item: WorkItem) -> object:
    """What items must share to be joined, or None for one that stays alone."""
    subject, block = item.subject, item.block
    is_whole = block.count == item.batching.count and not item.in_panels
    is_padded = subject.mask is not None or block.stop != block.count * block.batch
    if is_padded or not (is_whole and item.plan.backend.is_host):
        return None
    if item.batching.splits_stored_rows:  # It may be a temporary copy, which goes with its item.
        return None
    if not all(file_size(array.path) for array in subject.arrays):
        return None  # A pipe's next array may come only after this one's result has been seen.
    return (
        item.plan.backend,
        [(array.shape, array.stored_type, array.rounding, array.step) for array in subject.arrays],
        [batching.reading for batching in subject.batchings],
        list(subject.beside),
    )


def scattered(
    operation: Operation[Any], results: Iterable[tuple[WorkItem, BlockResult | None]]
) -> Iterator[tuple[WorkItem, BlockResult | None]]:
    """Each array with its own result. Where a joined block has none, neither have its arrays."""
    for item, result in results:
        if not isinstance(item, Gathered):
            yield item, result
        elif result is None:
            yield from ((member, None) for member in item.members)
        else:
            parts = _split(operation, result.value, item)
            for member, part in zip(item.members, parts, strict=True):
                yield member, Outcome(part, result.device)


def _split(
    operation: Operation[Any], computed: Computed[Any], item: Gathered
) -> Iterator[Computed[Any]]:
    each = item.members[0].block.count  # Minibatches.
    # For each member, the notices of each side.
    notices: list[list[Notices]] = [[[] for _ in computed.notices] for _ in item.members]
    for side, of_side in enumerate(computed.notices):
        for i, notice in of_side:
            member, minibatch = divmod(i, each)
            notices[member][side].append((minibatch, notice))
    for number, own_notices in enumerate(notices):
        part = slice(number * each, (number + 1) * each)
        values = {name: array[part] for name, array in computed.values.items()}
        figures = operation.part_of(computed.figures, part)
        yield Computed(figures=figures, notices=own_notices, values=values)
