"""One rule pairs the arrays of `verify`, `update` and `hessian --gradient`."""

import gzip
import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.formats.forms import kaldi_binary, read_all
from tests.truth import gaussian, leave_one_out, worst_error

STEPS = ("step2", "step10")
COMMANDS = {
    "verify": lambda first, second: ["verify", first, second],
    "update": lambda first, second: ["update", first, second],
    "hessian": lambda first, second: ["hessian", "--matrix", first, "--gradient", second],
}


def pair(command, size):
    """Two arrays that fit only each other."""
    first = gaussian(size, size) @ gaussian(size, size).T
    return first, np.zeros(size) if command == "hessian" else leave_one_out(first)


@pytest.mark.parametrize("command", COMMANDS)
def test_by_name_glob_group_and_stem(precond, command):
    pairs = {name: pair(command, size) for size, name in enumerate(STEPS, 3)}
    firsts, seconds = ({name: arrays[side] for name, arrays in pairs.items()} for side in (0, 1))
    np.savez("firsts.npz", **firsts)
    with h5py.File("seconds.h5", "w") as file, h5py.File("both.h5", "w") as both:
        file.update(seconds)
        for name, (first, second) in pairs.items():
            both.update({f"{name}.a": first, f"{name}.b": second})
            both.update({f"as/{name}": first, f"bs/{name}": second})
    for folder in "ab":
        os.mkdir(folder)
    for name, (first, second) in pairs.items():
        np.save(f"a/{name}.npy", first)
        np.savez(f"b/{name}.npz", anything=second)
    for addresses in (
        ("firsts.npz", "seconds.h5"),
        ("both.h5:*.a", "both.h5:*.b"),
        ("both.h5:as", "both.h5:bs"),
        ("a", "b"),
    ):
        assert len(precond.json(*COMMANDS[command](*addresses))) == 2

    np.savez("renamed.npz", x=seconds["step2"], y=seconds["step10"])
    os.remove("b/step2.npz")
    for addresses in (
        ("firsts.npz", "renamed.npz"),
        ("firsts.npz:step2", "seconds.h5"),
        ("firsts.npz", "seconds.h5:step2"),
        ("a", "b"),
    ):
        assert "goes with" in precond(*COMMANDS[command](*addresses), code=2).stderr


def test_the_updates_of_many_layers_are_named_by_what_the_glob_matched(precond):
    layers = {
        name: (gaussian(9, size), gaussian(9, 2, seed=size)) for size, name in enumerate(STEPS, 3)
    }
    arrays = {
        f"{k}.{s}": a for k, v in layers.items() for s, a in zip(("in", "grad"), v, strict=True)
    }
    np.savez("dump.npz", **arrays)
    assert "2 layers" in precond("update", "dump.npz:*.in", "dump.npz:*.grad", "-o", "d.npz").stdout
    for name, (X, G) in layers.items():
        A, B = (leave_one_out(R, rescale=True) for R in (np.c_[X, np.ones(9)], G))
        assert worst_error(np.load("d.npz")[f"{name}/delta"], B.T @ A) < 1e-6


def test_an_archive_of_several_files_has_distinct_keys(precond):
    os.mkdir("other")
    for seed, path in enumerate(("a.npy", "b.npy", "other/a.npy")):
        np.save(path, gaussian(20, 6, seed=seed))
    for path in ("c.npz", "d.npz"):
        np.savez(path, x=gaussian(5, 3))
    precond("precondition", "a.npy", "b.npy", "other/a.npy", "c.npz", "d.npz", "-o", "P.ark")
    assert list(read_all("P.ark")) == ["a", "b", "a#2", "x", "d/x"]
    precond("verify", "b.npy", "P.ark:b")
    assert "P.ark:a: nothing in b.npy" in precond("verify", "b.npy", "P.ark", code=2).stderr


@pytest.mark.parametrize("source", ["P.ark", "-"])
def test_every_repeat_of_a_key_is_looked_at(precond, source):
    np.save("R.npy", gaussian(20, 6))
    precond("precondition", "R.npy", "-o", "one.ark")
    right = Path("one.ark").read_bytes()
    wrong = right[:-480] + np.full(120, np.nan, np.float32).tobytes()
    Path("P.ark").write_bytes(wrong + right)
    Path("R.ark").write_bytes(2 * (right[:-480] + gaussian(20, 6).tobytes()))
    assert precond.shell(f"cat P.ark | precond verify R.npy {source}").returncode == 2
    done = precond.shell(f"cat P.ark | precond verify R.ark {source} --json")
    assert ['"passed": true' in line for line in done.stdout.splitlines()] == [False, True]


def test_a_p_beside_its_r_is_the_result_and_two_candidates_are_refused(precond):
    R = gaussian(9, 4)
    np.savez("in.npz", R=R)
    np.savez("out.npz", R=R, P=leave_one_out(R))
    precond("verify", "in.npz", "out.npz")
    np.savez("in.npz", x=R)
    np.savez("out.npz", x=R, P=leave_one_out(R))
    assert "both x and P in out.npz" in precond("verify", "in.npz", "out.npz", code=2).stderr


def test_the_archive_of_a_stack_of_exactly_ten(precond):
    np.save("R.npy", gaussian(10, 4, 3))
    precond("precondition", "R.npy", "-o", "P.ark")
    assert list(read_all("P.ark")) == [f"arr_0-{index}" for index in range(10)]
    assert len(precond.json("verify", "R.npy", "P.ark")) == 10


def test_an_archive_whose_stack_has_grown_by_the_ones(precond):
    np.save("stack.npy", gaussian(2, 3, 3))
    options = ["--feature-axis", 0, "--append-ones"]
    precond("precondition", "stack.npy", *options, "-o", "S.ark")
    assert "PASS" in precond("verify", "stack.npy", "S.ark", *options).stdout


def test_an_excluded_name_is_no_glob_in_either_input(precond):
    np.savez("names.npz", **{"out[0]": gaussian(2, 3), "out0": gaussian(6, 3)})
    np.save("mask.npy", np.ones(6))
    options = ["--mask", "mask.npy", "--exclude", "out[0]"]
    [record] = precond.json("precondition", "names.npz", *options, "-o", "P.npz")
    assert record["name"] == "out0"
    assert len(precond.json("verify", "names.npz", "P.npz", *options)) == 1


def test_a_gzip_file_in_another_order(precond):
    arrays = {f"u{seed}": gaussian(6, 3, seed=seed) for seed in range(4)}
    np.savez("R.npz", **arrays)
    entries = [kaldi_binary(key, leave_one_out(R)) for key, R in arrays.items()]
    Path("P.ark.gz").write_bytes(gzip.compress(b"".join(reversed(entries))))
    assert len(precond.json("verify", "R.npz", "P.ark.gz")) == 4
