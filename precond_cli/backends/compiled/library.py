"""The kernels as C functions, which run without the GIL. Loading them needs llvmlite alone."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import llvmlite.binding as llvm

from precond_cli.backends.compiled.cache import Cache, MachineCode, processor
from precond_cli.backends.compiled.catalogue import ALL_KERNELS, Kernel

# How long other jobs leave the compiling to one that has begun it, or to one that has failed.
SECONDS_TO_FINISH = 120
SECONDS_AFTER_FAILURE = 24 * 3600
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_ssize_t, "d": ctypes.c_double}
# Numba's functions first take a place for their result and one for an exception. Ours have neither.
_UNUSED = ctypes.create_string_buffer(64)


class Linked(NamedTuple):
    call: Callable[..., object]
    address: int  # For another kernel to call.


class Library:
    def __init__(self, cache: Cache, kernels: Sequence[Kernel] = ALL_KERNELS) -> None:
        self.cache = cache
        self.log = cache.folder / "compiler.log"  # It stays only if the compiler fails.
        self._kernels = kernels
        self._code: dict[Kernel, MachineCode] = {}
        self._linked: dict[tuple[str, str], Linked] = {}
        self._linking = threading.Lock()
        llvm.check_jit_execution()
        nothing = llvm.parse_assembly("")
        self._engine = llvm.create_mcjit_compiler(nothing, processor().target_machine())

    def is_complete(self) -> bool:
        """Whether it has every kernel, after another look in the cache for those that it lacked."""
        if len(self._code) == len(self._kernels):
            return True
        return all(map(self._fetch, self._kernels))

    def _fetch(self, kernel: Kernel) -> bool:
        if kernel not in self._code and (code := self.cache.read(kernel)):
            self._code[kernel] = code
        return kernel in self._code

    def linked(self, function: str, types: str) -> Linked:
        if (function, types) not in self._linked:
            with self._linking:
                if (function, types) not in self._linked:  # Another thread may have been first.
                    self._linked[function, types] = self._link(Kernel(function, types))
        return self._linked[function, types]

    def _link(self, kernel: Kernel) -> Linked:
        code = self._code[kernel]
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
        self._engine.finalize_object()
        address = self._engine.get_function_address(kernel.name)
        argument_types = [_C_TYPES[letter] for letter in "pp" + code.arguments]
        function = ctypes.CFUNCTYPE(None, *argument_types)(address)
        return Linked(partial(function, _UNUSED, _UNUSED), address)

    def is_compiler_due(self) -> bool:
        """False if a compiler is at work on this cache, or has failed of late."""
        try:
            log = self.log.stat()
        except OSError:
            return True
        patience = SECONDS_AFTER_FAILURE if log.st_size else SECONDS_TO_FINISH
        return time.time() - log.st_mtime > patience

    def start_compiler(self) -> subprocess.Popen[bytes] | None:
        """For the missing kernels. It shares no descriptor, folder or terminal with the job."""
        missing = [kernel.name for kernel in self._kernels if not self._fetch(kernel)]
        command = [sys.executable, "-P", "-W", "ignore", "-m", f"{__package__}.compiler"]
        with suppress(OSError), self.log.open("wb") as log:
            compiler = subprocess.Popen(
                [*command, self.log, *missing],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                cwd="/",
                env=_compilers_environment(),
                start_new_session=True,
            )
            threading.Thread(target=compiler.wait, daemon=True).start()  # So it leaves no zombie.
            return compiler
        return None


def _compilers_environment() -> dict[str, str]:
    """Without the program's own settings for Numba, which would get into code that others use."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    return kept | {
        "NUMBA_CPU_NAME": processor().name,
        "NUMBA_CPU_FEATURES": processor().features,
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
