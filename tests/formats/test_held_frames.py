"""A profiler or a debugger keeps frames alive, and with them every object that they hold."""

import sys

import numpy as np
import pytest

from precond_cli.formats.outputs import Target, open_output
from precond_cli.formats.storage.atomic import Drafts
from tests.formats.forms import read_one
from tests.truth import gaussian


@pytest.mark.parametrize("format", ["h5", "npz", "npy", "ark"])
def test_an_output_is_whole_though_its_writers_frames_live_on(tmp_path, format):
    path, R = str(tmp_path / f"P.{format}"), gaussian(5, 3)
    frames = []
    sys.setprofile(lambda frame, event, argument: frames.append(frame))
    try:
        with Drafts(force=False) as drafts, open_output(Target(path, format), drafts) as output:
            output.put(None, "P", R)
    finally:
        sys.setprofile(None)
    np.testing.assert_array_equal(read_one(path), R)
