"""`update` over files: a layer's inputs and output derivatives to its weights' update."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Backend
from precond_cli.errors import InputError, NumericalError, ResourceError, error_context
from precond_cli.fisher.settings import Settings, require_positive
from precond_cli.fisher.stack import Stack
from precond_cli.fisher.update import angle_to_gradient, layer_update
from precond_cli.formats.inputs import files_named, open_array
from precond_cli.formats.outputs import open_output, output_format
from precond_cli.formats.storage.atomic import check_target
from precond_cli.jobs.runner.engine import Engine
from precond_cli.jobs.runner.masks import Mask
from precond_cli.jobs.runner.minibatches import Batching, Block, RowReader
from precond_cli.jobs.runner.plan import size_text
from precond_cli.jobs.runner.provenance import to_record


@dataclass(frozen=True)
class Request:
    inputs: str
    gradients: str
    output: str
    format: str | None
    force: bool
    settings: Settings
    lr: float
    max_change: float | None

    def __post_init__(self) -> None:
        require_positive("--lr", self.lr)
        require_positive("--max-change", self.max_change)


@dataclass(frozen=True)
class Updated:
    """`figures` holds a value for each minibatch."""

    inputs: Batching
    gradients: Batching
    device: str
    figures: dict[str, NDArray[Any]]


def update_files(request: Request, engine: Engine) -> Updated:
    format = output_format(request.output, request.format)
    inputs = files_named(request.inputs, request.gradients, request.settings.mask)
    check_target(request.output, force=request.force, inputs=inputs)
    with ExitStack() as cleanup, engine.limiting_blas():
        X, G = readers = _open(request, engine, cleanup)
        backend, per_block = _plan(X.batching, G.batching, engine)
        dtype = np.result_type(X.batching.result_dtype, G.batching.result_dtype)
        output = cleanup.enter_context(open_output(request.output, format, force=request.force))
        shape = (*X.batching.index_shape, G.batching.cols, X.batching.cols)
        sink = output.create(None, "delta" if output.is_container else "P", shape, dtype)
        done = []
        for block in X.batching.blocks(per_block):
            work = partial(_update, request, readers, block, dtype)
            delta, figures, device = engine.devices.attempt(backend, work)
            sink.write(delta.reshape(-1, shape[-1]), block.first * shape[-2])
            done.append(figures)
        sink.finish()
        figures = {name: np.concatenate([block[name] for block in done]) for name in figures}
        for name, values in figures.items():
            output.put(None, name, values.reshape(shape[:-2]))
        limit = {"max_change": request.max_change} if request.max_change else {}
        output.record_settings({**to_record(request.settings), "lr": request.lr, **limit})
    return Updated(X.batching, G.batching, device, figures)


def _open(request: Request, engine: Engine, cleanup: ExitStack) -> list[RowReader]:
    mask = Mask.load(request.settings.mask, engine.warn)
    readers = []
    for address, has_bias in ((request.inputs, True), (request.gradients, False)):
        array = cleanup.enter_context(open_array(address, warn=engine.warn))
        check_target(request.output, force=True, inputs=array.files[1:])
        batching = Batching.of(array, replace(request.settings, append_ones=has_bias))
        readers.append(RowReader(array, batching, mask.rows_of(batching) if mask else None))
    X, G = (reader.batching for reader in readers)
    if (X.index_shape, X.group_rows) != (G.index_shape, G.group_rows):
        rows = ["×".join(map(str, batching.row_shape)) for batching in (X, G)]
        raise InputError(
            f"{X.label} has {rows[0]} rows, but {G.label} has {rows[1]}",
            hint="both need one row per sample, in the same order",
        )
    return readers


def _plan(X: Batching, G: Batching, engine: Engine) -> tuple[Backend, int]:
    N, sides = X.batch, (X.cols, G.cols)
    flops = sum(3 * N * D * min(N, D) for D in sides) + 4 * N * X.cols * G.cols
    footprint = sum(40 * (N * D + min(N, D) ** 2) for D in sides) + 48 * X.cols * G.cols
    backend = engine.devices.pick(flops * X.count)
    if footprint > (memory := backend.usable_memory(engine.memory)):
        raise ResourceError(
            f"one minibatch needs {size_text(footprint)} of memory, "
            f"and {size_text(memory)} is allowed",
            hint="raise --max-memory, or cut the rows into minibatches with --batch-size",
        )
    return backend, max(1, min(memory, 16 * backend.block_bytes) // footprint)


def _update(
    request: Request, readers: list[RowReader], block: Block, dtype: np.dtype[Any], backend: Backend
) -> tuple[NDArray[Any], dict[str, NDArray[Any]], str]:
    assert request.settings.alpha is not None
    with backend.active():
        stacks = []
        for reader in readers:
            with error_context(reader.array.label):
                stacks.append(
                    Stack.of(backend, reader.read_block(backend, block), **reader.facts(block))
                )
                stacks[-1].require_finite()
        X, G = stacks
        found = layer_update(X, G, request.settings.alpha, request.lr, request.max_change)
        delta = backend.to_host(backend.convert(found.delta, dtype))
        figures = {
            "factor": found.factor,
            "change": found.change,
            "angle": angle_to_gradient(found.delta, X, G),
            "input_lambda": found.input_lambda,
            "gradient_lambda": found.gradient_lambda,
        }
        figures = {name: backend.to_host(values) for name, values in figures.items()}
    if not np.isfinite(delta).all():
        raise NumericalError(f"the update is outside the range of {dtype}", hint="lower --lr")
    return delta, figures, backend.name
