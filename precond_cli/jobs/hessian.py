"""`hessian --matrix`, as an operation of the runner."""

from collections.abc import Iterator

import numpy as np

from precond_cli.backends.base import Backend
from precond_cli.errors import InputError, PrecondError
from precond_cli.fisher.panels import WritePanel
from precond_cli.formats.base import StoredArray
from precond_cli.formats.inputs import spooled
from precond_cli.jobs.runner.engine import Subject, WorkItem
from precond_cli.jobs.runner.inputs import Inputs
from precond_cli.jobs.runner.minibatches import Batching, Reading
from precond_cli.jobs.runner.operation import Computed, Operation
from precond_cli.jobs.runner.plan import CostModel, Panels
from precond_cli.landscape.classify.matrix import classify_matrices
from precond_cli.landscape.point import Point


class ClassifyHessians(Operation[list[Point]]):
    reading = Reading()

    def subjects(self, address: str, partner: str | None, inputs: Inputs) -> Iterator[Subject]:
        hessians = map(_square, inputs.arrays(address))
        if partner is None:
            yield from (Subject([H], [Batching.of(H, self.reading)]) for H in hessians)
            return
        for H, gradient, _, _ in inputs.partners(partner, min_dims=1).pairs(address, hessians):
            wanted = H.shape[:-1]
            if [n for n in gradient.shape if n != 1] != [n for n in wanted if n != 1]:
                cause = f"the gradient has shape {gradient.shape}, and the Hessian needs {wanted}"
                raise InputError(cause, where=gradient.label)
            beside = {"gradient": inputs.cleanup.enter_context(spooled(gradient))}
            yield Subject([H], [Batching.of(H, self.reading)], beside=beside)

    def cost(self, subject: Subject) -> CostModel:
        """A point's numbers are Python objects, which take four times the room."""
        return CostModel(
            per_value=24,
            grams=1,
            columns=48,
            decomposes=True,
            panels=Panels.NEVER,
            extra_bytes=4000,
        )

    def compute(self, item: WorkItem, backend: Backend, write: WritePanel) -> Computed[list[Point]]:
        subject, block, gradients = item.subject, item.block, None
        if subject.beside and not np.isfinite(gradients := item.beside("gradient")).all():
            where = subject.beside["gradient"].label
            raise InputError("the gradient holds NaN or infinite values", where=where)
        points: list[Point] = []
        try:
            points.extend(
                classify_matrices(item.load(), gradients, subject.arrays[0].rounding, backend)
            )
        except PrecondError as error:
            error.place_at(label_of(item.batching, block.first + len(points)))
            raise
        return Computed(points)


def _square(H: StoredArray) -> StoredArray:
    rows, n = H.shape[-2:]
    if rows != n:
        raise InputError(f"a Hessian is square, and this is {rows:,} × {n:,}", where=H.label)
    return H


def label_of(batching: Batching, ordinal: int) -> str:
    [index] = batching.indices(ordinal, 1)
    return f"{batching.label}[{','.join(map(str, index))}]" if index else batching.label
