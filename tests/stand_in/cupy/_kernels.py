"""CUDA source, compiled by g++ and run by ../emulator. Kernels see only bare memory."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from cupy import _device
from cupy._arrays import ndarray
from cupy._twins import TWINS

EMULATOR = Path(__file__).parents[1] / "emulator"
BUILT = Path(__file__).parents[3] / "build/emulated"
# In one array. The emulator is ten times slower than NumPy.
MOST_VALUES_EMULATED = int(os.environ.get("STAND_IN_MOST_VALUES", 100_000))

# Fortified, glibc would refuse a jump to another fibre's stack.
_FLAGS = "-std=c++17", "-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"
_CHECK_EVERY_ACCESS = (
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-globals=1",
)
_ARRAY_TYPES = {"float": np.float32, "double": np.float64}
_SCALAR_TYPES = {int: "long long", np.int32: "int"}


class RawModule:
    def __init__(self, *, code, name_expressions):
        self._code = code

    def get_function(self, instance):
        _device.refuse_while_recording("a new kernel")
        entry = f'extern "C" void entry(void** arguments) {{ call({instance}, arguments); }}'
        _runtime()  # The kernel's library is linked against it when it is loaded.
        library = ctypes.PyDLL(_built(f"{_for_gxx(self._code)}\n{entry}", *_CHECK_EVERY_ACCESS))
        parameter_types = _parameter_types(self._code, instance)
        twin = TWINS.get(instance.partition("<")[0])

        def kernel(grid, block, arguments):
            for parameter_type, argument in zip(parameter_types, arguments, strict=True):
                _require_type(parameter_type, argument)
            (blocks,), (threads,) = grid, block
            if twin and _count_values(arguments) > MOST_VALUES_EMULATED:
                _device.launch(partial(twin, *map(_on_host, arguments)))
            else:
                _device.launch(partial(_run, library.entry, blocks, threads, arguments))

        return kernel


def _count_values(arguments):
    return max(argument.size for argument in arguments if isinstance(argument, ndarray))


def _on_host(argument):
    return argument._values if isinstance(argument, ndarray) else argument


def _for_gxx(code):
    """Two things have no form as a macro: the conversions in PTX, and shared arrays."""
    conversion = r'asm\("cvt(?:\.f64\.f32|\.rn\.f32\.f64) %0, %1;" : "=."\((\w+)\) : "."\((\w+)\)\)'
    code = re.sub(conversion, r"\1 = \2", code)

    def declared(match):
        names = re.findall(r"(\w+)\[", match[1])
        calls = "".join(f" declare_shared({name}, sizeof {name});" for name in names)
        return f"static {match[1]};{calls}"

    return '#include "cuda.h"\n' + re.sub(r"__shared__ ([^;]*);", declared, code)


def _built(source, *flags):
    """The path of a library. It is kept, since each command that a test runs is a new process."""
    command = ["g++", *_FLAGS, *flags, "-xc++", "-"]
    inputs = repr((command, source, (EMULATOR / "cuda.h").read_text()))
    library = BUILT / f"{hashlib.sha256(inputs.encode()).hexdigest()[:20]}.so"
    if not library.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILT) as folder:
            draft = Path(folder, "draft.so")
            command += [f"-I{EMULATOR}", "-o", draft]
            subprocess.run(command, input=source, text=True, check=True)
            os.replace(draft, library)
    return str(library)


@cache
def _runtime():
    """As a PyDLL it keeps the GIL, so that launches from several threads take turns."""
    runtime = ctypes.PyDLL(_built((EMULATOR / "runtime.cpp").read_text()), ctypes.RTLD_GLOBAL)
    runtime.launch.restype = ctypes.c_char_p
    return runtime


def _run(entry, blocks, threads, arguments):
    values, regions = [], []
    for argument in arguments:
        if isinstance(argument, ndarray):
            start, end = byte_bounds(argument._values)
            regions += [start, end - start]
            argument = argument.data.ptr
        values.append(np.array(argument))
    addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    arrays = (ctypes.c_ulong * len(regions))(*regions)
    fault = _runtime().launch(entry, blocks, threads, addresses, arrays, len(regions) // 2)
    if fault:
        raise _device.CUDARuntimeError(fault.decode())


def _parameter_types(code, instance):
    """As in ["float*", "long long"], with the template's arguments put in."""
    name, template_arguments = re.fullmatch(r"(\w+)<(.*)>", instance).groups()
    signature = rf"template <([^>]*)>\s+__global__[^{{]*\b{name}\(([^)]*)\)"
    template, parameters = re.search(signature, code).groups()
    for declaration, given in zip(template.split(","), template_arguments.split(", "), strict=True):
        parameters = re.sub(rf"\b{declaration.split()[-1]}\b", given, parameters)
    declarations = parameters.replace("const ", "").split(",")
    return [declaration.strip().rpartition(" ")[0] for declaration in declarations]


def _require_type(parameter_type, argument):
    """CuPy passes what it is given, unchecked. A mismatch with the C source would be garbage."""
    if isinstance(argument, ndarray):
        assert _ARRAY_TYPES[parameter_type.removesuffix("*")] == argument.dtype, parameter_type
        assert parameter_type.endswith("*")
    elif parameter_type.endswith("*"):
        assert (type(argument), argument) == (int, 0)  # The null pointer.
    else:
        assert parameter_type == _SCALAR_TYPES[type(argument)]
