"""`sweep` over a file."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from precond_cli.backends.base import Backend
from precond_cli.fisher.settings import Settings
from precond_cli.fisher.sweep import sweep
from precond_cli.jobs.runner.engine import Engine, WorkItem
from precond_cli.jobs.runner.masks import Mask
from precond_cli.jobs.runner.minibatches import Batching
from precond_cli.jobs.runner.plan import CostModel
from precond_cli.jobs.summary import spread


@dataclass(frozen=True)
class Effect:
    """Of one α on one minibatch."""

    alpha: float
    lam: float
    condition: float
    effective_rank: float
    angle: float
    beta: list[float]  # The least, median and greatest.


@dataclass(frozen=True)
class Swept:
    batching: Batching
    ordinal: int
    rows: int
    effects: list[Effect]


def sweep_file(
    address: str, alphas: Sequence[float], reading: Settings, engine: Engine
) -> Iterator[Swept]:
    def work(piece: WorkItem) -> list[Swept]:
        return engine.compute(piece, partial(_sweep, piece, alphas))

    cost_model = CostModel(per_value=24, grams=4, columns=6 * len(alphas), decomposes=True)
    mask = Mask.load(reading.mask, engine.warn)
    with ExitStack() as cleanup, engine.limiting_blas():
        pieces = engine.pieces_of(address, reading, mask, cost_model, cleanup)
        for _, swept in engine.map(work, pieces, cleanup):
            yield from swept


def _sweep(piece: WorkItem, alphas: Sequence[float], backend: Backend) -> list[Swept]:
    R, real = piece.stack(backend), piece.readers[0].real(piece.block)
    found = sweep(R, alphas)
    columns = [c.tolist() for c in (found.lam, found.condition, found.effective_rank, found.angle)]
    betas = [spread(found.beta[:, a], real).tolist() for a in range(len(alphas))]
    return [
        Swept(
            piece.batching,
            piece.block.first + i,
            rows,
            [
                Effect(*values)
                for values in zip(
                    alphas, *(c[i] for c in columns), (b[i] for b in betas), strict=True
                )
            ],
        )
        for i, rows in enumerate(R.real_rows.tolist())
    ]
