"""A loss from a formula or a model, and the files that hold its data."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from precond_cli.errors import InputError, Notify, error_context, parameter
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.formula.tokens import plain_name, tokenize
from precond_cli.landscape.losses.columns import checked
from precond_cli.landscape.losses.formula_loss import formula_loss
from precond_cli.landscape.losses.loss import Loss
from precond_cli.landscape.losses.network import Network, layer_sizes

_MOST_NAMES_SHOWN = 12
_LEFT_OUT = "left out of the table: "
_UNIT = re.compile(r"\s*(\(.*\)|\[\D*\])$")


@dataclass(frozen=True)
class LossSource:
    """The options that say what the loss is."""

    formula: str | None = None
    variables: Sequence[str] | None = None
    data: str | None = None  # An address: FILE, or FILE:GROUP.
    model: str | None = None  # Layer sizes, as in 2-8-1.
    activation: str | None = None
    criterion: str | None = None


@dataclass
class _Data:
    """Arrays go by the last part of their names, and a table's columns by their headers."""

    arrays: dict[str, FloatArray] = field(default_factory=dict)  # Only those that were wanted.
    shapes: dict[str, tuple[int, ...]] = field(
        default_factory=dict
    )  # Of every array, wanted or not.
    is_table: bool = False
    notes: tuple[str, ...] = ()

    @property
    def listed(self) -> str:
        """The first names, for a message."""
        return ", ".join(list(self.shapes)[:_MOST_NAMES_SHOWN])


def load_loss(source: LossSource, notify: Notify) -> Loss:
    if source.model is not None:
        return _load_network(source, source.model, notify)
    if source.formula is None:
        raise InputError("a formula is needed", hint='give one, such as "x^2 - y^2", or --model')
    if source.activation or source.criterion:
        raise InputError("--activation and --loss apply only to --model")
    if source.data is None:
        return formula_loss(source.formula, source.variables, {})
    words = " ".join(token.text for token in tokenize(source.formula))
    # A name that is only a part of a word is wanted too, since x1 is a column of the array x.
    data = _read_named(source.data, notify, is_wanted=lambda name: name in words)
    with error_context(source.data):
        loss = formula_loss(source.formula, source.variables, data.arrays)
        if source.variables is None:
            _refuse_near_misses(loss.variables, data, words.split())
        if not loss.rows:
            raise InputError(f"the formula uses none of its arrays: {data.listed}")
    loss.notes += data.notes
    return loss


def _refuse_near_misses(variables: Sequence[str], data: _Data, words: Sequence[str]) -> None:
    """Refuse a variable y if the data has an unused Y, since the user may have meant that."""
    unused = {}  # The unused names, by how they would roughly be written.
    for name, shape in data.shapes.items():
        if name in words:
            continue
        rough_name = _roughly(name)
        unused[rough_name] = name
        if len(shape) == 2:  # Its first column is NAME1, which a user might also call NAME0.
            unused[f"{rough_name}0"] = name
            unused[f"{rough_name}1"] = name
    for variable in variables:
        if meant := unused.get(_roughly(variable)):
            raise InputError(
                f"the formula's {variable} could be a variable, or the data's {meant}",
                hint=f"spell them alike, or list the variables in {parameter('variables')}",
            )


def _roughly(name: str) -> str:
    """The name without its case, its punctuation, and a unit such as (kg)."""
    without_unit = plain_name(_UNIT.sub("", name))
    return "".join(filter(str.isalnum, without_unit)).casefold()


def _load_network(source: LossSource, model: str, notify: Notify) -> Network:
    if source.formula is not None or source.variables is not None:
        raise InputError("--model takes the place of a formula and of --vars")
    sizes = layer_sizes(model)
    if source.data is None:
        raise InputError("--model needs --data, a file with the arrays x and y")
    data = _read_named(source.data, notify)
    arrays = data.arrays
    with error_context(source.data):
        inputs = [name for name in data.shapes if name != "y"] if data.is_table else []
        if inputs and "y" in arrays:
            if len(inputs) != sizes[0]:
                cause = f"the model has {sizes[0]} inputs, and the columns besides y are"
                raise InputError(f"{cause} {', '.join(inputs[:_MOST_NAMES_SHOWN])}")
            arrays["x"] = np.column_stack([arrays[name] for name in inputs])
        if "x" not in arrays or "y" not in arrays:
            needed = "a column y, and its inputs" if data.is_table else "the arrays x and y"
            raise InputError(f"--model needs {needed}; there are {data.listed}")
        x = checked("x", arrays["x"])
        y = checked("y", arrays["y"])
        network = Network(sizes, source.activation or "tanh", x, y, source.criterion or "squared")
    network.notes = (f"the inputs are {', '.join(inputs)}",) if len(inputs) > 1 else ()
    network.notes += data.notes
    return network


def hold_out(
    loss: Loss, source: LossSource, held_out: str, seed: int, notify: Notify
) -> tuple[Loss, Loss]:
    """The loss on the rows to train on, and the loss on those held out.

    `held_out` is the share of the rows to pick at random, or the address of other data.
    """
    if not loss.rows:
        raise InputError("--held-out needs --data")
    share = _as_number(held_out)
    if share is None:
        return loss, _on_other_data(loss, source, held_out, notify)
    held_count = round(share * loss.rows) if 0 < share < 1 else 0
    if not 0 < held_count < loss.rows:
        cause = f"--held-out {held_out} is no share that leaves some of the {loss.rows:,} rows"
        raise InputError(f"{cause} on each side")
    order = np.random.default_rng(seed).permutation(loss.rows)
    is_held = order < held_count
    return loss.on_rows(np.flatnonzero(~is_held)), loss.on_rows(np.flatnonzero(is_held))


def _as_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _on_other_data(loss: Loss, source: LossSource, address: str, notify: Notify) -> Loss:
    other = load_loss(replace(source, data=address), notify)
    if other.variables != loss.variables:  # An array that it lacks has become a variable.
        raise InputError("it lacks some of the data's arrays", where=address)
    columns = _notes_on_columns(loss)
    other_columns = _notes_on_columns(other)
    if columns and other_columns and columns != other_columns:
        raise InputError("its columns are not the data's, in order", where=address)
    return other


def _notes_on_columns(loss: Loss) -> list[str]:
    """The notes that say which columns are the inputs, in their order."""
    return [note for note in loss.notes if not note.startswith(_LEFT_OUT)]


def _read_named(
    address: str, notify: Notify, is_wanted: Callable[[str], bool] | None = None
) -> _Data:
    """Without `is_wanted`, it reads what a model needs: x and y, or every column of a table."""
    from precond_cli.formats.inputs import open_arrays  # A plain formula needs no file formats.

    data = _Data()
    with (
        open_arrays(address, min_dims=0, by_column=True, notify=notify) as stored,
        error_context(address),
    ):
        for array in stored:
            if array.name is None:
                hint = "give a table a header, or write np.savez('xy.npz', x=x, y=y)"
                raise InputError("the data need names", hint=hint)
            data.is_table = array.read_text is not None
            name = array.name if data.is_table else posixpath.basename(array.name)
            if name in data.arrays:
                if data.is_table:
                    raise InputError(f"several columns are called {name}")
                group, _, _ = array.label.rpartition("/")
                hint = f"choose a group, as in {group}"
                raise InputError(f"several arrays are called {name}", hint=hint)
            data.shapes[name] = array.shape
            is_for_model = data.is_table or name in ("x", "y")
            is_needed = is_for_model if is_wanted is None else is_wanted(name)
            if is_needed:
                data.arrays[name] = array.read()
            if array.left_out:
                data.notes = (_LEFT_OUT + array.left_out,)
    return data


def load_point(address: str, notify: Notify) -> FloatArray:
    """The one array at the address, flattened."""
    from precond_cli.formats.inputs import open_array

    with open_array(address, min_dims=0, notify=notify) as array, error_context(address):
        return checked("the point", array.read()).ravel()
