"""The source of our CUDA kernels, and the names of their instances. Needs no CuPy."""

from pathlib import Path

C_TYPES = {4: "float", 8: "double"}

# (threads along a side, values per thread along a side), by rising capacity.
LEAF_SHAPES = ((8, 2), (8, 4), (8, 8), (16, 8))


def source() -> str:
    return Path(__file__).with_name("kernels.cu").read_text(encoding="utf-8")


def instance(kernel: str, *parameters: object) -> str:
    return f"{kernel}<{', '.join(map(str, parameters))}>"
