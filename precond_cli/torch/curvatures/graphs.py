"""What a loss's autograd graph shows of the second derivatives that will come from it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from precond_cli.errors import InputError, PrecondError

_NOT_TWICE = "PyTorch cannot differentiate the loss twice"


def nodes_of(value: Tensor) -> set[Any]:
    found: set[Any] = set()
    pending = [value.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += [child for child, _ in getattr(node, "next_functions", ())]
    return found


def roundoff_of(nodes: set[Any], parameters: Sequence[Tensor]) -> float:
    """Of the coarsest type on the way from the parameters to the loss."""
    types = {parameter.dtype for parameter in parameters}
    types.update(result.dtype for node in nodes for result in node._input_metadata)
    inexact = [dtype for dtype in types if dtype.is_floating_point]
    coarsest = max(inexact, key=lambda dtype: torch.finfo(dtype).eps)
    if coarsest not in (torch.float32, torch.float64):
        raise InputError(
            f"the loss is computed in {coarsest}, whose rounding would hide the curvature",
            hint="pass a copy made with copy.deepcopy(model).float(), and leave out autocast",
        )
    return float(torch.finfo(coarsest).eps) / 2


def watch_custom_functions(nodes: set[Any]) -> None:
    """Autograd would quietly take the second derivative of a hand-written backward for zero."""
    for node in nodes:
        name = node.name()
        if name == "CheckpointFunctionBackward":
            cause = f"{_NOT_TWICE}: it has a reentrant checkpoint"
            raise InputError(cause, hint="give checkpoint use_reentrant=False")
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            is_curved = any(t is not None and t.requires_grad for t in node.saved_tensors)
            node.register_hook(partial(_require_graph, name, is_curved))


def _require_graph(
    name: str, is_curved: bool, results: Sequence[Tensor | None], given: Sequence[Tensor | None]
) -> None:
    should_vary = is_curved or any(t is not None and t.requires_grad for t in given)
    made = [result for result in results if result is not None]
    varying = [t for t in made if t.grad_fn and not t.grad_fn.name().endswith("::Error")]
    if should_vary and made and not varying:
        hint = "write that function with PyTorch's own operations"
        raise InputError(f"{_NOT_TWICE}: {name} has no derivative", hint=hint)


@contextmanager
def differentiating() -> Iterator[None]:
    try:
        yield
    except (torch.cuda.OutOfMemoryError, PrecondError):
        raise
    except RuntimeError as error:
        first_sentence = str(error).partition("\n")[0].partition(". ")[0]
        is_spent = "a second time" in first_sentence
        hint = "compute the loss anew in the function, without backward()" if is_spent else None
        raise InputError(f"{_NOT_TWICE}: {first_sentence}", hint=hint) from error
