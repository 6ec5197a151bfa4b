"""Catching a layer's input and its output's gradient, and laying both out as rows."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from precond_cli.errors import InputError

_KINDS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_COMPUTING_METHODS = "forward", "_conv_forward"
_use_counter = itertools.count()


class Use(NamedTuple):
    """One call of a layer. Uses sort in the order of the forward pass."""

    node: int  # Autograd's number for the call, or for the checkpoint that recomputes it.
    number: int


class Listener(Protocol):
    name: str

    def input_to_keep(self, x: Tensor, dtype: torch.dtype) -> Tensor | None:
        """In the forward pass: `x` in the type that the layer used, or None to skip this use."""

    def hear(self, use: Use, x: Tensor, gradient: Tensor) -> None:
        """In each backward pass through the use. Both tensors may be overwritten afterwards."""


Attach = Callable[[Listener, Tensor, Tensor], Tensor | None]


def is_standard_layer(module: nn.Module) -> bool:
    """A linear layer or a convolution. A subclass that computes otherwise is neither."""
    for kind in _KINDS:
        if isinstance(module, kind):
            return all(
                getattr(type(module), method, None) is getattr(kind, method, None)
                for method in _COMPUTING_METHODS
            )
    return False


def named_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Every module. The model itself is called "layer"."""
    for name, module in model.named_modules():
        yield name or "layer", module


def listen(layer: nn.Module, listener: Listener) -> RemovableHandle:
    return layer.register_forward_hook(_Tap(listener), prepend=True, with_kwargs=True)


class _Tap:
    """The forward hook."""

    def __init__(self, listener: Listener | None = None) -> None:
        self._listener = listener

    def __reduce__(self) -> tuple[Any, ...]:
        return _Tap, ()  # A copy of the model, as for an average of its weights, is not heard.

    def __call__(self, layer: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor | None:
        if self._listener is None or not output.requires_grad:
            return None
        x = args[0] if args else next(iter(kwargs.values()))
        if not torch.compiler.is_compiling():
            return _attach(self._listener, x, output)
        if _compiles_one_graph():
            return None  # The layer goes unheard, which the listener's owner reports.
        uncompiled: Callable[[Attach], Attach] = torch.compiler.disable
        return uncompiled(_attach)(self._listener, x, output)


def _compiles_one_graph() -> bool:
    """Whether `torch.compile` has `fullgraph=True`, and so cannot stop for a listener."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)


# This is `torch.compiler.assume_constant_result`, without its seconds of imports.
_compiles_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _attach(listener: Listener, x: Tensor, output: Tensor) -> Tensor | None:
    has_rows = x.layout == torch.strided and not x.is_nested and x.numel() > 0
    if not has_rows or torch._C._are_functorch_transforms_active():
        return None
    kept = listener.input_to_keep(x.detach(), output.dtype)
    if kept is None:
        return None
    node: Any = torch._C._current_autograd_node() or output.grad_fn
    use = Use(node._sequence_nr(), next(_use_counter))
    overhear: Callable[..., Tensor] = _Overhear.apply
    return overhear(output, kept, listener, use)


class _Overhear(torch.autograd.Function):
    """The identity, as a node of the graph right after the layer.

    So it gets the gradient after any hooks on the output, and autograd itself frees, offloads or
    recomputes the input.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, listener: Listener, use: Use) -> Tensor:
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        ctx.listener, ctx.use = listener, use
        return output.detach()  # Unlike a view, this may be changed by an in-place activation.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is not None:
            ctx.listener.hear(ctx.use, _saved_input(ctx), gradient.detach())
        return gradient, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *others: Any) -> Tensor:
        return tangent


def _saved_input(ctx: Any) -> Tensor:
    try:
        x: Tensor = ctx.saved_tensors[0]
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        cause = "its input was changed in place after its use"
        raise InputError(cause, where=ctx.listener.name) from error
    return x


def as_rows(layer: Any, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """With the features last. A convolution's row is a patch, in the order of its weights."""
    if not isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return x, gradient
    axes = len(layer.kernel_size)
    if x.ndim == axes + 1:  # It has no batch axis.
        x, gradient = x[None], gradient[None]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = nn.functional.pad(x, layer._reversed_padding_repeated_twice, mode)
    windows = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(windows, start=2):
        span = dilation * (size - 1) + 1
        x = x.unfold(axis, span, stride)[..., ::dilation]
    patches = x.movedim(1, axes + 1).flatten(axes + 1)
    return patches, gradient.movedim(1, -1)
