"""A layer's inputs and output gradients, as rows: catching them, and writing them to a file."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from precond_cli.errors import InputError
from precond_cli.formats.outputs import CONTAINERS, Target, open_output, output_format
from precond_cli.formats.result_file import RECORDED_BY, WITHOUT_BIAS
from precond_cli.formats.storage.atomic import Drafts
from precond_cli.formats.storage.targets import check_target

Listener = Callable[[Tensor, Tensor], None]  # Hears of a layer's input and its output's gradient.
_KINDS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


def layers_of(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The linear layers and convolutions. A subclass that computes otherwise is neither."""
    for name, module in model.named_modules():
        kind = next((kind for kind in _KINDS if isinstance(module, kind)), None)
        methods = "forward", "_conv_forward"
        if kind and all(getattr(type(module), m, None) is getattr(kind, m, None) for m in methods):
            yield name or "layer", module


def listen(layer: nn.Module, listener: Listener, *, always: bool = False) -> RemovableHandle:
    """With `always`, also to a frozen layer, at the price of a copy of its input."""
    return layer.register_forward_hook(_Tap(listener, always), prepend=True, with_kwargs=True)


class _Tap:
    def __init__(self, listener: Listener | None = None, always: bool = False) -> None:
        self._listener, self._always = listener, always

    def __reduce__(self) -> tuple[Any, ...]:
        return _Tap, ()  # A copy of the model, as for an average of its weights, is not heard.

    def __call__(self, layer: Any, args: Any, kwargs: Any, output: Any) -> None:
        if not (self._listener and output.requires_grad):
            return
        x = args[0] if args else kwargs["input"]
        if self._always or x.dtype != output.dtype:  # As autocast gave it to the layer.
            x = x.detach().to(output.dtype, copy=True)
        # A view would lose its hook to an in-place activation.
        source = output if output._base is None else output._base
        source.register_hook(partial(self._hear, layer, x, _version_of(x), output.shape))

    def _hear(self, layer: Any, x: Tensor, version: int, shape: Any, gradient: Any) -> None:
        if not self._listener or gradient is None or not x.numel():
            return
        if _version_of(x) != version and layer.weight.requires_grad:
            raise InputError(f"the input of {layer} was changed in place after its use")
        self._listener(x, gradient if gradient.shape == shape else gradient.reshape(shape))


def _version_of(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def as_rows(layer: Any, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """With the features last. A convolution's row is a patch, in the order of its weights."""
    if isinstance(layer, nn.Linear):
        return x, gradient
    axes = len(layer.kernel_size)
    if x.ndim == axes + 1:
        x, gradient = x[None], gradient[None]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = nn.functional.pad(x, layer._reversed_padding_repeated_twice, mode)
    windows = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(windows, 2):
        x = x.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return x.movedim(1, axes + 1).flatten(axes + 1), gradient.movedim(1, -1)


@contextmanager
def record(
    model: nn.Module, path: str | os.PathLike[str], *, layers: str = "*", force: bool = False
) -> Iterator[dict[str, Any]]:
    """Write LAYER.input and LAYER.grad to a .h5 or .npz file, for the backward passes within.

    `layers` is a glob. What is put into the dict, such as a mask or tokens, is written too.
    """
    target = Target(path := os.fspath(path), output_format(path, None))
    if target.format not in CONTAINERS:
        raise InputError("a dump must end in .h5, .hdf5 or .npz", where=path)
    check_target(path, force=force, inputs=())
    chosen = {name: layer for name, layer in layers_of(model) if fnmatchcase(name, layers)}
    heard: dict[str, list[list[Tensor]]] = {name: [] for name in chosen}

    def keep(name: str, *signals: Tensor) -> None:
        heard[name].append(
            [t.detach().to("cpu", copy=True) for t in as_rows(chosen[name], *signals)]
        )

    extras: dict[str, Any] = {}
    with ExitStack() as hooks:
        for name, layer in chosen.items():
            hooks.callback(listen(layer, partial(keep, name), always=True).remove)
        yield extras
    if not any(heard.values()):
        hint = "call backward() within the block, on a model with Linear or Conv layers"
        raise InputError(f"no layer that matches {layers} got a gradient", where=path, hint=hint)
    without_bias = []
    with Drafts(force=force) as drafts, open_output(target, drafts) as output:

        def put(name: str, values: Any) -> None:
            group, _, field = name.rpartition("/")
            output.put(group, field, _storable(values))

        for name, layer in chosen.items():
            groups = getattr(layer, "groups", 1)
            names = [f"{name}.group{k}" for k in range(groups)] if groups > 1 else [name]
            without_bias += [f"{each}.input" for each in names if not _has_bias(layer)]
            for side, kind in enumerate(("input", "grad") if heard[name] else ()):
                parts = _joined([use[side] for use in heard[name]]).chunk(groups, dim=-1)
                for each, part in zip(names, parts, strict=True):
                    put(f"{each}.{kind}", part)
        for name, values in extras.items():
            put(name, values)
        output.record_settings({RECORDED_BY: "torch", WITHOUT_BIAS: "\n".join(without_bias)})


def _has_bias(layer: Any) -> bool:
    """As in training, a frozen bias beside a weight that learns is none."""
    return layer.bias is not None and (layer.bias.requires_grad or not layer.weight.requires_grad)


def _joined(uses: list[Tensor]) -> Tensor:
    """Along the batch, or as plain rows if their other axes differ."""
    if uses[0].ndim > 1 and len({use.shape[1:] for use in uses}) == 1:
        return torch.cat(uses)
    return torch.cat([use.reshape(-1, use.shape[-1]) for use in uses])


def _storable(values: Any) -> Any:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    values = np.asarray(values)
    return np.char.encode(values, "utf-8") if values.dtype.kind == "U" else values
