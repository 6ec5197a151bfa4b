"""`sweep`, as an operation of the runner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from precond_cli.backends.base import Backend
from precond_cli.fisher.diagnostics import notices_about
from precond_cli.fisher.method import Method
from precond_cli.fisher.panels import WritePanel
from precond_cli.fisher.sweep import Effects, sweep
from precond_cli.jobs.runner.engine import Subject, WorkItem
from precond_cli.jobs.runner.minibatches import Reading
from precond_cli.jobs.runner.operation import Computed, Operation
from precond_cli.jobs.runner.plan import CostModel


class Swept(NamedTuple):
    rows: NDArray[Any]
    effects: Effects


@dataclass(frozen=True)
class SweepAlphas(Operation[Swept]):
    alphas: Sequence[float]
    reading: Reading

    def cost(self, subject: Subject) -> CostModel:
        for_report = 200 * len(self.alphas)
        return CostModel(per_value=32, grams=5, columns=6, decomposes=True, extra_bytes=for_report)

    @property
    def can_gather(self) -> bool:
        return True

    def compute(self, item: WorkItem, backend: Backend, write: WritePanel) -> Computed[Swept]:
        R = item.stack(backend)
        effects, squares = sweep(R, self.alphas)
        notices = notices_about(R, squares, Method())
        return Computed(figures=Swept(rows=R.real_rows, effects=effects), notices=[notices])
