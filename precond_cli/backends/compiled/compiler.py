"""The program that compiles kernels into a cache: compiler.py LOG KERNEL...

LOG is the file in the cache's folder that takes this program's errors. It goes if there are none.
"""

import inspect
import sys
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba

from precond_cli.backends.compiled import chain, kernels
from precond_cli.backends.compiled.cache import Cache, MachineCode, processor
from precond_cli.backends.compiled.catalogue import ALL_KERNELS, Kernel

_FROM_THE_C_LIBRARY = {"sqrt", "sqrtf"}
_POINTEES = {"f": numba.float32, "d": numba.float64}


def machine_code(kernel: Kernel) -> MachineCode:
    function = chain.chain if kernel.function == "chain" else getattr(kernels, kernel.function)
    types = [numba.types.CPointer(_POINTEES[letter]) for letter in kernel.types]
    letters = "p" * len(types)
    for number in list(inspect.signature(function).parameters.values())[len(types) :]:
        is_float = number.annotation is float
        types.append(numba.float64 if is_float else numba.intp)
        letters += "d" if is_float else "i"

    compiled = kernels.helper(function)
    compiled.compile(tuple(types))
    module = llvm.parse_assembly(compiled.inspect_llvm(tuple(types)))
    _export(module, compiled.overloads[tuple(types)].fndesc.mangled_name, kernel.name)
    return MachineCode(letters, processor().target_machine().emit_object(module))


def _export(module: Any, numbas_name: str, name: str) -> None:
    """Leave one function visible, so that any kernels can be linked side by side."""
    for function in module.functions:
        if function.name == numbas_name:
            function.name = name
        elif not function.is_declaration:
            function.linkage = "internal"
        elif not (function.name.startswith("llvm.") or function.name in _FROM_THE_C_LIBRARY):
            raise RuntimeError(f"{name} calls {function.name}, which is not there without Numba")


def main(log: Path, names: list[str]) -> None:
    cache = Cache(log.parent)
    for kernel in ALL_KERNELS:
        # Another job's compiler may have got there first.
        if kernel.name in names and not cache.read(kernel):
            cache.write(kernel, machine_code(kernel))
    log.unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
