"""A layer keeps the rows behind its `.grad`, and turns them into the direction of its step.

`.grad` stays autograd's own. Comparing it with the rows along one random direction shows whatever
else has happened to it: zeroing, scaling, or another use of the weights.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from precond_cli.backends.base import Array, Backend
from precond_cli.backends.host import cpu_for
from precond_cli.backends.threads import blas_threads
from precond_cli.devices.opening import open_gpu
from precond_cli.errors import InputError, error_context
from precond_cli.fisher.method import Method
from precond_cli.fisher.stack import Stack
from precond_cli.fisher.update import Summed, at_once, with_checks
from precond_cli.torch.signals import as_rows, listen

Directions = dict[Tensor, tuple[Tensor, float]]  # By parameter: a tensor, and its multiple.
_THREADED_VALUES = 1 << 17  # A smaller layer takes one thread, and setting the limit takes time.
_ROUNDINGS = 32


class Layer:
    def __init__(self, name: str, module: Any) -> None:
        self._name, self._module = name, module
        self._weight, self._bias = module.weight, module.bias
        self._groups = getattr(module, "groups", 1)
        self._inputs = math.prod(module.weight.shape[1:])
        self._is_matrix = module.weight.ndim == 2
        self.hooks = [listen(module, self._hear)]
        self.rows: list[tuple[Tensor, Tensor]] = []  # Of X, with its ones, and of G.
        self._heard: list[tuple[Tensor, Tensor]] = []  # In the backward pass that is under way.
        self._pass, self._has_bias = -1, False
        self._home: object = None
        self._last: Any = None  # `_along`, as autograd left it.

    def _settle(self) -> None:
        """On first use, and whenever the model has moved or changed its type."""
        weight = self._weight
        if not self.hooks[1:]:  # Not sooner, since a frozen weight takes no hook.
            self.hooks.append(weight.register_hook(self._begin_pass))
            self.hooks.append(weight.register_post_accumulate_grad_hook(self._accept))
        if not (weight.is_cpu or weight.is_cuda):
            raise InputError(f"it is on {weight.device}, not the CPU or CUDA", where=self._name)
        self._backend: Backend = (
            open_gpu(weight.get_device()) if weight.is_cuda else cpu_for(math.inf)
        )
        self._dtype = torch.promote_types(weight.dtype, torch.float32)
        self._tolerance = min(_ROUNDINGS * torch.finfo(weight.dtype).eps, 0.02)
        values = np.append(np.random.default_rng(0).normal(size=self._inputs), 1)  # 1 for the bias.
        direction = torch.from_numpy(values).to(weight.device, self._dtype)
        self._of_weights = direction[:-1]
        with self._backend.active():
            self._direction = self._array(direction)
        self._home, self.rows = (weight.device, weight.dtype), []

    def _plain(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach() if tensor.requires_grad else tensor
        return tensor if tensor.dtype == self._dtype else tensor.to(self._dtype)

    def _array(self, tensor: Tensor) -> Array:
        return tensor.numpy() if self._backend.is_host else self._backend.to_device(tensor)

    def _begin_pass(self, gradient: Tensor | None = None) -> None:
        """Before a backward pass adds to `.grad`, whether or not it goes through the layer.

        One of torch.autograd.grad adds nothing, so its rows are never accepted.
        """
        if (current := torch._C._current_graph_task_id()) != self._pass:
            self._pass, self._heard = current, []
            self._follow_changes()
            if not self.rows:
                self._has_bias = self._bias is not None and self._bias.requires_grad

    def _hear(self, x: Tensor, gradient: Tensor) -> None:
        if not (weight := self._weight).requires_grad:
            return
        if self._home != (weight.device, weight.dtype):
            self._settle()
        self._begin_pass()
        X, G = self._plain(x), self._plain(gradient)
        if not self._is_matrix:
            X, G = as_rows(self._module, X, G)
        if X.ndim != 2 or self._groups > 1:
            X, G = X.reshape(-1, self._inputs), G.reshape(-1, G.shape[-1] // self._groups)
        # Either way a copy, since the caller may fill the same tensor with the next batch.
        X = torch.constant_pad_nd(X, (0, 1), 1) if self._has_bias else X.clone()
        self._heard.append((X, G))

    def _accept(self, weight: Tensor) -> None:
        self.rows, self._heard = self.rows + self._heard, []
        self._last = self._along() if self.rows else None

    def _along(self) -> Tensor:
        grad = self._plain(self._weight.grad)
        return torch.mv(grad if self._is_matrix else grad.flatten(1), self._of_weights)

    def _follow_changes(self) -> None:
        """Scale G as `.grad` has been scaled: by clipping, for a scaled loss, or to zero."""
        if not self.rows or self._weight.grad is None:
            self.rows = []
            return
        now, last = self._along().double(), self._last.double()
        if torch.equal(now, last):
            return
        scale = float(now @ last / (last @ last)) if now.any() else 0.0
        if scale and now.isfinite().all() and not _agree(now, last * scale, self._tolerance):
            raise InputError(
                "its .grad was changed after backward(), and not just scaled",
                where=self._name,
                hint="clip by norm, not by value, or rely on max_change",
            )
        self.rows, self._last = [(X, G * scale) for X, G in self.rows if scale], now

    def directions(self, group: dict[str, Any]) -> Directions:
        """There are none without rows, as where only another module has used the weight."""
        weight, bias = self._weight, self._bias
        if not self.rows or weight.grad is None:
            return {}
        bias = bias if self._has_bias and bias.grad is not None else None
        with self._backend.active():
            if not (is_explained := self._explains(*(stacks := self._stacks()), bias)):
                self._follow_changes()
                if not self.rows:
                    return {}
                is_explained = self._explains(*(stacks := self._stacks()), bias)
            delta, multiple = self._delta(*stacks, group)
            if not is_explained:  # The rest, such as a penalty's share, gets plain SGD.
                plain = (stacks[1].mT @ stacks[0]).reshape(delta.shape)
                delta, multiple = delta * multiple - plain, 1.0
            to_tensor = torch.from_numpy if self._backend.is_host else from_dlpack
            of_weight = to_tensor(delta[:, : self._inputs])
            parts = {weight: of_weight if self._is_matrix else of_weight.reshape(weight.shape)}
            if bias is not None:
                parts[bias] = to_tensor(delta[:, -1])
        return {p: (part if is_explained else part + p.grad, multiple) for p, part in parts.items()}

    def _stacks(self) -> tuple[Array, Array]:
        """X and G, each of shape (groups, N, columns)."""
        sides = map(torch.cat, zip(*self.rows, strict=True)) if self.rows[1:] else self.rows[0]
        X, G = map(self._array, sides)
        if self._groups == 1:
            return X[None], G[None]
        X, G = (R.reshape(-1, self._groups, R.shape[1]).transpose(1, 0, 2) for R in (X, G))
        return X, G

    def _explains(self, X: Array, G: Array, bias: Any) -> bool:
        """Whether `.grad` is GᵀX, as far as rounding lets one see."""
        along, direction = self._array(self._along()), self._direction
        if bias is None:
            X, direction = X[..., : self._inputs], direction[:-1]
        else:
            along += self._array(self._plain(bias.grad))
        own = ((X @ direction)[:, None] @ G).ravel()
        return _agree(along, own, _ROUNDINGS * 2.0 ** (-23 if X.itemsize == 4 else -52))

    def _delta(self, X: Array, G: Array, group: dict[str, Any]) -> tuple[Array, float]:
        """Δ over the learning rate, as a matrix and its multiple."""
        backend, method = self._backend, _method(group["alpha"], X.itemsize)
        if backend.is_host and X.size + G.size > _THREADED_VALUES:
            with blas_threads(torch.get_num_threads()):
                found = self._summed(X, G, method)
        else:
            found = self._summed(X, G, method)
        multiple = found.scale * found.factor(backend, float(group["lr"]), group["max_change"])
        if isinstance(multiple, float) and found.product.dtype == X.dtype:
            return found.product[0], multiple
        delta = backend.convert(found.product * multiple.reshape(-1, 1, 1), X.dtype)
        return delta.reshape(-1, X.shape[2]), 1.0

    def _summed(self, X: Array, G: Array, method: Method) -> Summed:
        if found := at_once(backend := self._backend, X, G, method):
            return found
        with error_context(self._name):
            return with_checks(Stack.of(backend, X), Stack.of(backend, G), method)[0]


def _agree(a: Array, b: Array, tolerance: float) -> bool:
    gap = a - b
    return float(gap @ gap) <= tolerance**2 * float(a @ a)


@lru_cache
def _method(alpha: float, itemsize: int) -> Method:
    return Method(alpha, rescale=True, precision="single" if itemsize == 4 else "double")
