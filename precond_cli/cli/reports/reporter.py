"""What the reports of all the runner's commands share: notices, failures, progress and outputs."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

from precond_cli.cli.reports import describe, report
from precond_cli.cli.reports.listing import Listing
from precond_cli.cli.reports.report import Report, counted, in_flags
from precond_cli.cli.reports.table import Table
from precond_cli.errors import ExitCode, Notice, NoticeKind
from precond_cli.formats.storage.atomic import Drafts
from precond_cli.jobs.runner.batch import Job, run_job
from precond_cli.jobs.runner.minibatches import Batching
from precond_cli.jobs.runner.operation import Done, Event, Figures, TaskResult

NOTICES_OF_A_KIND = 3


class Plot(NamedTuple):
    """A picture of the whole job. It is one of the outputs: if it fails, -o does not appear."""

    path: str
    force: bool
    draw: Callable[[str, Drafts], None]  # Given the path, once some array has been computed.


class _Remark(NamedTuple):
    notice: Notice
    place: str
    is_whole_array: bool


class Reporter(ABC, Generic[Figures]):
    activity: str  # For the progress bar.
    sort_keys: Sequence[str] = ()  # The first says which arrays are the worst.

    def __init__(self, out: Report, listing: Listing | None = None) -> None:
        self.out, self.table = out, Table(out, listing or Listing(), self.sort_keys)
        self.arrays = 0  # So far, with the one that is under way.
        self._whole_arrays = 0
        self._results: Counter[str] = Counter()
        self._notices: Counter[NoticeKind] = Counter()
        self._said: set[Notice] = set()
        self._remarks: list[_Remark] = []
        self._remarks_made = 0
        self._written: list[str] = []
        self._exit_code = ExitCode.DONE
        self._show_progress: Callable[[float | None], None] = lambda share: None

    @abstractmethod
    def add(self, done: Done[Figures]) -> None:
        """Print what can be printed of a block, and keep what the summary needs."""

    @abstractmethod
    def summarise(self) -> ExitCode | None:
        """Print the summary. Gives an exit code if a check has failed."""

    def run(self, job: Job, *, keep_going: bool = False, plot: Plot | None = None) -> ExitCode:
        self.tasks, self._keep_going = len(job.tasks), keep_going
        if plot is None:
            self._run_tasks(job)
        else:
            with Drafts(force=plot.force) as drafts:
                self._run_tasks(job, drafts)
                self._draw(plot, drafts)
        return self._finish()

    def _run_tasks(self, job: Job, part_of: Drafts | None = None) -> None:
        with report.progress(self.activity, quiet=self.out.is_quiet) as self._show_progress:
            run_job(job, self._tell, part_of)

    def _draw(self, plot: Plot, drafts: Drafts) -> None:
        if self._whole_arrays:
            plot.draw(plot.path, drafts)
            self._written.append(plot.path)
        else:
            report.warn("no array was computed, so there is nothing to plot")

    @property
    def wants_card(self) -> bool:
        """For a lone array, in place of the table."""
        return self.table.count == 1 and self.out.wants_text and not self.has_failures

    @property
    def has_failures(self) -> bool:
        return bool(self._results["failed"])

    def _tell(self, event: Event) -> None:
        if isinstance(event, Done):
            self._take(event)
        elif isinstance(event, TaskResult):
            self._conclude(event)
        elif event not in self._said:
            self._said.add(event)
            if self._is_shown(event):
                report.notify(event)

    def _take(self, done: Done[Any]) -> None:
        for batching, notices in zip(done.batchings, done.notices, strict=False):
            for i, notice in notices:
                if notice.kind is NoticeKind.DOMINANT_ROWS:
                    self._consider_remark(notice, done, batching, done.first + i)
                elif self._is_shown(notice):
                    place = describe.matrix(batching, done.first + i)
                    report.warn(f"{place}: {in_flags(notice.text)}")
        if done.first == 0:
            self.arrays += 1
            self.table.begin_array()
        self.add(done)
        if done.is_last:
            self._whole_arrays += 1
        if self.tasks == 1 and done.batching.name is None:
            self._show_progress((done.first + done.count) / done.batching.count)

    def _consider_remark(
        self, notice: Notice, done: Done[Any], batching: Batching, ordinal: int
    ) -> None:
        """Remarks are usual in a real model's dump, so only the most urgent are kept."""
        self._remarks_made += 1
        is_full = len(self._remarks) == NOTICES_OF_A_KIND
        if is_full and notice.urgency <= self._remarks[-1].notice.urgency:
            return
        is_whole_array = len(done.batchings) == 1 and not batching.index_shape
        self._remarks.append(_Remark(notice, describe.matrix(batching, ordinal), is_whole_array))
        self._remarks.sort(key=lambda remark: -remark.notice.urgency)
        del self._remarks[NOTICES_OF_A_KIND:]

    def _is_shown(self, notice: Notice) -> bool:
        self._notices[notice.kind] += 1
        return self._notices[notice.kind] <= NOTICES_OF_A_KIND

    def _conclude(self, result: TaskResult) -> None:
        task, error, skipped = result
        if error and not self._keep_going:
            raise error
        if error:
            report.error(error)
            self._exit_code = max(self._exit_code, error.exit_code)
            message = error.worded(report.flag)[0]
            self.out.record({"input": task.inputs[0], "error": message, "exit": error.exit_code})
        elif not skipped:
            self._written += (target.path for target in task.targets)
        self._results["failed" if error else "skipped" if skipped else "done"] += 1
        self._show_progress(self._results.total() / self.tasks)

    def _finish(self) -> ExitCode:
        out = self.out
        unsaid = self._notices - Counter(dict.fromkeys(self._notices, NOTICES_OF_A_KIND))
        if unsaid:
            report.warn(f"and {unsaid.total():,} more like these")
        checked = self.summarise() or ExitCode.DONE
        for notice, place, is_whole_array in self._remarks:
            is_place_obvious = is_whole_array and self.arrays == 1
            text = notice.text if is_place_obvious else f"{place}: {notice.text}"
            out.line(f"Note: {text}.", style="yellow")
        if more_remarks := self._remarks_made - len(self._remarks):
            out.line(f"Note: so it is in {more_remarks:,} more.", style="yellow")
        if self._written:
            out.line(report.wrote(self._written), style="green")
        if skipped := self._results["skipped"]:
            out.line(f"Skipped {counted(skipped, 'input')}: already done.")
        if failed := self._results["failed"]:
            report.warn(f"{failed:,} of {counted(self.tasks, 'input')} failed")
        if not self.tasks:
            out.line("This shard has no inputs.")
        return max(self._exit_code, checked)
