"""What a command brings to the runner: its cost, its fields and its computation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import NDArray

from precond_cli.backends.base import Backend
from precond_cli.errors import Notice, PrecondError
from precond_cli.fisher.diagnostics import Notices
from precond_cli.fisher.panels import WritePanel
from precond_cli.formats.base import Scalar
from precond_cli.formats.outputs import Target
from precond_cli.jobs.runner.engine import Engine, Subject, WorkItem
from precond_cli.jobs.runner.inputs import Inputs
from precond_cli.jobs.runner.masks import Labels
from precond_cli.jobs.runner.minibatches import Batching, Reading
from precond_cli.jobs.runner.plan import CostModel
from precond_cli.jobs.runner.writer import Field

Figures = TypeVar("Figures")  # What an operation finds in a block, for its report.


class Task(NamedTuple):
    """Inputs that share their outputs. `partner` holds the arrays that go with theirs."""

    inputs: tuple[str, ...]
    targets: tuple[Target, ...] = ()
    force: bool = False
    partner: str | None = None
    may_be_retry: bool = False  # Of an attempt that died after it had published.
    fault: PrecondError | None = None  # Known before any work: its partner is missing.


class TaskResult(NamedTuple):
    task: Task
    error: PrecondError | None = None
    skipped: bool = False


@dataclass(frozen=True)
class Computed(Generic[Figures]):
    """For a block of minibatches. All arrays are on the host."""

    figures: Figures  # For the report.
    notices: Sequence[Notices] = ()  # For each of the subject's `batchings`.
    values: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # By field.


@dataclass(frozen=True)
class Done(Generic[Figures]):
    """What a report hears of a block. It holds no open file, so it can travel between processes."""

    batchings: Sequence[Batching]
    first: int  # The number of the block's first minibatch.
    count: int
    device: str
    figures: Figures
    notices: Sequence[Notices]

    @property
    def batching(self) -> Batching:
        return self.batchings[0]

    @property
    def is_last(self) -> bool:
        return self.first + self.count == self.batching.count


Event = Done[Any] | Notice | TaskResult
Emit = Callable[[Event], None]


class Operation(ABC, Generic[Figures]):
    """It has to pickle, for Dask."""

    reading: Reading
    labels: Labels | None = None
    primary = ""  # The name of the field that .npy and .ark hold.

    def subjects(self, address: str, partner: str | None, inputs: Inputs) -> Iterator[Subject]:
        """By default, each array by itself."""
        for array in inputs.arrays(address):
            yield Subject([array], [Batching.of(array, self.reading)], inputs.mask, array.name)

    @abstractmethod
    def cost(self, subject: Subject) -> CostModel: ...

    def fields(self, subject: Subject) -> list[Field]:
        return []

    @abstractmethod
    def compute(self, item: WorkItem, backend: Backend, write: WritePanel) -> Computed[Figures]:
        """In any thread. `write` is only for an item in panels, whose turn it then is."""

    @property
    def can_gather(self) -> bool:
        """Whether small arrays of one shape may be computed as one block, and split after."""
        return False

    def part_of(self, figures: Figures, minibatches: slice) -> Figures:
        """Of such a block's figures, those of one array. By default they are a record of arrays."""
        part: Figures = _sliced(figures, minibatches)
        return part

    def follow_up(self, item: WorkItem, figures: Figures, engine: Engine) -> Figures:
        """Work that has to go in the order of the items."""
        return figures

    def record(self) -> dict[str, Scalar]:
        """The settings that a result file keeps."""
        return {}


def _sliced(figures: Any, minibatches: slice) -> Any:
    """The same dict or named tuple, however nested, with this part of each array."""
    if isinstance(figures, dict):
        return {name: values[minibatches] for name, values in figures.items()}
    if isinstance(figures, tuple):
        return type(figures)(*[_sliced(values, minibatches) for values in figures])
    return None if figures is None else figures[minibatches]
