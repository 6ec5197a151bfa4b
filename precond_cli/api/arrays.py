"""From callers' arrays and tensors to a back end's, and back."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array, Backend
from precond_cli.backends.cpu import CPU
from precond_cli.backends.tensors import torch_of
from precond_cli.devices.opening import open_gpu
from precond_cli.errors import InputError, error_context
from precond_cli.fisher.masks import flags_for_rows, real_flags

_DLPACK_CPU = 1
_DLPACK_CUDA = (2, 13)  # Device memory and managed memory.


def adopt(array: Any, name: str, min_dims: int = 2) -> tuple[Backend, Array]:
    """The back end of the device that holds a caller's array, and the array as that takes it."""
    if torch := torch_of(array):
        if array.layout != torch.strided or array.is_quantized or array.is_meta or array.is_nested:
            raise InputError(f"{name} must be a dense tensor that holds its values")
        array = array.detach().resolve_conj().resolve_neg()
        if not array.is_cuda:
            array = array.cpu()
        if array.is_floating_point() and array.itemsize < 4:
            array = array.float()
    backend: Backend = CPU
    kind, index = _DLPACK_CPU, 0
    if hasattr(array, "__dlpack_device__"):
        kind, index = array.__dlpack_device__()
    if kind in _DLPACK_CUDA:
        backend = open_gpu(index)
        with backend.active():
            array = backend.to_device(array)
    elif isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        raise InputError(f"{name} has masked values; leave those rows out")
    else:
        array = np.asarray(array)
    if not np.can_cast(array.dtype, np.longdouble) or array.ndim < min_dims or array.size == 0:
        raise InputError(
            f"{name} must be a real {'matrix or stack' if min_dims > 1 else 'array'} "
            "with no empty axis, "
            f"not {array.dtype} of shape {array.shape}"
        )
    return backend, array


def stored_type(given: Any, adopted: Array) -> np.dtype[Any]:
    """As the caller had it. V2 stands for bfloat16."""
    halves = {"torch.bfloat16": "V2", "torch.float16": "f2"}
    return np.dtype(halves.get(str(getattr(given, "dtype", "")), adopted.dtype))


def in_kind_of(given: Any, array: Array) -> Any:
    """A result, as a tensor on the device of `given` if that is one."""
    torch = torch_of(given)
    if torch is None:
        return array
    if isinstance(array, np.ndarray | np.generic):
        return torch.from_numpy(np.asarray(array)).to(given.device)
    return torch.from_dlpack(array)


def beside(backend: Backend, array: Any, name: str) -> Array:
    """A further array, on the device of the first."""
    home, array = adopt(array, name)
    with backend.active():
        return backend.to_device(array if home.name == backend.name else home.to_host(array))


def real_rows(mask: Any, R: Array) -> NDArray[np.bool_] | None:
    """Of shape (B, N), on the host."""
    if mask is None:
        return None
    home, mask = adopt(mask, "mask", min_dims=1)
    with home.active(), error_context("mask"):
        flags = flags_for_rows(real_flags(home.to_host(mask)), R.shape[:-1])
        return flags.reshape(-1, R.shape[-2])
