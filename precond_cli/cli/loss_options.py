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

_LONG_OPTION = re.compile(r"--[a-z][a-z-]*(=|$)", re.IGNORECASE)
_ANY_OPTION = re.compile(r"--?[a-z][a-z-]*(=|$)", re.IGNORECASE)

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


@dataclass(eq=False, repr=False)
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
    # Where a formula is expected, a lone word such as -x is that formula.
    needs_formula = not context.params.get("model") and not context.params.get("matrix")
    like_an_option = _LONG_OPTION if needs_formula and len(words) == 1 else _ANY_OPTION
    for word in words:
        if like_an_option.match(word):
            name, _, _ = word.partition("=")
            known = [flag for parameter in context.command.params for flag in parameter.opts]
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"see `{context.command_path} --help`"
            raise InputError(f"no such option: {name}", hint=hint)
    if len(words) > 1:
        raise InputError(f"one formula is needed, not {len(words)}", hint="put it in quotes")
    return words[0] if words else None


def point_values(text: str, loss: "Loss", flag: str) -> list[str | float]:
    """Read `1,2`, `x=1,y=2` or an array's address. A model takes one value for all its weights.

    Typed values stay text, which `landscape.formula.exact.coordinate` reads exactly.
    """
    from precond_cli.formats.addresses import parse_address
    from precond_cli.jobs.losses import load_point
    from precond_cli.landscape.formula.exact import coordinate
    from precond_cli.landscape.losses.network import Network

    with error_context(flag):
        has_extension = re.search(r"\.[a-z]\w*(:|$)", text)
        if has_extension and os.path.isfile(parse_address(text).path):
            values: list[str | float] = load_point(text, notify).tolist()
        else:
            values = list(_in_order(_items(text), loss.variables))
        if len(values) == 1 and isinstance(loss, Network):
            values *= len(loss.variables)
        if len(values) != len(loss.variables):
            given = counted(len(values), "value")
            needed = counted(len(loss.variables), "variable")
            raise InputError(f"{given} for {needed} ({listed(loss.variables)})")
        for value in values:
            coordinate(value)  # This refuses what is not a number.
    return values


def _items(text: str) -> list[str]:
    """Split at the commas. Brackets around the whole, as in a report, are allowed."""
    bracketed = re.fullmatch(r"\s*(\([^()]*\)|\[[^\[\]]*\])\s*", text)
    if bracketed:
        text = bracketed[1][1:-1]
    return [item.strip() for item in text.split(",")]


def _in_order(items: list[str], variables: Sequence[str]) -> list[str]:
    """The values in the variables' order. Items are values, or all of the form name=value."""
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
    from precond_cli.landscape.formula.exact import coordinate
    from precond_cli.landscape.formula.tokens import plain_name

    general = {}
    named = {}
    with error_context("--box"):
        for text in texts:
            items = _items(text)
            firsts = items[0::2]  # Each is LO or NAME=LO. One text may hold several ranges.
            highs = items[1::2]
            are_later_named = all("=" in first for first in firsts[1:])
            if len(firsts) != len(highs) or not are_later_named:
                raise InputError(f"{text!r} is not LO,HI or NAME=LO,HI")
            for first, high in zip(firsts, highs, strict=True):
                name, _, low = first.rpartition("=")
                limits = float(coordinate(low)), float(coordinate(high))
                if name:
                    named[plain_name(name.strip())] = limits
                else:
                    general = dict.fromkeys(loss.variables, limits)
    return general | named


def listed(items: Sequence[str], most: int = 8) -> str:
    """The items with commas; of many, the first and the last few."""
    if len(items) <= most:
        return ", ".join(items)
    first_few = items[: most // 2]
    last_few = items[-(most // 2 - 1) :]
    return ", ".join([*first_few, "…", *last_few])
