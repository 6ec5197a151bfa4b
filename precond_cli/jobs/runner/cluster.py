"""The same tasks on a Dask cluster that shares our storage. Dask does all the scheduling."""

import os
import pickle
from dataclasses import replace
from typing import Any

from precond_cli import process
from precond_cli.errors import InputError, PrecondError, ResourceError, install_hint
from precond_cli.formats.addresses import files_named, parse_address
from precond_cli.formats.storage.targets import is_stream
from precond_cli.jobs.runner.engine import SHARE_OF_ALLOCATION, Engine
from precond_cli.jobs.runner.masks import Mask
from precond_cli.jobs.runner.minibatches import Reading
from precond_cli.jobs.runner.operation import Done, Emit, Event, Operation, Task, TaskResult
from precond_cli.jobs.runner.plan import Resources
from precond_cli.jobs.runner.run import run_task


def run_on_cluster(
    address: str, operation: Operation[Any], tasks: list[Task], resources: Resources, emit: Emit
) -> None:
    try:
        import distributed
    except ImportError as error:
        hint = install_hint("cluster")
        raise ResourceError("--scheduler needs Dask", hint=hint) from error
    dask: Any = distributed
    travelling = [_with_absolute_paths(task) for task in tasks]
    reading = operation.reading
    if reading.mask:
        reading = replace(reading, mask=_absolute(reading.mask))
    try:
        client = dask.Client(address, set_as_default=False)
    except ValueError as error:
        raise InputError(f"not a scheduler's address: {error}", where=address) from error
    except OSError as error:
        raise ResourceError("no Dask scheduler answers", where=address) from error
    with client:
        parcels = [_Parcel(operation, reading, resources, task).sealed() for task in travelling]
        key = type(operation).__name__.lower()
        futures = client.map(pickle.loads, parcels, key=key, pure=False)
        for task, future in zip(tasks, futures, strict=True):
            for event in _events(dask, task, future):
                emit(_as_typed(event, task))


class _Parcel:
    """Unpickling it runs the task. Dask's scheduler sees only bytes, so it needs no precond."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_worker, self._arguments

    def sealed(self) -> bytes:
        return pickle.dumps(self)


def _events(dask: Any, task: Task, future: Any) -> list[Event]:
    from concurrent.futures import CancelledError

    try:
        events: list[Event] = pickle.loads(future.result())
    except (ImportError, AttributeError) as error:
        cause = f"Dask's workers lack this version of precond ({error})"
        raise ResourceError(cause, hint="install it where they run") from error
    except dask.KilledWorker:
        cause = "every worker that tried this input died, perhaps for lack of memory"
        return [TaskResult(task, ResourceError(cause, where=task.inputs[0]))]
    except (CancelledError, OSError) as error:
        raise ResourceError("the connection to the Dask scheduler was lost") from error
    return events


def _absolute(text: str) -> str:
    """Workers have their own folders, and cannot reach this process's pipes."""
    address = parse_address(text)
    path = address.path
    if is_stream(path):
        raise InputError("--scheduler works on files in shared storage, not on pipes", where=path)
    return str(address._replace(path=os.path.join(os.getcwd(), path)))


def _with_absolute_paths(task: Task) -> Task:
    targets = tuple(target._replace(path=_absolute(target.path)) for target in task.targets)
    inputs = tuple(map(_absolute, task.inputs))
    partner = _absolute(task.partner) if task.partner else None
    return Task(inputs, targets, force=task.force, partner=partner, may_be_retry=True)


def _as_typed(event: Event, task: Task) -> Event:
    """Give the names back as the user typed them."""
    if isinstance(event, TaskResult):
        return event._replace(task=task)
    if isinstance(event, Done):
        typed = {_absolute(path): path for path in files_named(*task.inputs, task.partner)}
        renamed = [replace(each, path=typed.get(each.path, each.path)) for each in event.batchings]
        return replace(event, batchings=renamed)
    return event


def _on_worker(
    operation: Operation[Any], reading: Reading, resources: Resources, task: Task
) -> bytes:
    """A worker runs a task per thread, so each task gets one core and its share of memory."""
    from distributed import get_worker

    process.keep_freed_memory()
    worker = get_worker()
    limit = worker.memory_manager.memory_limit or 0  # With 0, the engine finds the job's own limit.
    share = SHARE_OF_ALLOCATION * limit / worker.state.nthreads
    memory = resources.max_memory or int(share)
    own = replace(resources, threads=resources.threads or 1, max_memory=memory)
    events: list[Event] = []
    try:
        engine = Engine(own, events.append)
        mask = Mask.load(reading, events.append)
    except PrecondError as error:
        return pickle.dumps([TaskResult(task, error)])
    with engine.limiting_blas():
        run_task(operation, task, mask, engine, events.append)
    return pickle.dumps(events)
