"""`info` on small and large files, and a PyTorch dump beside the same safetensors."""

import sys
from functools import partial

import h5py
import numpy as np
import torch
from safetensors.torch import save_file

from tests.benchmarks.harness import PRECOND, Table, race, run


def save_hdf5(tensors, path):
    with h5py.File(path, "w") as file:
        for name, tensor in tensors.items():
            file[name] = tensor.numpy()


SAVERS = {
    "pt": torch.save,
    "safetensors": save_file,
    "h5": save_hdf5,
    "npz": lambda tensors, path: np.savez(path, **tensors),
}
TORCH_INFO = (
    "import sys, torch; [print(k, v.shape) for k, v in torch.load(sys.argv[1], mmap=True).items()]"
)


def layers(count, *shape):
    return {f"layer{n}.input": torch.randn(shape) for n in range(count)}


def dumps(folder):
    table = Table("info on 64 arrays, in seconds", "format", "1 MB", "4.3 GB")
    sizes = {"small": layers(64, 64, 64), "large": layers(64, 16, 1024, 1024)}
    for suffix, save in SAVERS.items():
        paths = {size: folder / f"{size}.{suffix}" for size in sizes}
        for size, path in paths.items():
            save(sizes[size], path)
        programs = {suffix: [*PRECOND, "info"]}
        programs |= (
            {"pt, by torch.load": [sys.executable, "-c", TORCH_INFO]} if suffix == "pt" else {}
        )
        for name, program in programs.items():
            table.row(
                name, *race({s: partial(run, *program, p) for s, p in paths.items()}, 7).values()
            )
        paths["large"].unlink()
    table = Table("precondition --flatten, in seconds", "dump", "pt", "safetensors")
    for count, *shape in ((76, 8, 128, 768), (12, 4, 64, 384), (2000, 2, 32, 48)):
        tensors, paths = layers(count, *shape), [folder / "a.pt", folder / "a.safetensors"]
        for path in paths:
            SAVERS[path.suffix[1:]](tensors, path)
        times = race({p: partial(run, *PRECOND, "precondition", "--flatten", p) for p in paths}, 5)
        table.row(f"{count} of {'×'.join(map(str, shape))}", *times.values())
