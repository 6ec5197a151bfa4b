"""`update`, as an operation of the runner: a layer's inputs and output derivatives to Δ."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array, Backend, any_along
from precond_cli.errors import InputError
from precond_cli.fisher.diagnostics import notices_about
from precond_cli.fisher.masks import with_zero_padding
from precond_cli.fisher.method import Method, require_positive
from precond_cli.fisher.panels import WritePanel
from precond_cli.fisher.stack import Stack
from precond_cli.fisher.update import LayerUpdate, finished_update
from precond_cli.formats.base import Scalar, StoredArray
from precond_cli.formats.result_file import RECORDED_BY, WITHOUT_BIAS
from precond_cli.jobs.recorded import sides_of_dump
from precond_cli.jobs.runner.engine import Subject, WorkItem
from precond_cli.jobs.runner.inputs import Inputs
from precond_cli.jobs.runner.minibatches import Batching, Reading
from precond_cli.jobs.runner.operation import Computed, Operation
from precond_cli.jobs.runner.pairing import look_ahead
from precond_cli.jobs.runner.plan import CostModel, Panels
from precond_cli.jobs.runner.provenance import to_record
from precond_cli.jobs.runner.writer import Field, Per

LayerFigures = dict[str, NDArray[Any]]  # The fields besides Δ, with a value for each minibatch.
_FIGURE_NAMES = [name for name in LayerUpdate._fields if name != "delta"]


@dataclass(frozen=True)
class UpdateLayers(Operation[LayerFigures]):
    method: Method
    reading: Reading
    lr: float
    max_change: float | None
    has_bias: bool = True
    primary = "delta"

    def __post_init__(self) -> None:
        require_positive("lr", self.lr)
        require_positive("max_change", self.max_change)

    def subjects(self, address: str, partner: str | None, inputs: Inputs) -> Iterator[Subject]:
        if partner is None:
            address, partner = sides_of_dump(address)
        layers, is_alone = look_ahead(inputs.arrays(address), inputs.cleanup)
        for pair in inputs.partners(partner).pairs(address, layers):
            has_bias = self.has_bias and not _is_recorded_without_bias(pair.first)
            X = Batching.of(pair.first, replace(self.reading, append_ones=has_bias))
            G = Batching.of(pair.second, self.reading)
            if (X.index_shape, X.group_rows) != (G.index_shape, G.group_rows):
                rows_of_X = "×".join(map(str, X.row_shape))
                rows_of_G = "×".join(map(str, G.row_shape))
                raise InputError(
                    f"it has {rows_of_X} rows, but {G.label} has {rows_of_G}",
                    where=X.label,
                    hint="both need one row per sample, in the same order",
                )
            yield Subject(
                arrays=(pair.first, pair.second),
                batchings=(X, G),
                mask=inputs.mask,
                name=None if is_alone else pair.name,
            )

    def cost(self, subject: Subject) -> CostModel:
        X, G = subject.batchings
        return CostModel(
            per_value=24,
            grams=4,
            columns=2,
            panels=Panels.OF_ROWS,
            extra_bytes=56 * X.cols * G.cols,
            extra_flops=4 * X.batch * X.cols * G.cols,
        )

    def fields(self, subject: Subject) -> list[Field]:
        X, G = subject.batchings
        delta = Field("delta", Per.MATRIX, _dtype(subject), delta_shape(X, G))
        return [delta, *(Field(name, Per.MATRIX) for name in _FIGURE_NAMES)]

    @property
    def can_gather(self) -> bool:
        return True

    def compute(
        self, item: WorkItem, backend: Backend, write: WritePanel
    ) -> Computed[LayerFigures]:
        X, G = item.stack(backend, 0), item.stack(backend, 1)
        _, gradients = item.subject.arrays
        if RECORDED_BY in gradients.settings:
            X, G = _without_zero_gradients(X, G)
        found, squares = finished_update(
            X,
            G,
            self.method,
            lr=self.lr,
            max_change=self.max_change,
            dtype=_dtype(item.subject),
            has_bias=item.batching.reading.append_ones,
        )
        values = {name: backend.to_host(array) for name, array in found._asdict().items()}
        notices = [
            notices_about(X, squares.of_inputs, self.method),
            notices_about(G, squares.of_gradients, self.method),
        ]
        figures = {name: values[name] for name in _FIGURE_NAMES}
        return Computed(figures=figures, notices=notices, values=values)

    def record(self) -> dict[str, Scalar]:
        record = to_record(self.method, self.reading)
        record["lr"] = self.lr
        if self.max_change:
            record["max_change"] = self.max_change
        if not self.has_bias:
            record["no_bias"] = True
        return record


def _without_zero_gradients(X: Stack, G: Stack) -> tuple[Stack, Stack]:
    """As for the optimiser, a row whose gradient is all zero is padding."""
    backend = G.backend
    real = np.zeros(G.shape[:2], bool)
    for rows, flags in G.map(lambda panel: (panel.rows, any_along(panel.stored, axis=2))):
        real[:, rows] |= backend.to_host(flags)
    if real.all():
        return X, G

    def fetch_real(rows: slice, cols: slice) -> Array:
        return with_zero_padding(backend, X.fetch(rows, cols), real[:, rows])

    return replace(X, fetch=fetch_real, real=real), replace(G, real=real)


def _is_recorded_without_bias(inputs: StoredArray) -> bool:
    names = str(inputs.settings.get(WITHOUT_BIAS, "")).split("\n")
    return (inputs.name or "").lstrip("/") in filter(None, names)


def delta_shape(X: Batching, G: Batching) -> tuple[int, int]:
    """It has the bias's column even where the layer has none."""
    if X.reading.append_ones:
        return G.cols, X.cols
    return G.cols, X.cols + 1


def _dtype(subject: Subject) -> np.dtype[Any]:
    return np.result_type(*(batching.result_dtype for batching in subject.batchings))
