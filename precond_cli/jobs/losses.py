"""A loss from a formula or a model, and the files that hold its data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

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


def load_loss(source: LossSource, notify: Notify) -> Loss:
    if source.model is not None:
        return _load_network(source, source.model, notify)
    if source.formula is None:
        raise InputError("a formula is needed", hint='give one, such as "x^2 - y^2", or --model')
    if source.activation:
        raise InputError("--activation applies only to --model")
    if source.data is None:
        return formula_loss(source.formula, source.variables, {})
    words = " ".join(token.text for token in tokenize(source.formula))
    arrays, names = _read_named(source.data, words.__contains__, notify)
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
    arrays, names = _read_named(source.data, ("x", "y").__contains__, notify)
    with error_context(source.data):
        if len(arrays) < 2:
            raise InputError(f"--model needs the arrays x and y; there are {', '.join(names[:12])}")
        x, y = (checked(name, arrays[name]) for name in ("x", "y"))
        return Network(sizes, source.activation or "tanh", x, y)


def _read_named(
    address: str, wanted: Callable[[str], bool], notify: Notify
) -> tuple[dict[str, Array], list[str]]:
    """The wanted arrays by the last part of their names, and the names of all."""
    from precond_cli.formats.inputs import open_arrays  # A plain formula needs no file formats.

    arrays, names = {}, []
    with open_arrays(address, min_dims=0, notify=notify) as stored, error_context(address):
        for array in stored:
            if array.name is None:
                raise InputError("the data need names", hint="np.savez('xy.npz', x=x, y=y)")
            names.append(name := array.name.rpartition("/")[2])
            if name in arrays:
                hint = f"choose a group, as in {array.label.rpartition('/')[0]}"
                raise InputError(f"several arrays are called {name}", hint=hint)
            if wanted(name):
                arrays[name] = array.read()
    return arrays, names


def load_point(address: str, notify: Notify) -> Array:
    """The one array at the address, flattened."""
    from precond_cli.formats.inputs import open_array

    with open_array(address, min_dims=0, notify=notify) as array, error_context(address):
        return checked("the point", array.read()).ravel()
