"""Every command's output reads back, in every format."""

import numpy as np
import pytest

from precond_cli.formats.inputs import open_array
from tests.truth import gaussian

COMMANDS = {
    "P": ["precondition", "X.npy"],
    "delta": ["update", "X.npy", "G.npy"],
    "path": ["descend", "x^2 + 3y^2", "--start", "1,2", "--steps", 9],
}
SCALARS = {"P": "lambda", "delta": "factor", "path": "lr"}


def read(address):
    with open_array(address, min_dims=0, notify=pytest.fail) as array:
        return array.read()


@pytest.mark.parametrize("field", COMMANDS)
def test_an_output_is_an_input(precond, field):
    np.save("X.npy", gaussian(12, 5))
    np.save("G.npy", gaussian(12, 3, seed=1))
    for format in ("npy", "ark", "h5", "npz"):
        precond(*COMMANDS[field], "-o", f"out.{format}")
        address = f"out.{format}" + f":{field}" * (format in ("h5", "npz"))
        assert (read(address) == np.load("out.npy")).all()
        for spelling in {address, f"out.{format}"}:
            [record] = precond.json("precondition", spelling)
            assert (record["rows"], record["cols"]) == np.load("out.npy").shape
    assert read(f"out.npz:{SCALARS[field]}") == read(f"out.h5:{SCALARS[field]}")
