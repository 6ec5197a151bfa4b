"""`record`: a dump of each layer's inputs and output gradients."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from precond_cli.errors import InputError
from precond_cli.formats.outputs import CONTAINERS, Target, open_output, output_format
from precond_cli.formats.result_file import RECORDED_BY, STAMP, WITHOUT_BIAS, Names
from precond_cli.formats.storage.atomic import Drafts
from precond_cli.formats.storage.targets import check_target
from precond_cli.torch.common import describe_matrices, warn_of_skipped
from precond_cli.torch.signals import Use, as_rows, is_standard_layer, listen, named_layers

_CALLER = 4  # The frames from a helper of `record`, through contextlib, to the user's `with`.


@contextmanager
def record(
    model: nn.Module, path: str | os.PathLike[str], *, layers: str = "*", force: bool = False
) -> Iterator[dict[str, Any]]:
    """Write LAYER.input and LAYER.grad to a .h5 or .npz file, for the backward passes within.

    `layers` is a name or a glob. What is put into the dict, such as a mask, is written too.
    """
    path = os.fspath(path)
    target = Target(path, output_format(path, None))
    if target.format not in CONTAINERS:
        raise InputError("a dump must end in .h5, .hdf5 or .npz", where=path)
    if not isinstance(model, nn.Module):
        raise InputError("record takes the model itself")
    check_target(path, force=force, inputs=())
    chosen = _chosen_layers(model, layers)
    tracks = [_Track(name, module) for name, module in chosen.items() if _is_recordable(module)]
    extras: dict[str, Any] = {}
    with ExitStack() as hooks:
        for track in tracks:
            hooks.enter_context(listen(track.module, track))
        yield extras
    heard = [track for track in tracks if track.inputs]
    if not heard:
        raise InputError(
            f"no layer that matches {layers} got a gradient; call backward() within the block,"
            " on an uncompiled model with Linear or Conv layers",
            where=path,
        )
    faults = _write(target, heard, extras, force=force)
    # Only now, in case warnings are errors.
    _warn_of_extras(path, faults)
    _warn_of_missing_matrices(path, chosen, heard)


def _chosen_layers(model: nn.Module, pattern: str) -> dict[str, Any]:
    """A name that exists wins over its reading as a glob."""
    by_name = dict(named_layers(model))
    if pattern in by_name:
        return {pattern: by_name[pattern]}
    return {name: module for name, module in by_name.items() if fnmatchcase(name, pattern)}


def _is_recordable(module: nn.Module) -> bool:
    """Hugging Face's Conv1D, as in GPT-2, is a linear layer whose weight is transposed."""
    kind = type(module)
    is_conv1d = kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    return is_conv1d or is_standard_layer(module)


class _Track:
    """What one layer has heard, on the host."""

    def __init__(self, name: str, module: Any) -> None:
        self.name = name
        self.module = module
        self.inputs: dict[Use, Tensor] = {}
        self.gradients: dict[Use, Tensor] = {}

    def input_to_keep(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype, copy=True)  # The input of a frozen layer may well be overwritten.

    def hear(self, use: Use, x: Tensor, gradient: Tensor) -> None:
        X, G = map(_host_copy, as_rows(self.module, x, gradient))
        if use in self.gradients:  # A second loss has gone through the same graph.
            G += self.gradients[use]
        self.inputs[use] = X
        self.gradients[use] = G

    @property
    def group_names(self) -> list[str]:
        groups = getattr(self.module, "groups", 1)
        return [self.name] if groups == 1 else [f"{self.name}.group{k}" for k in range(groups)]

    @property
    def has_bias(self) -> bool:
        """As in training, a frozen bias beside a weight that learns is none."""
        bias, weight = self.module.bias, self.module.weight
        return bias is not None and (bias.requires_grad or not weight.requires_grad)

    def arrays(self) -> Iterator[tuple[str, NDArray[Any]]]:
        names = self.group_names
        for kind, by_use in (("input", self.inputs), ("grad", self.gradients)):
            joined = _joined([by_use[use] for use in sorted(by_use)])
            for name, part in zip(names, joined.chunk(len(names), dim=-1), strict=True):
                yield f"{name}.{kind}", part.numpy()


def _host_copy(tensor: Tensor) -> Tensor:
    """In a type that NumPy has."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True)


def _joined(uses: list[Tensor]) -> Tensor:
    """Along the batch, or as plain rows if their other axes differ."""
    if uses[0].ndim > 1 and len({use.shape[1:] for use in uses}) == 1:
        return torch.cat(uses)
    return torch.cat([use.reshape(-1, use.shape[-1]) for use in uses])


def _write(
    target: Target, tracks: list[_Track], extras: dict[str, Any], *, force: bool
) -> list[str]:
    """Returns what is wrong with each extra that had to be left out."""
    without_bias = [
        f"{name}.input" for track in tracks if not track.has_bias for name in track.group_names
    ]
    settings = {RECORDED_BY: "torch", WITHOUT_BIAS: "\n".join(without_bias)}
    taken = Names(target.path)
    for name in (*STAMP, *settings):  # An .npz file keeps them beside its arrays.
        taken.claim(None, name)
    faults = []
    with Drafts(force=force) as drafts, open_output(target, drafts) as output:
        for track in tracks:
            for name, values in track.arrays():
                group, _, field = name.rpartition("/")
                taken.claim(group, field)
                output.put(group, field, values)
        for name, extra in extras.items():
            try:
                values = _storable(extra)
                group, field = _claim_extra(name, taken)
            except (ValueError, TypeError, RuntimeError, OverflowError) as error:
                faults.append(f"{name!r} ({error})")
            else:
                output.put(group, field, values)
        output.record_settings(settings)
    return faults


def _claim_extra(name: Any, taken: Names) -> tuple[str, str]:
    if not isinstance(name, str) or not name.isprintable() or "\\" in name:
        raise ValueError("its name must be plain text")
    group, _, field = name.rpartition("/")
    if field in ("", ".", ".."):
        raise ValueError("its name must not be a folder's")
    try:
        taken.claim(group, field)
    except InputError:
        raise ValueError("its name is taken") from None
    return group, field


def _storable(extra: Any) -> NDArray[Any]:
    if isinstance(extra, Tensor):
        extra = _host_copy(extra).numpy()
    try:
        values = np.asarray(extra)
    except ValueError:
        raise ValueError("its rows differ in length; pad them") from None
    if values.dtype.kind == "U":
        return np.char.encode(values, "utf-8")
    if values.dtype.kind not in "biufcS":
        raise ValueError("it is no array of numbers or of text")
    return values


def _warn_of_extras(path: str, faults: list[str]) -> None:
    if faults:
        text = f"{path} holds all but the extras that cannot be stored: {', '.join(faults)}"
        warn_of_skipped(text, stacklevel=_CALLER)


def _warn_of_missing_matrices(path: str, chosen: dict[str, Any], heard: list[_Track]) -> None:
    matrices = {
        f"{name}.{field}": parameter
        for name, module in chosen.items()
        for field, parameter in module.named_parameters(recurse=False)
        if parameter.ndim > 1
    }
    recorded = {parameter for track in heard for parameter in track.module.parameters()}
    unused = {
        parameter
        for module in filter(_is_recordable, chosen.values())
        for parameter in module.parameters()
        if parameter.grad is None
    }
    missing = {name: p for name, p in matrices.items() if p not in recorded and p not in unused}
    if missing:
        what = describe_matrices(missing, matrices.values())
        text = f"{path} lacks {what}, since only calls of Linear and Conv layers are recorded"
        warn_of_skipped(text, stacklevel=_CALLER)
