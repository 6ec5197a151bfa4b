"""A figure in the project's style, saved whole. matplotlib is imported only when it is drawn."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import PurePath
from typing import TYPE_CHECKING

from precond_cli.errors import InputError, ResourceError, error_context, install_hint, parameter

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from precond_cli.formats.storage.atomic import Drafts

_FORMATS = ("png", "svg", "pdf")
# Without dates and random names inside, the same picture is the same file.
_NO_DATES: dict[str, dict[str, None]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def _format_of(path: str) -> str:
    return PurePath(path).suffix.lower().removeprefix(".")


def require_drawable(path: str) -> None:
    if _format_of(path) not in _FORMATS:
        raise InputError("a picture's name must end in .png, .svg or .pdf", where=path)
    if find_spec("matplotlib") is None:
        raise ResourceError(f"{parameter('plot')} needs matplotlib", hint=install_hint("plot"))


@contextmanager
def drawing(path: str, drafts: "Drafts", size: tuple[float, float] = (7, 5)) -> Iterator["Figure"]:
    """Yield an empty figure of this size in inches, and draft it on a clean exit.

    Text is never read as mathtext, so logarithmic axes get plain labels such as 1e-06.
    """
    import warnings

    import matplotlib
    from matplotlib.figure import Figure

    style = {"text.parse_math": False, "text.usetex": False, "svg.hashsalt": "precond"}
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure(figsize=size, dpi=130, layout="constrained")
        yield figure
        _label_plainly(figure)
        kind = _format_of(path)
        with error_context(path):
            figure.savefig(drafts.add(path).file, format=kind, metadata=_NO_DATES.get(kind))


def legend_below(figure: "Figure") -> None:
    """In as many columns as fit. The figure grows by the legend's height."""
    for columns in (4, 3, 2, 1):
        legend = figure.legend(loc="outside lower center", ncols=columns, frameon=False)
        extent = legend.get_window_extent()
        if extent.width < 0.98 * figure.bbox.width or columns == 1:
            break
        legend.remove()
    figure.set_figheight(figure.get_figheight() + extent.height / figure.dpi)


def _label_plainly(figure: "Figure") -> None:
    from matplotlib.ticker import LogFormatter, LogFormatterMathtext, StrMethodFormatter

    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            if isinstance(axis.get_major_formatter(), LogFormatterMathtext):
                axis.set_major_formatter(StrMethodFormatter("{x:g}"))
            if isinstance(axis.get_minor_formatter(), LogFormatterMathtext):
                axis.set_minor_formatter(LogFormatter())
