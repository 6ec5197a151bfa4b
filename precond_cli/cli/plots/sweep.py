"""The picture of `precond sweep`."""

from collections.abc import Sequence

import numpy as np

from precond_cli.cli.reports.report import counted, printable
from precond_cli.display.pictures import drawing
from precond_cli.formats.storage.atomic import Drafts
from precond_cli.jobs.runner.operation import Done
from precond_cli.jobs.sweep import Swept

_PANELS = (
    ("condition number", "log"),
    ("effective rank", "linear"),
    ("β, with its range over the rows", "log"),
    ("angle between P and R (degrees)", "linear"),
)


def draw_sweep(
    blocks: list[Done[Swept]], alphas: Sequence[float], drafts: Drafts, path: str
) -> None:
    """A line for the median matrix, and a band for the range."""
    order, rising = np.argsort(alphas), sorted(alphas)
    _, *figures = map(np.concatenate, zip(*(b.figures.effects for b in blocks), strict=True))
    labels = {block.batching.label for block in blocks}
    title = printable(labels.pop()) if len(labels) == 1 else counted(len(labels), "array")
    if (matrices := len(figures[0])) > 1:
        title += f": the median and range of {matrices:,} matrices"
    with drawing(path, drafts, size=(8, 6)) as figure:
        figure.suptitle(title)
        grid = figure.subplots(2, 2).flat
        for axes, (name, scale), values in zip(grid, _PANELS, figures, strict=True):
            values = np.atleast_3d(values)[:, order]
            median = np.median(values[..., values.shape[2] // 2], axis=0)
            axes.plot(rising, median, marker="o", markersize=4)
            axes.fill_between(rising, values.min(axis=(0, 2)), values.max(axis=(0, 2)), alpha=0.2)
            axes.set(title=name, xlabel="α", xscale="log", yscale=scale)
            axes.grid(alpha=0.3)
