"""One task of any operation: from its inputs, block by block, to its outputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from precond_cli.errors import PrecondError, error_context
from precond_cli.formats.addresses import files_named
from precond_cli.formats.base import Output
from precond_cli.formats.outputs import Target, open_output
from precond_cli.formats.storage.atomic import Drafts
from precond_cli.formats.storage.targets import refuse_inputs
from precond_cli.jobs.runner.engine import Engine, Subject, WorkItem, in_order
from precond_cli.jobs.runner.file_states import FileStates
from precond_cli.jobs.runner.gather import BlockResult, Gathered, gathered, scattered
from precond_cli.jobs.runner.inputs import Inputs
from precond_cli.jobs.runner.masks import Mask
from precond_cli.jobs.runner.operation import (
    Done,
    Emit,
    Operation,
    Task,
    TaskResult,
)
from precond_cli.jobs.runner.provenance import Sources
from precond_cli.jobs.runner.writer import FieldWriter, Groups


def run_task(
    operation: Operation[Any],
    task: Task,
    mask: Mask | None,
    engine: Engine,
    emit: Emit,
    part_of: Drafts | None = None,
) -> None:
    """Run a task, and end its events with a `TaskResult`, which holds its error if it failed."""
    try:
        with error_context(task.inputs[0]):
            drafts = Drafts(force=task.force, may_be_retry=task.may_be_retry, part_of=part_of)
            _produce_outputs(operation, task, mask, engine, emit, drafts)
    except PrecondError as error:
        emit(TaskResult(task, error.with_traceback(None)))
    else:
        emit(TaskResult(task))


def _produce_outputs(
    operation: Operation[Any],
    task: Task,
    mask: Mask | None,
    engine: Engine,
    emit: Emit,
    drafts: Drafts,
) -> None:
    """Open the outputs, fill them from each input, and publish them.

    They appear only if all goes well, and nothing that was read has changed.
    """
    states = FileStates()
    states.update(mask.states if mask else {})
    states.add(files_named(*task.inputs, task.partner))
    with drafts, ExitStack() as writers:
        outputs = {
            target: writers.enter_context(open_output(target, drafts)) for target in task.targets
        }
        containers = [output for output in outputs.values() if output.is_container]
        mask_address = mask.address if mask else None
        sources = Sources(task.inputs, task.partner, mask_address) if containers else None

        def on_links(files: Sequence[str]) -> None:
            # The lines of a script file in a pipe could not be seen before the run.
            new_files = [file for file in files if file not in states]
            refuse_inputs([target.path for target in task.targets], new_files)
            states.add(files)
            if sources:
                sources.add_linked(files)

        if mask:
            on_links(mask.array.files[1:])  # The first is the mask's own file.
        groups = Groups(task.inputs, share_a_sequence=not containers)
        for address in task.inputs:
            with ExitStack() as cleanup:
                inputs = Inputs(
                    reading=operation.reading,
                    mask=mask,
                    labels=operation.labels,
                    cleanup=cleanup,
                    notify=emit,
                    on_links=on_links,
                    memory=engine.memory,
                    addresses=[address, task.partner] if task.partner else [address],
                )
                subjects = operation.subjects(address, task.partner, inputs)
                items = engine.items(subjects, operation.cost)
                _work_through_items(operation, items, engine, outputs, groups.of_next_input(), emit)
        states.require_unchanged()
        for output in containers:
            output.record_settings({**operation.record(), "sources": str(sources)})


def _work_through_items(
    operation: Operation[Any],
    items: Iterator[WorkItem],
    engine: Engine,
    outputs: dict[Target, Output],
    group_of: Callable[[Subject], str | None],
    emit: Emit,
) -> None:
    """Worker threads read and compute, while this one writes and reports, in order."""

    def work_ahead(item: WorkItem) -> BlockResult | None:
        """In a worker thread. None for an item that has to wait for its turn."""
        if item.in_panels:  # It writes as it computes.
            return None
        try:
            return engine.read_and_run(item, partial(operation.compute, item, write=_too_early))
        except PrecondError:
            if isinstance(item, Gathered):  # One by one, the error will name its own array.
                return None
            raise

    if operation.can_gather:
        items = gathered(items)
    with closing(in_order(work_ahead, items)) as results:
        for item, result in scattered(operation, results):
            subject, block = item.subject, item.block
            if block.first == 0:
                fields, group = operation.fields(subject), group_of(subject)
                writer = FieldWriter(outputs, fields, operation.primary, group, item)
            if result is None:
                work = partial(operation.compute, item, write=writer.panels_of(item))
                result = engine.read_and_run(item, work)
            computed = result.value
            writer.write(item, computed.values)
            done = Done(
                batchings=subject.batchings,
                first=block.first,
                count=block.count,
                device=result.device,
                figures=operation.follow_up(item, computed.figures, engine),
                notices=computed.notices,
            )
            emit(done)


def _too_early(*panel: object) -> None:
    raise RuntimeError("only an item in panels may write as it is computed")
