"""From a layer's rows to `update`'s Δ: the only user here of `backends` and `fisher`."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from precond_cli.backends.base import Array, Backend, any_along
from precond_cli.backends.threads import blas_threads
from precond_cli.devices.choice import cpu_for
from precond_cli.devices.opening import open_gpu
from precond_cli.fisher.method import Method
from precond_cli.fisher.stack import Stack
from precond_cli.fisher.update import Summed, sum_layer

_THREADED_VALUES = 1 << 17  # A smaller layer takes one thread, and setting the limit takes time.


class Direction(NamedTuple):
    """A tensor times a number, which are kept apart to save a pass over the tensor."""

    values: Tensor
    multiple: float = 1.0


def delta_over_lr(
    X: Tensor, G: Tensor, *, alpha: float, lr: float, max_change: float | None
) -> Direction:
    """For X of (groups, N, inputs) and G of (groups, N, outputs): (groups · outputs, inputs).

    Rows in which G is all zero are padding. G has at least one other.
    """
    backend = open_gpu(X.get_device()) if X.is_cuda else cpu_for(math.inf)
    method = _method(alpha, is_single=X.dtype == torch.float32)
    with backend.active():
        x, g = _as_array(backend, X), _as_array(backend, G)
        with _threads_for(backend, x.size + g.size):
            summed = _summed(backend, x, g, method)
        multiple = summed.scale * summed.factor(backend, lr, max_change)
        if backend.is_host and len(x) == 1 and summed.product.dtype == x.dtype:
            return Direction(_as_tensor(backend, summed.product[0]), multiple.item())
        multiples = multiple.reshape(-1, 1, 1)
        delta = backend.convert(summed.product * multiples, x.dtype)
        return Direction(_as_tensor(backend, delta.reshape(-1, x.shape[2])))


def _summed(backend: Backend, X: Array, G: Array, method: Method) -> Summed:
    real = backend.to_host(any_along(G, axis=2))
    if not real.all():
        if len(X) > 1:  # Each group of a convolution has its own padding.
            X = X * backend.to_device(real[:, :, None])
            stacks = Stack.of(backend, X, real=real), Stack.of(backend, G, real=real)
            return sum_layer(*stacks, method)
        kept = backend.to_device(real[0].nonzero()[0])
        X, G = X[0][kept][None], G[0][kept][None]
    return sum_layer(Stack.of(backend, X), Stack.of(backend, G), method)


def _threads_for(backend: Backend, values: int) -> AbstractContextManager[None]:
    if backend.is_host and values > _THREADED_VALUES:
        return blas_threads(torch.get_num_threads())
    return nullcontext()


def _as_array(backend: Backend, tensor: Tensor) -> Array:
    return tensor.numpy() if backend.is_host else backend.to_device(tensor)


def _as_tensor(backend: Backend, array: Array) -> Tensor:
    return torch.from_numpy(array) if backend.is_host else from_dlpack(array)


@lru_cache
def _method(alpha: float, *, is_single: bool) -> Method:
    return Method(alpha, rescale=True, precision="single" if is_single else "double")
