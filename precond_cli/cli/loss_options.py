"""The arguments that name a loss, a point and a box, for `hessian` and `descend`."""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from precond_cli.cli.groups import OptionGroup
from precond_cli.cli.options import METHOD, option
from precond_cli.cli.reports.report import counted, notify
from precond_cli.errors import InputError, error_context

if TYPE_CHECKING:
    from precond_cli.jobs.losses import LossSource
    from precond_cli.landscape.losses.loss import Loss

LOSS = "Loss"

# A formula may begin with a minus sign, so unknown options arrive as arguments. Lengthening the
# one-letter options makes them match only whole, or `-exp(-h^2)` would lose its h to `-h`.
CONTEXT_SETTINGS = {
    "ignore_unknown_options": True,
    "token_normalize_func": lambda name: name.ljust(2),
}

Seed = Annotated[
    int, option("--seed", group=METHOD, metavar="N", min=0, help="Seeds the random choices.")
]


def _set_quiet_and_force(context: typer.Context, wanted: bool) -> None:
    if wanted:
        context.default_map = {"quiet": True, "force": True}


# One-letter options match only whole here, so this pair of them needs a name of its own.
QuietAndForce = Annotated[
    bool, typer.Option("-qf", "-fq", hidden=True, is_eager=True, callback=_set_quiet_and_force)
]


@dataclass
class LossOptions(OptionGroup):
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="FORMULA", help='The loss, in quotes: "(1 - w1*w2)^2".'),
    ] = None
    variables: Annotated[
        str | None,
        option("--vars", group=LOSS, metavar="X,Y", help="The variables' order. Default: by name."),
    ] = None
    data: Annotated[
        str | None,
        option(
            "--data",
            group=LOSS,
            metavar="FILE",
            help="Named arrays (.npz, HDF5) or columns (CSV). The loss is their rows' mean.",
        ),
    ] = None
    model: Annotated[
        str | None,
        option(
            "--model",
            group=LOSS,
            metavar="2-8-1",
            help="Instead of a formula: a network that fits the data's y from its x.",
        ),
    ] = None
    activation: Annotated[
        str | None,
        option(
            "--activation",
            group=LOSS,
            metavar="tanh|sigmoid|relu|linear",
            help="Of the model's hidden layers. Default: tanh.",
        ),
    ] = None
    criterion: Annotated[
        str | None,
        option(
            "--loss",
            group=LOSS,
            metavar="squared|cross-entropy",
            help="Of the model. With cross-entropy, y holds class numbers. Default: squared.",
        ),
    ] = None
    quiet_and_force: QuietAndForce = False

    def source(self, context: typer.Context) -> "LossSource":
        from precond_cli.jobs.losses import LossSource

        names = None if self.variables is None else self.variables.replace(",", " ").split()
        return LossSource(
            formula=_formula_among(context, self.words or []),
            variables=names,
            data=self.data,
            model=self.model,
            activation=self.activation,
            criterion=self.criterion,
        )


def _formula_among(context: typer.Context, words: Sequence[str]) -> str | None:
    """The one formula. Anything else that came as an argument is a mistake."""
    alone = len(words) == 1 and not any(map(context.params.get, ("model", "matrix")))
    for word in words:
        if re.match(r"--[a-z][a-z-]*(=|$)" if alone else r"--?[a-z][a-z-]*(=|$)", word, re.I):
            name = word.partition("=")[0]
            known = [name for parameter in context.command.params for name in parameter.opts]
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"see `{context.command_path} --help`"
            raise InputError(f"no such option: {name}", hint=hint)
    if len(words) > 1:
        raise InputError(f"one formula is needed, not {len(words)}", hint="put it in quotes")
    return words[0] if words else None


def point_values(text: str, loss: "Loss", flag: str) -> list[str | float]:
    """Read `1,2`, `x=1,y=2` or an array's address. A model takes one value for all its weights.

    Typed values stay text, which `landscape.exact.coordinate` reads exactly.
    """
    from precond_cli.formats.addresses import parse_address
    from precond_cli.jobs.losses import load_point
    from precond_cli.landscape.exact import coordinate
    from precond_cli.landscape.losses.network import Network

    with error_context(flag):
        if re.search(r"\.[a-z]\w*(:|$)", text) and os.path.isfile(parse_address(text).path):
            values: list[str | float] = load_point(text, notify).tolist()
        else:
            values = [*_in_order(_items(text), loss.variables)]
        if len(values) == 1 and isinstance(loss, Network):
            values *= len(loss.variables)
        if len(values) != len(loss.variables):
            cause = (
                f"{counted(len(values), 'value')} for {counted(len(loss.variables), 'variable')}"
            )
            raise InputError(f"{cause} ({listed(loss.variables)})")
        for value in values:
            coordinate(value)
    return values


def _items(text: str) -> list[str]:
    """Split at the commas. Brackets around the whole, as in a report, are allowed."""
    whole = re.fullmatch(r"\s*(?:\(([^()]*)\)|\[([^\[\]]*)\])\s*", text)
    if whole:
        text = whole[1] or whole[2] or ""
    return [item.strip() for item in text.split(",")]


def _in_order(items: list[str], variables: Sequence[str]) -> list[str]:
    from precond_cli.landscape.formula.tokens import plain_name

    if not any("=" in item for item in items):
        return items
    values = {}
    for item in items:
        name, equals, value = item.partition("=")
        name = plain_name(name.strip())
        if not equals:
            raise InputError("give a name with every value, or with none")
        if name not in variables:
            raise InputError(f"{name!r} is not one of the variables ({listed(variables)})")
        if name in values:
            raise InputError(f"{name} is given twice")
        values[name] = value
    if missing := [name for name in variables if name not in values]:
        raise InputError(f"no value for {listed(missing)}")
    return [values[name] for name in variables]


def box_limits(texts: Sequence[str], loss: "Loss") -> dict[str, tuple[float, float]]:
    """Read `LO,HI` for all variables and `x=LO,HI` for one. The named ranges win."""
    from precond_cli.landscape.exact import coordinate
    from precond_cli.landscape.formula.tokens import plain_name

    general, named = {}, {}
    with error_context("--box"):
        for text in texts:
            items = _items(text)
            if len(items) % 2 or (len(items) > 2 and not all("=" in i for i in items[2::2])):
                raise InputError(f"{text!r} is not LO,HI or NAME=LO,HI")
            for first, high in zip(items[::2], items[1::2], strict=True):
                name, _, low = first.rpartition("=")
                limits = float(coordinate(low)), float(coordinate(high))
                if name:
                    named[plain_name(name.strip())] = limits
                else:
                    general = dict.fromkeys(loss.variables, limits)
    return general | named


def listed(items: Sequence[str], most: int = 8) -> str:
    """The items with commas; of many, the first and the last few."""
    shown = items if len(items) <= most else [*items[: most // 2], "…", *items[1 - most // 2 :]]
    return ", ".join(shown)
