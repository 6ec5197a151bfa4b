"""`hessian --matrix`, as an operation of the runner."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from precond_cli.backends.base import Backend
from precond_cli.errors import InputError, PrecondError
from precond_cli.fisher.panels import WritePanel
from precond_cli.formats.base import StoredArray
from precond_cli.formats.inputs import spooled
from precond_cli.jobs.layouts import LAYOUTS, as_hessians, by_shape
from precond_cli.jobs.runner.engine import Subject, WorkItem
from precond_cli.jobs.runner.inputs import Inputs
from precond_cli.jobs.runner.minibatches import Batching, Reading
from precond_cli.jobs.runner.operation import Computed, Operation
from precond_cli.jobs.runner.plan import CostModel, Panels
from precond_cli.landscape.classify.matrix import Tolerances, classify_matrices
from precond_cli.landscape.point import Point


@dataclass
class ClassifyHessians(Operation[list[Point]]):
    tolerances: Tolerances
    layout: str | None = None
    reading = Reading()

    def __post_init__(self) -> None:
        if self.layout not in (None, *LAYOUTS):
            raise InputError(f"--layout must be one of {', '.join(LAYOUTS)}, not {self.layout!r}")

    def subjects(self, address: str, partner: str | None, inputs: Inputs) -> Iterator[Subject]:
        def laid_out(H: StoredArray) -> StoredArray:
            is_ambiguous = by_shape(H.shape)[1:] and not self.layout
            seekable = inputs.cleanup.enter_context(spooled(H)) if is_ambiguous else H
            return as_hessians(seekable, self.layout)

        hessians = map(laid_out, inputs.arrays(address, integers=lambda array: True))
        if partner is None:
            yield from (Subject([H], [Batching.of(H, self.reading)]) for H in hessians)
            return
        for H, gradient, _, _ in inputs.partners(partner, min_dims=1).pairs(address, hessians):
            wanted = H.shape[:-1]
            is_unflattened = wanted == (math.prod(gradient.shape),)
            fits = [n for n in gradient.shape if n != 1] == [n for n in wanted if n != 1]
            if not (fits or is_unflattened):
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
            settings = subject.arrays[0].rounding, self.tolerances, backend
            points.extend(classify_matrices(item.load(), gradients, *settings))
        except PrecondError as error:
            error.place_at(label_of(item.batching, block.first + len(points)))
            raise
        return Computed(points)


def label_of(batching: Batching, ordinal: int) -> str:
    [index] = batching.indices(ordinal, 1)
    return f"{batching.label}[{','.join(map(str, index))}]" if index else batching.label
