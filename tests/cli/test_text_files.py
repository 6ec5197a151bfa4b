"""Tables in text through the commands: as data, as labels, and within a limit on memory."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from precond_cli.errors import InputError, ResourceError
from precond_cli.jobs.losses import LossSource, load_loss
from precond_cli.jobs.runner.masks import Labels
from precond_cli.jobs.runner.minibatches import Batching, Reading
from tests.formats.forms import read_all
from tests.truth import gaussian, leave_one_out, worst_error

pytestmark = pytest.mark.usefixtures("precond")
CEILING = 8 + 80  # Megabytes: the limit, and what the manual allows Python and its libraries.


def test_tokens_that_begin_with_a_hash_keep_their_rows(precond):
    R, tokens = gaussian(6, 3).astype(float), ["the", "ott", "##er", "is", "eat", "##ing"]
    rows = [",".join([token, *map(str, row)]) for token, row in zip(tokens, R, strict=True)]
    Path("tokens.csv").write_text("\n".join([",a,b,c", *rows]))
    card = precond("precondition", "tokens.csv", "-o", "P.npy").stdout
    assert "6 rows × 3 columns, float64 (without the header in line 1, 1 index column)" in card
    assert worst_error(np.load("P.npy"), leave_one_out(R)) < 1e-12


def test_samples_that_begin_with_a_hash_count_in_a_fit(precond):
    Path("samples.csv").write_text("sample,x,y\n#1,1,2\n#2,2,3.5\nref,3,9\nb,1,3\n")
    [result] = precond.json("hessian", "(y-w*x)^2", "--data", "samples.csv")
    assert [point["at"] for point in result["points"]] == [[pytest.approx(2.6)]]


def loss_on(header, formula="(y-w*x)^2", variables=None):
    Path("data.csv").write_text(f"{header}\n1,2\n2,3.5\n3,6.5\n")
    return load_loss(LossSource(formula, variables, "data.csv"), pytest.fail)


@pytest.mark.parametrize("name", ["Y", "y (m)", "Y [kg]", "y_", "\uff59"])
def test_a_column_that_is_nearly_a_name_of_the_formula_is_refused(name):
    with pytest.raises(InputError, match="the formula's y could be a variable, or the data's"):
        loss_on(f"x,{name}")


def test_names_that_are_plainly_apart():
    assert loss_on("x,Y", variables=["w", "y"]).variables == ("w", "y")
    assert loss_on("x,Y", "(Y - y*x)^2").variables == ("y",)
    assert loss_on("x,dx/y").variables == ("w", "y")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\nb\n\n", ["a", "b", ""]),
        ("a\nb\n\n\n\n", ["a", "b", ""]),
        ("a\n\nc\n\n", ["a", "", "c"]),
    ],
)
def test_an_empty_last_line_is_a_label_if_a_row_needs_it(text, expected):
    Path("labels.txt").write_text(text)
    labels, array = Labels("labels.txt"), Batching("R.npy", None, (3, 2), "float32", Reading())
    labels.check_fit([array], pytest.fail)
    assert [labels.of(array, row) for row in range(3)] == expected


@pytest.mark.parametrize("too_large", [2**53 + 1, -(2**53) - 1, np.uint64(2**64 - 1)])
def test_an_integer_label_is_exact_or_refused(too_large):
    array = Batching("R.npy", None, (2, 2), "float32", Reading())
    np.save("ids.npy", [2**53 - 1, 1 - 2**53])
    assert [Labels("ids.npy").of(array, row) for row in range(2)] == [2**53 - 1, 1 - 2**53]
    ids = np.full(2, too_large)
    np.save("ids.npy", ids)
    with pytest.raises(InputError, match="cannot be read exactly"):
        Labels("ids.npy")
    np.save("ids.npy", ids.astype(str))
    assert Labels("ids.npy").of(array, 0) == str(too_large)


def test_a_narrow_table_stays_within_the_limit_or_is_refused(precond):
    Path("narrow.csv").write_text("0.5,1\n2,0.3\n1,1.5\n" * 200_000)
    command = ["precondition", "narrow.csv", "--max-memory", "8M"]
    assert "600,000 rows needs 22M" in precond(*command, code=4).stderr
    assert precond.peak_megabytes(*command, "--batch-size", 10_000) < CEILING


def test_a_text_matrix_that_never_ends_is_refused_within_the_limit(precond):
    rows = gzip.compress(b"1.5 2.5\n" * 2**18)
    Path("long.ark.gz").write_bytes(gzip.compress(b"u [\n") + 2000 * rows)
    command = ["precondition", "long.ark.gz", "--max-memory", "8M"]
    with open("errors", "w") as errors:
        assert precond.peak_megabytes(*command, code=2, stderr=errors) < CEILING
    assert "limited to 256 MB" in Path("errors").read_text()


@pytest.mark.parametrize(("start", "end"), [("", ""), ("u [\n", "\n]")])
def test_a_line_too_long_for_the_limit_is_refused(start, end):
    Path("wide").write_text(start + "1.5 " * 200_000 + end)
    with pytest.raises(ResourceError, match="a line of"):
        read_all("wide", memory=8 << 20)
    assert [values.shape for values in read_all("wide").values()] == [(1, 200_000)]
