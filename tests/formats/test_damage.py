"""A cut or corrupted file is an InputError or a valid read, and never anything else."""

import random
import tracemalloc
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from precond_cli.errors import InputError
from tests.formats.forms import ARK, DATA, FORMS, clean, npy, piped, read_all

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.timeout(60, method="thread")]

R = clean(6, 5)
SAMPLES = {path.name: path for path in [*ARK.glob("*.ark"), *ARK.glob("*.mat"), *DATA.glob("res*")]}
SAMPLES |= {path.name: path for path in (DATA / "pytorch").glob("*.pt")}
KINDS = [*FORMS, "npy-appended", *sorted(SAMPLES)]
TRIALS = 100


def intact(kind):
    if kind == "npy-appended":
        npy("intact", R, R.T, 2 * R)
    elif kind in FORMS:
        FORMS[kind]("intact", R)
    path = SAMPLES.get(kind, Path("intact"))
    return path.read_bytes(), read_all(path, [])


def outcomes(data, *, also_piped):
    """What each way of reading gives, where it is not refused."""
    Path("damaged").unlink(missing_ok=True)
    Path("damaged").write_bytes(data)
    yield from attempt("damaged")
    if also_piped:
        with piped(data) as pipe:
            yield from attempt(pipe)


def attempt(address):
    try:
        yield read_all(address, [])
    except InputError as error:
        message = str(error)
    else:
        return
    assert message.startswith(address)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_gives_only_whole_and_right_arrays(kind):
    data, expected = intact(kind)
    chance = random.Random(kind)
    lengths = [0, 1, 8, len(data) - 1, *chance.sample(range(len(data)), TRIALS // 2)]
    for trial, length in enumerate(lengths):
        for found in outcomes(data[:length], also_piped=trial % 4 == 0):
            # Only a cut between records, or of the last newline, can pass.
            assert kind.endswith((".ark", "text", "text.mat", "appended"))
            for name, values in found.items():
                assert_array_equal(values, expected[name])


@pytest.mark.parametrize("kind", KINDS)
def test_a_corrupted_file_is_refused_or_read_in_little_memory(kind):
    data, expected = intact(kind)
    chance = random.Random(kind)
    tracemalloc.start()
    try:
        for _ in range(TRIALS):
            damaged = bytearray(data)
            for _ in range(chance.choice([1, 1, 4])):
                reach = chance.choice([min(150, len(data)), len(data)])  # Headers matter most.
                damaged[chance.randrange(reach)] = chance.choice([0, 255, chance.randrange(256)])
            for found in outcomes(damaged, also_piped=False):
                if "npz" in kind:  # It has checksums.
                    for name, values in found.items():
                        assert_array_equal(values, expected[name])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20
