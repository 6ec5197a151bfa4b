"""`make bench`, or python -m tests.benchmarks [--folder DIR] [SECTION...]."""

import argparse
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from tests.benchmarks.harness import ENV, UNUSUAL

SECTIONS = {
    "files": ("start", "cpu_files", "interfaces", "many_files", "verify", "memory"),
    "arrays": ("accuracy",),
    "cpu": ("cpu_arrays", "cpu_calls", "cpu_features"),
    "scaling": ("ill_conditioned", "many_arrays"),
    "hessian": ("hessian",),
    "curvature": ("curvature",),
    "training": ("training",),
    "training_steps": ("optimizer_steps",),
    "dumps": ("dumps",),
}
GPU_SECTIONS = {"files": ("gpu_files", "auto"), "gpu": ("gpu_arrays", "gpu_quick", "gpu_opening")}


def homes(sections):
    return {name: module for module, names in sections.items() for name in names}


def has_gpu():
    from tests.benchmarks.harness import run

    probe = "from precond_cli.devices.opening import open_gpu; open_gpu(0); print('yes')"
    return bool(run(sys.executable, "-c", probe, codes=(0, 1)))


def main():
    known = homes(SECTIONS) | homes(GPU_SECTIONS)
    parser = argparse.ArgumentParser(description=f"Sections: {', '.join(known)}.")
    parser.add_argument("sections", nargs="*", help="default: all that this machine can run")
    parser.add_argument("--folder", help="where the files go, such as a RAM disk; needs 10 GB")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - known.keys():
        parser.error(f"no section is called {unknown.pop()}")
    if any(name in os.environ for name in UNUSUAL):
        os.execve(sys.executable, [sys.executable, "-m", __package__, *sys.argv[1:]], ENV)
    if "KALDI_PREFIX" in os.environ:
        import_module(f"{__package__}.peers.kaldi")
    else:
        print("Kaldi is left out: see tests/benchmarks/peers/kaldi.py.")
    for name in arguments.sections or (known if has_gpu() else homes(SECTIONS)):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            getattr(import_module(f"{__package__}.{known[name]}"), name)(Path(folder))


main()
