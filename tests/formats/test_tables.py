"""Tables as programs and people save them: the same matrix, or a message that names the cause."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal

from precond_cli.errors import InputError
from tests.formats.forms import piped, read_one

R = [[0.5, -1.25, 3], [2.5, 4, 1e-3]]


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1.25,3\n2.5,4,1e-3",
        "\ufeffa;b;c\r\n\r\n0.5;-1.25;3\r\n;;\r\n2.5;4;1E-03\r\n",
        "a\tb b\tc\r0.5\t-1.25\t3\r2.5\t4\t.001\r",
        "# made by hand\n# a b c\n  0.5  -1.25 3\n2.5 4 0.001\n",
        ",0,1,2\n0,0.5,-1.25,3.0\n1,2.5,4.0,0.001\n",
        "0,1,2\n0.5,-1.25,3.0\n2.5,4.0,0.001\n",
        '"a" "b" "c"\n"first" 0.5 -1.25 3\n"second" 2.5 4 0.001\n',
        'sep=,\n"a, b",c,d,\n"0.5", -1.25, 3,\n2.5,4,0.001,\n',
    ],
)
def test_the_same_matrix(text):
    Path("R.csv").write_bytes(text.encode())
    assert_array_equal(read_one("R.csv"), R)
    with piped(text.encode()) as pipe:
        assert_array_equal(read_one(pipe), R)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("id,a\n0,0.5\n1,2.5\n2,1.5\n", "could be an index"),
        ("index,a\n7,0.5\n3,2.5\n", "could be an index"),
        ("9,0.5\n3,2.5\n4,1.5\n12,1.5\n0,0.5\n", "could be an index"),
        ("My results\na,b,c\n0.5,1,2\n2.5,4,1\n", "line 1 is text"),
        ("0.5,1,2\n2.5,,1\n", "line 2, column 2 is an empty cell"),
        (",1.5,2\n2.5,3,1\n", "line 1, column 1 is an empty cell"),
        ("0,5;1,5\n2,5;3,5\n", "decimal comma"),
        ("0,5 1,5\n2,5 3,5\n", "decimal comma"),
        ("1,5\n2,05\n", "decimal comma"),
        ("0.5,1\n#DIV/0!,2\n3.5,4\n", "line 2, column 1 is not a number"),
        ("#N/A,1\n1.5,2\n3.5,4\n", "line 1, column 1 is not a number"),
        ("0.5,1,2\n2.5,4\n1.5,2,3\n", "line 2 has 2 cells"),
        ("0,1,2\n5,3,4\n7,1,1\n", "columns' numbers, or a row of data"),
    ],
)
def test_a_message_that_names_the_cause(text, words):
    Path("R.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        read_one("R.csv")


@given(
    arrays(float, array_shapes(min_dims=2, max_dims=2), elements=st.floats(allow_nan=False)),
    st.sampled_from(" ,;\t"),
    st.sampled_from(["", "# "]),
    st.booleans(),
)
def test_whatever_savetxt_writes(values, separator, comments, has_header):
    header = separator.join(f"c{i}" for i in range(values.shape[1])) * has_header
    np.savetxt("R.txt", values, delimiter=separator, header=header, comments=comments)
    assert_array_equal(read_one("R.txt"), values)
