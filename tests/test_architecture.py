"""Imports point one way, and each library stays in its own layer."""

import ast

import pytest

from tests.truth import ROOT

PACKAGE = ROOT / "precond_cli"
RANKS = {"errors": 0, "backends": 1, "fisher": 2, "landscape": 2, "formats": 2, "jobs": 3, "cli": 4}
HOMES = {"typer": "cli", "rich": "cli", "matplotlib": "cli", "cupy": "backends", "h5py": "formats"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")


@pytest.mark.parametrize("layer", [layer for layer in RANKS if layer != "errors"])
def test_imports_point_one_way(layer):
    for path in (PACKAGE / layer).glob("*.py"):
        for top, *rest in imports(path):
            assert HOMES.get(top, layer) == layer, (path.name, top)
            if top == "precond_cli" and rest and rest[0] != layer:
                assert RANKS[rest[0]] < RANKS[layer], (path.name, rest)
