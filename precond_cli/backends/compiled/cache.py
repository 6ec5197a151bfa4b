"""The kernels' machine code on disk: a folder for each processor and version, a file per kernel.

This is code that will be run. So it is kept where only its user can write, each file appears whole
or not at all, and a checksum ties it to its kernel, its sources and its processor.
"""

import os
import stat
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from precond_cli.backends.compiled.catalogue import ALL_KERNELS, Kernel

_SOURCES = ("../formulas", "catalogue", "chain", "compiler", "kernels", "scalars", "tile")
_CHECKSUM_BYTES = 4


class Processor(NamedTuple):
    name: str
    features: str

    def target_machine(self) -> Any:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        return target.create_target_machine(cpu=self.name, features=self.features, opt=3, jit=True)


@cache
def processor() -> Processor:
    """This machine's, unless Numba's variables name another."""
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = llvm.get_host_cpu_features().flatten()
    return Processor(name, features)


class MachineCode(NamedTuple):
    arguments: str  # A letter for each: p for a pointer, i for an integer, and d for a float64.
    object_file: bytes


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, kernel: Kernel) -> MachineCode | None:
        """None if the entry is missing, damaged, made for something else, or open to others."""
        try:
            with open(self.folder / kernel.name, "rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    return None
                checksum = file.read(_CHECKSUM_BYTES)
                content = file.read()
        except OSError:
            return None
        if checksum != _checksum(kernel, content):
            return None
        arguments, _, object_file = content.partition(b"\n")
        return MachineCode(arguments.decode(), object_file)

    def write(self, kernel: Kernel, code: MachineCode) -> None:
        content = code.arguments.encode() + b"\n" + code.object_file
        descriptor, draft = tempfile.mkstemp(dir=self.folder, prefix=".")
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(kernel, content) + content)
            os.replace(draft, self.folder / kernel.name)
        finally:
            Path(draft).unlink(missing_ok=True)


def find_cache() -> Cache | None:
    """The first that is the user's alone, and either can be written or lacks nothing."""
    for parent in _parents():
        own = parent / f"precond-{os.geteuid()}"
        folder = own / f"{processor().name}-{_key():08x}"
        with suppress(OSError):
            if _make_private(own) and _make_private(folder):
                found = Cache(folder)
                if os.access(folder, os.W_OK) or all(map(found.read, ALL_KERNELS)):
                    return found
    return None


def _parents() -> Iterator[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen).absolute()
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(usual):  # It is not for a user who has no home.
        yield Path(usual)
    with suppress(OSError):
        yield Path(tempfile.gettempdir())


def _make_private(folder: Path) -> bool:
    """Whether the folder, new or old, is private. A link to one is not."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and _is_private(status)


def _is_private(status: os.stat_result) -> bool:
    others_may_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid == os.geteuid() and not others_may_write


@cache
def _key() -> int:
    """It stands for all that the machine code depends on."""
    facts = [llvm.get_process_triple(), *processor(), llvmlite.__version__, *_numba_release()]
    sources = [(Path(__file__).parent / f"{name}.py").read_bytes() for name in _SOURCES]
    return zlib.crc32(b"\0".join([" ".join(facts).encode(), *sources]))


def _numba_release() -> list[str]:
    """The name of its metadata folder. Importing Numba, or importlib.metadata, takes too long."""
    spec = find_spec("numba")
    if spec is None or spec.origin is None:
        return []
    site_packages = Path(spec.origin).parents[1]
    return sorted(name for name in os.listdir(site_packages) if name.startswith("numba-"))


def _checksum(kernel: Kernel, content: bytes) -> bytes:
    return zlib.crc32(kernel.name.encode() + content, _key()).to_bytes(_CHECKSUM_BYTES)
