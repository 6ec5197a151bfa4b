"""A layer keeps the rows behind its `.grad`, and turns them into the direction of its step."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precond_cli.errors import InputError, error_context
from precond_cli.torch.agreement import multiple_between, rounding_of
from precond_cli.torch.common import working_dtype
from precond_cli.torch.delta import Direction, delta_over_lr
from precond_cli.torch.signals import Use, as_rows, listen

_NO_PASS = -1  # Autograd's number for the current backward pass, outside of one.


class Rows(NamedTuple):
    """Of one use. Each is (N · groups, columns), and X has its ones if the bias learns."""

    X: Tensor
    G: Tensor
    rounding: float  # Of the arithmetic that made this use's share of `.grad`.


class Layer:
    def __init__(self, name: str, module: Any) -> None:
        self.name = name
        self.was_heard = False  # Never, if its weight is used without a call of the module.
        self._module = module
        self._weight = module.weight
        self._bias = module.bias
        self._groups = getattr(module, "groups", 1)
        self._inputs = math.prod(module.weight.shape[1:])
        self._rows: dict[Use, Rows] = {}
        # By backward pass, until it adds to `.grad`. One of torch.autograd.grad never does.
        self._pending: dict[int, dict[Use, Rows]] = {}
        self._forward_hook = listen(module, self)
        self._weight_hook: Any = None

    def close(self) -> None:
        self._forward_hook.remove()
        if self._weight_hook is not None:
            self._weight_hook.remove()
        self.forget()

    def forget(self) -> None:
        self._rows = {}
        self._pending = {}

    def input_to_keep(self, x: Tensor, dtype: torch.dtype) -> Tensor | None:
        if not self._weight.requires_grad or self._module.weight is not self._weight:
            return None
        if self._weight_hook is None:  # Not sooner, since a frozen weight takes no hook.
            self._weight_hook = self._weight.register_post_accumulate_grad_hook(self._accept)
        if _current_pass() == _NO_PASS:
            self._pending = {}
        if self._weight.grad is None:
            self._rows = {}
        return x.to(dtype)

    def hear(self, use: Use, x: Tensor, gradient: Tensor) -> None:
        if self._rows and self._is_zeroed():
            self._rows = {}
        rounding = rounding_of(self._weight, gradient.dtype)
        dtype = working_dtype(self._weight)
        X, G = as_rows(self._module, x.to(dtype), gradient.to(dtype))
        X = X.reshape(-1, self._inputs)
        G = G.reshape(len(X), -1)
        # Copies, since the caller may fill the same tensors with the next batch.
        X = torch.constant_pad_nd(X, (0, 1), 1) if self._bias_learns() else X.clone()
        G = G.clone()
        self._pending.setdefault(_current_pass(), {})[use] = Rows(X, G, rounding)

    def _accept(self, weight: Tensor) -> None:
        for use, rows in self._pending.pop(_current_pass(), {}).items():
            if use in self._rows:  # A second loss has gone through the same graph.
                rows.G.add_(self._rows[use].G)
            self._rows[use] = rows
            self.was_heard = True

    def _bias_learns(self) -> bool:
        return self._bias is not None and self._bias.requires_grad

    def _is_zeroed(self) -> bool:
        gradients = [p.grad for p in (self._weight, self._bias) if p is not None]
        return not any(gradient is not None and gradient.any() for gradient in gradients)

    def directions(self, group: dict[str, Any]) -> dict[Tensor, Direction]:
        """For the weight and the bias. There are none where their gradients are zero."""
        if self._weight.grad is None:
            return {}
        if not (self._weight.is_cpu or self._weight.is_cuda):
            raise self._refusal(f"it is on {self._weight.device}, and not on the CPU or CUDA")
        if not self._rows:
            if self.was_heard and not self._is_zeroed():
                raise self._refusal("it has a .grad, but no backward pass went through it")
            return {}
        X, G = self._stacks()
        has_ones = X.shape[2] > self._inputs
        multiple = self._multiple_in_grad(X, G, has_ones=has_ones)
        if multiple == 0:
            return {}
        if multiple != 1:
            G = G * multiple
        with error_context(self.name):
            delta = delta_over_lr(
                X, G, alpha=group["alpha"], lr=float(group["lr"]), max_change=group["max_change"]
            )
        of_weight = delta.values[:, : self._inputs].reshape(self._weight.shape)
        directions = {self._weight: Direction(of_weight, delta.multiple)}
        if has_ones:
            directions[self._bias] = Direction(delta.values[:, -1], delta.multiple)
        return directions

    def _stacks(self) -> tuple[Tensor, Tensor]:
        """X and G, each of shape (groups, N, columns)."""
        uses = list(self._rows.values())
        if len({(rows.X.shape[1], rows.X.device) for rows in uses}) > 1:
            raise self._refusal("it was moved or its bias was frozen between backward passes")
        X = self._by_group([rows.X for rows in uses])
        G = self._by_group([rows.G for rows in uses])
        return X, G

    def _by_group(self, parts: list[Tensor]) -> Tensor:
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        joined = joined.to(self._weight.device, working_dtype(self._weight))
        return joined.reshape(-1, self._groups, joined.shape[1]).transpose(0, 1)

    def _multiple_in_grad(self, X: Tensor, G: Tensor, *, has_ones: bool) -> float:
        """By how much `.grad` has been scaled: by clipping, for a scaled loss, or to zero."""
        gradient = self._weight.grad.flatten(1)
        if has_ones:
            if self._bias.grad is None:
                raise self._refusal("its weight has a .grad, and its bias has none")
            gradient = torch.cat([gradient, self._bias.grad[:, None]], dim=1)
        rounding = max(rows.rounding for rows in self._rows.values())
        with error_context(self.name):
            multiple = multiple_between(gradient, X, G, rounding=rounding, uses=len(self._rows))
        if multiple is None:
            raise self._refusal(
                "its .grad is no multiple of what its inputs and output gradients give, as after"
                " a penalty in the loss, another use of the weight, a mask or clipping by value"
            )
        return multiple

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"{cause}; NaturalGradient has no such limit", where=self.name)


def _current_pass() -> int:
    return int(torch._C._current_graph_task_id())
