"""A loss from a formula or a model, and the files that hold its data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from precond_cli.errors import InputError, Notify, error_context
from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.formula.tokens import tokenize
from precond_cli.landscape.losses.loss import Loss, checked, formula_loss
from precond_cli.landscape.losses.network import Network, layer_sizes


@dataclass(frozen=True)
class LossSource:
    formula: str | None = None
    variables: Sequence[str] | None = None
    data: str | None = None  # An address: FILE, or FILE:GROUP.
    model: str | None = None  # Layer sizes, as in 2-8-1.
    activation: str | None = None
    criterion: str | None = None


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
    arrays, names, _ = _read_named(source.data, words.__contains__, notify)
    with error_context(source.data):
        loss = formula_loss(source.formula, source.variables, arrays)
        if not loss.rows:
            raise InputError(f"the formula uses none of its arrays: {', '.join(names[:12])}")
    return loss


def _load_network(source: LossSource, model: str, notify: Notify) -> Network:
    if source.formula is not None or source.variables is not None:
        raise InputError("--model takes the place of a formula and of --vars")
    sizes = layer_sizes(model)
    if source.data is None:
        raise InputError("--model needs --data, a file with the arrays x and y")
    arrays, names, is_table = _read_named(source.data, None, notify)
    with error_context(source.data):
        inputs = [name for name in names if name != "y"] if is_table else []
        if inputs and "y" in arrays:
            if len(inputs) != sizes[0]:
                cause = f"the model has {sizes[0]} inputs, and the columns besides y are"
                raise InputError(f"{cause} {', '.join(inputs[:12])}")
            arrays["x"] = np.column_stack([arrays[name] for name in inputs])
        if not {"x", "y"} <= arrays.keys():
            needed = "a column y, and its inputs" if is_table else "the arrays x and y"
            raise InputError(f"--model needs {needed}; there are {', '.join(names[:12])}")
        x, y = (checked(name, arrays[name]) for name in ("x", "y"))
        network = Network(sizes, source.activation or "tanh", x, y, source.criterion or "squared")
    network.notes = (f"the inputs are {', '.join(inputs)}",) if inputs[1:] else ()
    return network


def hold_out(
    loss: Loss, source: LossSource, held_out: str, seed: int, notify: Notify
) -> tuple[Loss, Loss]:
    """The losses on the rows to train on, and on the others: a file's, or a random share."""
    if not loss.rows:
        raise InputError("--held-out needs --data")
    try:
        share = float(held_out)
    except ValueError:
        other = load_loss(replace(source, data=held_out), notify)
        if other.variables != loss.variables:
            raise InputError("it lacks some of the data's arrays", where=held_out) from None
        if other.notes and loss.notes and other.notes != loss.notes:
            raise InputError("its columns are not the data's, in order", where=held_out) from None
        return loss, other
    if not (0 < share < 1 and 0 < round(share * loss.rows) < loss.rows):
        cause = f"--held-out {held_out} is no share that leaves some of the {loss.rows:,} rows"
        raise InputError(f"{cause} on each side")
    order = np.random.default_rng(seed).permutation(loss.rows)
    is_held = order < round(share * loss.rows)
    return loss.on_rows(np.flatnonzero(~is_held)), loss.on_rows(np.flatnonzero(is_held))


def _read_named(
    address: str, wanted: Callable[[str], bool] | None, notify: Notify
) -> tuple[dict[str, Array], list[str], bool]:
    """The wanted arrays by the last part of their names, the names of all, and whether of a table.

    A model wants x and y, or every column.
    """
    from precond_cli.formats.inputs import open_arrays  # A plain formula needs no file formats.

    arrays, names = {}, []
    with (
        open_arrays(address, min_dims=0, by_column=True, notify=notify) as stored,
        error_context(address),
    ):
        for array in stored:
            if array.name is None:
                hint = "give a table a header, or write np.savez('xy.npz', x=x, y=y)"
                raise InputError("the data need names", hint=hint)
            names.append(name := array.name.rpartition("/")[2])
            if name in arrays:
                hint = f"choose a group, as in {array.label.rpartition('/')[0]}"
                raise InputError(f"several arrays are called {name}", hint=hint)
            if wanted(name) if wanted else array.read_text or name in ("x", "y"):
                arrays[name] = array.read()
    return arrays, names, bool(array.read_text)


def load_point(address: str, notify: Notify) -> Array:
    """The one array at the address, flattened."""
    from precond_cli.formats.inputs import open_array

    with open_array(address, min_dims=0, notify=notify) as array, error_context(address):
        return checked("the point", array.read()).ravel()
