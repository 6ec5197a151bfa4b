"""Imports point one way, and each library stays in its own layer."""

import ast

import pytest

from tests.truth import ROOT

PACKAGE = ROOT / "precond_cli"
RANKS = {"errors": 0, "process": 0, "backends": 1, "fisher": 2, "landscape": 2, "formats": 2}
RANKS |= {"devices": 3, "display": 3, "jobs": 4, "api": 5, "cli": 5, "torch": 6}
RANKS |= {"__init__": 6, "__main__": 6}
HOMES = {"typer": ["cli"], "rich": ["cli", "display"], "matplotlib": ["cli", "display"]}
HOMES |= {"cupy": ["backends"], "h5py": ["formats"], "torch": ["torch"]}


def faults(source, layer):
    """The imports in a module of this layer that break the rules."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        prefix = f"{'.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for name in (prefix + alias.name for alias in node.names):
            top, inner, *_ = [*name.split("."), layer]
            is_upward = top == "precond_cli" and inner != layer and RANKS[inner] >= RANKS[layer]
            uses_cli = (top, inner) == ("precond_cli", "cli") and layer not in ("cli", "__main__")
            if is_upward or uses_cli or not top or layer not in HOMES.get(top, [layer]):
                yield name


@pytest.mark.parametrize("layer", RANKS)
def test_imports_point_one_way(layer):
    paths = [*PACKAGE.glob(f"{layer}.py"), *(PACKAGE / layer).rglob("*.py")]
    assert paths
    found = {path: list(faults(path.read_text(encoding="utf-8"), layer)) for path in paths}
    assert {path: names for path, names in found.items() if names} == {}


def test_every_layer_has_a_rank():
    layers = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {layer.removesuffix(".py") for layer in layers} == RANKS.keys()


@pytest.mark.parametrize(
    "source",
    [
        "from precond_cli import jobs",
        "import precond_cli.formats.npy",
        "def late():\n from precond_cli.cli.app import run",
        "from ..jobs import plan",
        "from cupy.cuda import cublas",
    ],
)
def test_each_way_of_breaking_the_rules_is_seen(source):
    assert list(faults(source, "fisher"))
