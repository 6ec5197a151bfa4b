"""Triage by the rows' norms: `largest_norm`, `--sort norm`, and the note on the trace."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import precond_cli
from precond_cli.fisher.outliers import dominant_rows, longest_rows
from tests.truth import ROOT, gaussian


def ratio_of(R):
    norms = np.linalg.norm(R.astype(float), axis=1)
    return norms.max() / np.median(norms[norms > 0])


def with_massive_rows(rows, columns, massive):
    R = gaussian(rows, columns).astype(float)
    R[massive, 7] = 3000
    return R


def test_a_massive_activation_comes_first_and_gets_a_note(precond):
    arrays = {"noise": gaussian(35, 192), "massive": with_massive_rows(35, 1536, [0, 14, 19])}
    np.savez("a.npz", **arrays)
    first, second = precond.json("precondition", "a.npz", "--alpha", 4, "--sort", "norm")
    assert (first["name"], second["warnings"]) == ("massive", [])
    assert first["largest_norm"]["ratio"] == pytest.approx(ratio_of(arrays["massive"]))
    assert first["beta"]["max"] < second["beta"]["max"]
    [note] = first["warnings"]
    named = re.fullmatch(r"rows (.*) hold 99.8% of the trace, which sets λ", note)[1]
    assert sorted(map(int, named.split(", "))) == [0, 14, 19]
    fixed = precond("precondition", "a.npz:massive", "--lambda", 1).stdout
    assert fixed.endswith(" hold 99.8% of the trace.\n")


@given(st.integers(8, 400), st.integers(1, 5), st.integers(0, 100))
def test_any_handful_of_massive_rows_is_found(rows, massive, seed):
    massive = min(massive, (rows - 1) // 2)
    R = gaussian(rows, 30, seed=seed).astype(float)
    R[:massive, 0] = 1000 * np.random.default_rng(seed).uniform(1, 3, massive)
    squares = (R**2).sum(axis=1)
    [found] = dominant_rows(squares[None], np.array([rows]))
    assert found.rows == massive
    assert found.share == pytest.approx(squares[:massive].sum() / squares.sum())


@pytest.mark.parametrize("rows", [3, 8, 9, 12, 35, 500])
def test_rows_of_one_size_get_no_note(rows):
    squares = (gaussian(200, rows, 30).astype(float) ** 2).sum(axis=2)
    assert dominant_rows(squares, np.full(200, rows)) == []


@given(st.lists(st.sampled_from([0, 0, 1e-8, 1, 2, 3.5, 1e9]), min_size=1, max_size=12))
def test_the_ratio_is_over_the_median_of_the_nonzero_rows(norms):
    norms = np.array(norms, float)
    [row], [ratio] = longest_rows(norms[None] ** 2)
    assert norms[row] == norms.max()
    assert ratio == pytest.approx(ratio_of(norms[:, None])) if norms.any() else np.isnan(ratio)


def test_the_longest_row_of_each_matrix_with_a_mask_and_labels(precond, device):
    R, real = gaussian(3, 6, 4), np.arange(6) < np.array([[6], [4], [5]])
    R[1, 2] *= 50
    R[1, 5], R[2] = 1e6, 0
    np.savez("a.npz", R=R, real=real, words=np.arange(100, 118).reshape(3, 6))
    command = "precondition", "a.npz:R", "--mask", "a.npz:real", "--labels", "a.npz:words"
    _, found, zeros = precond.json(*command, "--device", device)
    ratio = pytest.approx(ratio_of(R[1, :4]))
    assert found["largest_norm"] == {"row": 2, "index": [1, 2], "ratio": ratio, "label": 108}
    assert zeros["largest_norm"] is None
    if device == "cpu":
        [line] = csv.DictReader(precond(*command, "--csv").stdout.splitlines())
        assert float(line["largest_norm_ratio"]) == ratio
        assert (line["largest_norm_index"], line["largest_norm_label"]) == ("[1, 2]", "108")


def test_the_notes_shown_are_those_that_stand_out_most(precond):
    arrays = {f"layer{n}": with_massive_rows(20, 30, [3]) for n in range(6)}
    arrays["layer4"][3] *= 100
    np.savez("a.npz", **arrays)
    notes = re.findall("Note: (.*)", precond("precondition", "a.npz").stdout)
    assert notes[0].startswith("a.npz:layer4: row 3 holds over 99.9999% of the trace")
    assert notes[3:] == ["so it is in 3 more."]


def test_the_sample_of_a_real_massive_activation(precond):
    dump = ROOT / "sample_data/smollm2.h5"
    worst, *_ = precond.json("precondition", dump, "--sort", "norm")
    assert worst["name"] == "/model.layers.11.mlp.down_proj.input"
    assert worst["largest_norm"]["index"] == [0, 0]


@pytest.mark.parametrize(
    ("options", "drawn"),
    [
        ([], ["step1", "step2", "step10"]),
        (["--sort", "norm"], ["step2", "step10", "step1"]),
        (["--sort", "norm", "--top", 1], ["step2"]),
        (["--top", 2], ["step10", "step1"]),
    ],
)
def test_the_plot_follows_the_listing(precond, options, drawn):
    lengths = {"step10": 10, "step1": 1, "step2": 100}
    np.savez("a.npz", **{name: np.diag([1, 1, length]) for name, length in lengths.items()})
    precond("precondition", "a.npz", *options, "--plot", "a.svg")
    assert re.findall(r"step\d+", Path("a.svg").read_text()) == drawn


def test_zero_rows_get_the_advice_of_a_mask_only_without_one(precond):
    R = gaussian(7, 3)
    R[[1, 5]] = 0
    np.savez("a.npz", R=R, real=np.ones(7, bool))
    assert precond("precondition", "a.npz:R", "--batch-size", 4).stderr.count("--mask") == 2
    warning = precond("precondition", "a.npz:R", "--mask", "a.npz:real").stderr
    assert warning.endswith("only zeros in rows 1, 5; they count as real rows\n")
    with pytest.warns(precond_cli.PrecondWarning, match="they count as real rows"):
        precond_cli.precondition(R, mask=np.ones(7))


def test_a_wide_matrix_says_whose_condition_it_gives(precond):
    np.save("R.npy", R := gaussian(16, 768).astype(float))
    of_G = np.linalg.eigvalsh(0.1 * (R**2).mean() * np.eye(768) + R.T @ R / 15)[::-1]
    in_span, whole = of_G[0] / of_G[15], of_G[0] / of_G[-1]
    card = precond("precondition", "R.npy", "--eigs").stdout
    assert f"{in_span:.4g} in the rows' span, and {whole:.4g} for all of G" in card
    assert f"down to {of_G[15]:.4g} in the rows' span, and 752 more at λ" in card
    assert "in the rows' span" in precond("sweep", "R.npy", "--alpha", 1).stdout
    assert "span" not in precond("precondition", "R.npy", "--eigs", "--transpose").stdout
