"""`hessian --matrix`, as an operation of the runner."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from precond_cli.backends.base import Backend
from precond_cli.errors import InputError, Notice, NoticeKind, Notify, PrecondError
from precond_cli.fisher.panels import WritePanel
from precond_cli.formats.base import UNNAMED, StoredArray
from precond_cli.formats.inputs import spooled
from precond_cli.formats.selection import listed
from precond_cli.jobs.layouts import LAYOUTS, as_hessians, layouts_that_fit
from precond_cli.jobs.nested import NestedHessian, with_blocks_joined, with_parts_joined
from precond_cli.jobs.runner.engine import Subject, WorkItem
from precond_cli.jobs.runner.inputs import Inputs
from precond_cli.jobs.runner.minibatches import Batching, Reading
from precond_cli.jobs.runner.operation import Computed, Operation
from precond_cli.jobs.runner.pairing import Partners
from precond_cli.jobs.runner.plan import CostModel, Panels
from precond_cli.landscape.classify.matrix import Storage, Tolerances, classify_matrices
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
        # A block of two scalar parameters has no axes, so arrays of every shape are opened.
        arrays = _listed_if_container(inputs.arrays(address, min_dims=0))
        if isinstance(arrays, list):
            arrays = with_blocks_joined(arrays, self.layout)
        hessians = (self._laid_out(H, inputs) for H in _usable(arrays, 2, inputs.notify))
        if partner is None:
            yield from (Subject([H], [Batching.of(H, self.reading)]) for H in hessians)
            return
        gradients = _listed_if_container(inputs.arrays(partner, min_dims=0))
        if isinstance(gradients, list) and isinstance(arrays, list):
            gradients = with_parts_joined(gradients, [H for H in arrays if len(H.shape) >= 2])
        partners = Partners(partner, _usable(gradients, 1, inputs.notify), inputs.cleanup)
        for pair in partners.pairs(address, hessians):
            H, gradient = pair.first, pair.second
            _require_gradient_of(H, gradient)
            beside = {"gradient": inputs.cleanup.enter_context(spooled(gradient))}
            yield Subject([H], [Batching.of(H, self.reading)], beside=beside)

    def _laid_out(self, H: StoredArray, inputs: Inputs) -> StoredArray:
        if isinstance(H, NestedHessian):
            return H
        if len(layouts_that_fit(H.shape)) > 1 and not self.layout:  # The values have to decide.
            H = inputs.cleanup.enter_context(spooled(H))
        return as_hessians(H, self.layout)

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
        subject = item.subject
        gradients = item.beside("gradient") if subject.beside else None
        if gradients is not None and not np.isfinite(gradients).all():
            where = subject.beside["gradient"].label
            raise InputError("the gradient holds NaN or infinite values", where=where)
        storage = self._storage_of(subject.arrays[0])
        points: list[Point] = []
        try:
            found = classify_matrices(item.load(), gradients, storage, self.tolerances, backend)
            for point in found:  # One by one, so that an error can name its matrix.
                points.append(point)
        except PrecondError as error:
            error.place_at(label_of(item.batching, item.block.first + len(points)))
            raise
        return Computed(points)

    def _storage_of(self, H: StoredArray) -> Storage:
        if not H.rounding:
            return Storage(roundoff=0.0)
        trusts_every_digit = self.tolerances.zero == 0
        return Storage(H.rounding, least_step=H.step, may_hide_rounding=not trusts_every_digit)


def _listed_if_container(arrays: Iterator[StoredArray]) -> Iterable[StoredArray]:
    """A sequence of records has no nesting, and may have no end."""
    first = next(arrays)
    if first.is_in_sequence or not first.seekable:
        return chain([first], arrays)
    return [first, *arrays]


def _usable(arrays: Iterable[StoredArray], min_dims: int, notify: Notify) -> Iterator[StoredArray]:
    """At least one. Those with fewer axes are skipped, and so are masks."""
    path, skipped = "", []
    is_any_usable = False
    for array in arrays:
        path = array.path
        if len(array.shape) < min_dims:
            skipped.append(f"{array.name or UNNAMED} ({len(array.shape)}-D)")
        elif array.stored_type == "bool":
            skipped.append(f"{array.name or UNNAMED} (boolean)")
        else:
            is_any_usable = True
            yield array
    if not is_any_usable:
        hint = f"numbers in at least {min_dims} dimensions are needed"
        raise InputError(f"no usable array among {listed(skipped)}", where=path, hint=hint)
    if skipped:
        notify(Notice(NoticeKind.SKIPPED, f"{path}: skipped {listed(skipped)}"))


def _require_gradient_of(H: StoredArray, gradient: StoredArray) -> None:
    wanted = H.shape[:-1]
    is_unflattened = wanted == (math.prod(gradient.shape),)
    fits = [n for n in gradient.shape if n != 1] == [n for n in wanted if n != 1]
    if not (fits or is_unflattened):
        cause = f"the gradient has shape {gradient.shape}, and the Hessian needs {wanted}"
        raise InputError(cause, where=gradient.label)


def label_of(batching: Batching, ordinal: int) -> str:
    [index] = batching.indices(ordinal, 1)
    return f"{batching.label}[{','.join(map(str, index))}]" if index else batching.label
