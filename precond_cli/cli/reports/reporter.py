"""What the reports of all the runner's commands share: notices, failures, progress and outputs."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple

from precond_cli.cli.reports import describe, report
from precond_cli.cli.reports.listing import Listing
from precond_cli.cli.reports.ranges import Ranges
from precond_cli.cli.reports.report import Report, counted, in_flags
from precond_cli.cli.reports.table import Table
from precond_cli.display.terminal import progress
from precond_cli.errors import ExitCode, Notice, NoticeKind
from precond_cli.jobs.runner.batch import Job
from precond_cli.jobs.runner.operation import Done, Event, Figures, TaskResult

NOTICES_OF_A_KIND = 3


class _Remark(NamedTuple):
    notice: Notice
    place: str
    is_whole_array: bool


class Reporter(ABC, Generic[Figures]):
    """A command hands it to `run_job`, and then calls `finish`.

    For each array, a subclass gets `begin_array`, then `add_block` for each of its blocks, and then
    `end_array`. An array whose task fails is never ended.
    """

    activity: str  # For the progress bar.
    sort_keys: Sequence[str] = ()  # The first says which arrays are the worst.

    def __init__(self, out: Report, listing: Listing | None = None) -> None:
        self.out = out
        self.table = Table(out, listing or Listing(), self.sort_keys)
        self.in_array = Ranges()  # A subclass adds each block's figures to it.
        self.overall = Ranges()  # This and the next two count the arrays that have ended.
        self.arrays = 0
        self.matrices = 0
        self.tasks = 0
        self._keep_going = False
        self._results: Counter[str] = Counter()
        self._warnings: Counter[NoticeKind] = Counter()
        self._said: set[Notice] = set()
        self._remarks: list[_Remark] = []
        self._remarks_made = 0
        self._written: list[str] = []
        self._exit_code = ExitCode.DONE
        self._show_progress: Callable[[float | None], None] = lambda share: None

    def begin_array(self, first: Done[Figures]) -> None:
        """Forget the array before."""

    @abstractmethod
    def add_block(self, done: Done[Figures]) -> None:
        """Print what can be printed of it, and keep what the summary needs."""

    @abstractmethod
    def end_array(self, last: Done[Figures]) -> None:
        """Give the array its line."""

    @abstractmethod
    def summarise(self) -> ExitCode | None:
        """Print the summary. Gives an exit code if a check has failed."""

    @property
    def wants_card(self) -> bool:
        """For a lone array, in place of the table."""
        return self.table.count == 1 and self.out.wants_text and not self.has_failures

    @property
    def has_failures(self) -> bool:
        return bool(self._results["failed"])

    @contextmanager
    def following(self, job: Job) -> Iterator[None]:
        self.tasks = len(job.tasks)
        self._keep_going = job.keep_going
        with progress(self.activity, quiet=self.out.is_quiet) as self._show_progress:
            yield

    def receive(self, event: Event) -> None:
        if isinstance(event, Done):
            self._receive_block(event)
        elif isinstance(event, TaskResult):
            self._receive_result(event)
        elif event not in self._said:
            self._said.add(event)
            if self._has_room_for(event):
                report.notify(event)

    def _receive_block(self, done: Done[Figures]) -> None:
        self._receive_notices(done)
        if done.first == 0:
            self.in_array = Ranges()
            self.table.begin_array()
            self.begin_array(done)
        self.add_block(done)
        if done.is_last:
            self.arrays += 1
            self.matrices += done.batching.count
            self.overall.merge(self.in_array)
            self.end_array(done)
        if self.tasks == 1 and done.batching.name is None:
            self._show_progress((done.first + done.count) / done.batching.count)

    def _receive_notices(self, done: Done[Figures]) -> None:
        """Remarks are usual in a real model's dump, so only the most urgent are kept."""
        for batching, notices in zip(done.batchings, done.notices, strict=False):
            is_whole_array = len(done.batchings) == 1 and not batching.index_shape
            for i, notice in notices:
                if not self._has_room_for(notice):
                    continue
                place = describe.matrix(batching, done.first + i)
                if notice.kind is NoticeKind.DOMINANT_ROWS:
                    self._remarks.append(_Remark(notice, place, is_whole_array))
                    self._remarks.sort(key=lambda remark: -remark.notice.urgency)
                    del self._remarks[NOTICES_OF_A_KIND:]
                else:
                    report.warn(f"{place}: {in_flags(notice.text)}")

    def _has_room_for(self, notice: Notice) -> bool:
        """It also counts the notice, for the summary."""
        if notice.kind is not NoticeKind.DOMINANT_ROWS:
            self._warnings[notice.kind] += 1
            return self._warnings[notice.kind] <= NOTICES_OF_A_KIND
        self._remarks_made += 1
        if len(self._remarks) < NOTICES_OF_A_KIND:
            return True
        return notice.urgency > self._remarks[-1].notice.urgency

    def _receive_result(self, result: TaskResult) -> None:
        task, error = result.task, result.error
        if error and not self._keep_going:
            raise error
        if error:
            report.error(error)
            self._exit_code = max(self._exit_code, error.exit_code)
            message, _ = error.worded(report.flag)
            self.out.record({"input": task.inputs[0], "error": message, "exit": error.exit_code})
            self._results["failed"] += 1
        elif result.skipped:
            self._results["skipped"] += 1
        else:
            self._written += (target.path for target in task.targets)
            self._results["done"] += 1
        self._show_progress(self._results.total() / self.tasks)

    def add_plot(self, path: str, draw: Callable[[str], None]) -> None:
        if self.arrays:
            draw(path)
            self._written.append(path)
        else:
            report.warn("no array was computed, so there is nothing to plot")

    def finish(self) -> ExitCode:
        out = self.out
        unsaid = sum(max(count - NOTICES_OF_A_KIND, 0) for count in self._warnings.values())
        if unsaid:
            report.warn(f"and {unsaid:,} more like these")
        checked = self.summarise() or ExitCode.DONE
        self._print_remarks()
        if self._written:
            out.line(report.wrote(self._written), style="green")
        if skipped := self._results["skipped"]:
            out.line(f"Skipped {counted(skipped, 'input')}: already done.")
        if failed := self._results["failed"]:
            report.warn(f"{failed:,} of {counted(self.tasks, 'input')} failed")
        if not self.tasks:
            out.line("This shard has no inputs.")
        return max(self._exit_code, checked)

    def _print_remarks(self) -> None:
        for notice, place, is_whole_array in self._remarks:
            is_place_obvious = is_whole_array and self.arrays == 1 and not self.has_failures
            text = notice.text if is_place_obvious else f"{place}: {notice.text}"
            self.out.line(f"Note: {text}.", style="yellow")
        if more := self._remarks_made - len(self._remarks):
            self.out.line(f"Note: so it is in {more:,} more.", style="yellow")
