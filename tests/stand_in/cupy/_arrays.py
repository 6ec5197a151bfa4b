"""Device arrays. They wrap NumPy's, and offer only what CuPy's do."""

import operator
from types import SimpleNamespace

import numpy as np

from cupy import _device

_NUMPY_ONLY_OPTIONS = {"where", "initial", "subok"}


def _unwrapped(value):
    if isinstance(value, ndarray):
        return value._values
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrapped, value))
    return value


def aligned(shape, dtype, strides=None):
    """As device memory is. It is full of NaN, so that a value never written shows."""
    memory = np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize + 256, 255, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 256, strides)


def _flushed(value):
    """CuPy compiles with -ftz=true, so its kernels take a subnormal float for zero."""
    if isinstance(value, np.ndarray) and value.dtype == np.float32:
        return np.where(abs(value) < np.finfo(np.float32).tiny, 0, value)
    return value


def on_device(function, *, in_place=False, recordable=True):
    """A NumPy function as a kernel. A recorded graph runs it again, into the same memory."""

    def call(*arguments, **options):
        if _NUMPY_ONLY_OPTIONS & options.keys():
            raise TypeError(f"Wrong arguments {list(options)}")
        if not recordable:
            _device.refuse_while_recording(function.__name__)
        raw, named = _unwrapped(arguments), {k: _unwrapped(v) for k, v in options.items()}
        if in_place or named.get("out") is not None:
            _device.launch(lambda: function(*raw, **named))
            return arguments[0] if in_place else options["out"]
        _device.finish_uploads()
        with np.errstate(all="ignore"):
            result = function(*raw, **named)
            if getattr(result, "dtype", None) == np.float64:
                result = function(*map(_flushed, raw), **named)
        if isinstance(result, tuple):
            return tuple(map(ndarray, result))
        result = np.asarray(result)  # A reduction gives a 0-d array, never a scalar.
        if not any(isinstance(a, np.ndarray) and np.may_share_memory(a, result) for a in raw):
            values, result = result, aligned(result.shape, result.dtype, result.copy("K").strides)
            result[...] = values
            _device.record(lambda: np.copyto(result, function(*raw, **named)))
        return ndarray(result)

    return call


def _index(index):
    """Host arrays may index, at the price of a copy. A boolean mask's count needs a wait."""
    parts = index if isinstance(index, tuple) else (index,)
    for part in parts:
        if isinstance(part, np.ndarray | list):
            _device.refuse_while_recording("an index from the host")
        elif isinstance(part, ndarray) and part.dtype == bool:
            _device.wait()
    parts = tuple(part._values if isinstance(part, ndarray) else part for part in parts)
    return parts if any(part is ... for part in parts) else (*parts, ...)


class ndarray:
    __slots__ = ("_values",)
    __hash__ = None

    def __init__(self, values):
        self._values = np.asarray(values)

    @property
    def data(self):
        return SimpleNamespace(ptr=self._values.ctypes.data)

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        import cupy

        if method != "__call__" or not hasattr(cupy, ufunc.__name__):
            return NotImplemented
        return getattr(cupy, ufunc.__name__)(*arguments, **options)

    def __dlpack_device__(self):
        return 2, 0

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index):
        index = _index(index)
        return on_device(lambda values: values[index])(self)

    def __setitem__(self, index, value):
        index = _index(index)
        on_device(lambda values, new: values.__setitem__(index, new), in_place=True)(self, value)

    def __format__(self, specification):
        return format(self.get(), specification)

    def get(self, out=None):
        _device.wait()
        if out is None:
            return self._values.copy()
        out[...] = self._values
        return out

    def set(self, source):
        if (source.shape, source.dtype) != (self.shape, self.dtype):
            raise ValueError("Shape or type mismatch")
        _device.upload(self._values, source)


def _after_waiting(convert):
    return lambda self: convert(self.get())


def _reflected(operation):
    return lambda a, b: operation(b, a)


for _name in ("shape", "dtype", "itemsize", "ndim", "size", "strides", "flags", "nbytes"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_values.{_name}")))
for _name in ("T", "mT"):
    setattr(ndarray, _name, property(on_device(operator.attrgetter(_name))))
for _name in (
    *(
        "all",
        "any",
        "argmax",
        "argmin",
        "astype",
        "clip",
        "copy",
        "cumsum",
        "diagonal",
        "max",
        "mean",
    ),
    *("min", "ravel", "reshape", "sum", "trace", "transpose"),
):
    setattr(ndarray, _name, on_device(getattr(np.ndarray, _name)))
for _name, _convert in {"bool": bool, "float": float, "int": int}.items():
    setattr(ndarray, f"__{_name}__", _after_waiting(_convert))
for _name in ("abs", "neg", "invert", "lt", "le", "eq", "ne", "gt", "ge"):
    setattr(ndarray, f"__{_name}__", on_device(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "pow", "and", "or"):
    _operation = getattr(operator, f"__{_name}__")
    setattr(ndarray, f"__{_name}__", on_device(_operation))
    setattr(ndarray, f"__r{_name}__", on_device(_reflected(_operation)))
    setattr(ndarray, f"__i{_name}__", on_device(getattr(operator, f"i{_name}"), in_place=True))
ndarray.__matmul__ = on_device(np.matmul, recordable=False)  # CuPy's own cuBLAS binding refuses.
