"""The terminal: its Rich console, and a progress bar above which a report can still print."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.console import Console

_PATIENCE_SECONDS = 0.5


@cache
def console_of(stream: TextIO) -> "Console":
    from rich.console import Console

    return Console(file=stream, markup=False, highlight=False, emoji=False)


@contextmanager
def progress(label: str, *, quiet: bool) -> Iterator[Callable[[float | None], None]]:
    """Yield a function that takes the share done (None if unknown). Long work gets a bar."""
    if quiet or not sys.stderr.isatty():
        yield lambda share: None
        return
    shares: list[float | None] = [None]
    finished = threading.Event()

    def draw() -> None:
        if finished.wait(_PATIENCE_SECONDS):
            return
        from rich.progress import Progress

        console = console_of(sys.stderr)
        with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
            task = bar.add_task(label, total=None)
            while not finished.wait(0.1):
                bar.update(task, completed=shares[0], total=None if shares[0] is None else 1)

    drawer = threading.Thread(target=draw, daemon=True)
    drawer.start()
    try:
        yield partial(shares.__setitem__, 0)
    finally:
        finished.set()
        drawer.join()
