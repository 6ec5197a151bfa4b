"""Tables as programs and people save them: the same matrix, or a message that names the cause."""

import csv
import io
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal

from precond_cli.errors import InputError
from precond_cli.formats.inputs import open_array
from precond_cli.formats.labels import read_labels
from precond_cli.formats.storage import text as text_module
from tests.formats.forms import piped, read_all, read_one

R = [[0.5, -1.25, 3], [2.5, 4, 1e-3]]


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1.25,3\n2.5,4,1e-3",
        "\ufeffa;b;c\r\n\r\n0.5;-1.25;3\r\n2.5;4;1E-03\r\n\r\n",
        "a\tb b\tc\r0.5\t-1.25\t3\r2.5\t4\t.001\r",
        "# made by hand\n# a b c\n  0.5  -1.25 3\n2.5 4 0.001\n",
        ",0,1,2\n0,0.5,-1.25,3.0\n1,2.5,4.0,0.001\n",
        "0,1,2\n0.5,-1.25,3.0\n2.5,4.0,0.001\n",
        '"a" "b" "c"\n"first" 0.5 -1.25 3\n"second" 2.5 4 0.001\n',
        'sep=,\n"a, b",c,d,\n"0.5", -1.25, 3,\n2.5,4,0.001,\n',
        ",a,b,c\n##er,0.5,-1.25,3\n##ing,2.5,4,0.001\n",
        " a b c\nthe 0.5 -1.25 3\n# 2.5 4 0.001\n",
        "\ta\tb\tc\n#\t0.5\t-1.25\t3\n# 2\t2.5\t4\t0.001\n# the end\n",
        ",a,b,c\nx;y,0.5,-1.25,3\nx;z|,2.5,4,0.001\n",
        ",Unnamed: 0,a,b,c\n0,0,0.5,-1.25,3\n1,1,2.5,4,0.001\n",
        ",UNNAMED: 0.1,unnamed: 0,A,B,C\n0,0,7,0.5,-1.25,3\n1,1,4,2.5,4,0.001\n",
        ",,a,b,c\nu,1,0.5,-1.25,3\nu,2,2.5,4,0.001\n",
        ",2019,2020,2021\n0,0.5,-1.25,3\n1,2.5,4,0.001\n",
        '"","V1","V2","V3"\n"1",0.5,-1.25,3\n"2",2.5,4,0.001\n',
        "a\tb\tc\n1\t0.5\t-1.25\t3\n2\t2.5\t4\t0.001\n",
        ",a,b,c\nin,0.5,-1.25,3\ntotal,2.5,4,0.001\n",
        "Na,Cl,inf\n0.5,-1.25,3\n2.5,4,0.001\n",
        "#a,b,c\n0.5,-1.25,3\n2.5,4,0.001\n#that is all\n",
        "# 2019,2020,2021\n0.5,-1.25,3\n2.5,4,0.001\n",
        "# name: X\n# type: matrix\n# rows: 2\n# columns: 3\n 0.5 -1.25 3\n 2.5 4 0.001\n\n\n",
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
        ("sep=;\n", "text without a table"),
        # A header or a row.
        ("2019,2020,2021\n0.5,1.5,2.5\n3.5,4.5,5.5\n", "line 1 could be the columns' names"),
        ("2021,2020,2019\n5,1,2\n3,4,5\n", "line 1 could be the columns' names"),
        ("10,20,30\n0.5,1,2.5\n3.5,4,5.5\n", "line 1 could be the columns' names"),
        ("0\n0.5\n-1.5\n", "line 1 could be the columns' numbers"),
        ("0\n5\n-1\n", "line 1 could be the columns' numbers"),
        ("7\n0.5\n-1.5\n", "line 1 could be the columns' names"),
        ("0,1\n0.1,0.995\n0.2,0.98\n", "line 1 could be the columns' numbers"),
        ("My results\n0.5 1.5 2.5\n3.5 4.5 5.5\n", "line 1 is text"),
        (",a,a\n,0,1\n0,0.5,1.5\n1,2.5,3.5\n", "line 2 has no index"),
        ("Results,,\na,b,c\n0.5,1.5,2.5\n", "lines 1 and 2 are both text"),
        (",a,b\nx,0.5,1.5\ny,2.5,3.5\nTotal,3,5\n", "line 4, Total, could be a row, or a summary"),
        # A row that would vanish.
        ("a,b\n0.5,1.5\n,\n2.5,0.25\n", "line 3 has only empty cells"),
        ("a\tb\n0.5\t1.5\n2.5\t0.25\n\t\n", "line 4 has only empty cells"),
        (";\n0.5;1.5\n2.5;0.25\n", "line 1 has only empty cells"),
        ('a\n0.5\n""\n1.5\n', "line 3, column 1 is an empty cell"),
        ("NA,NA\n0.5,1.5\n2.5,0.25\n", "line 1, column 1 is not a number"),
        ("0.5\n1.5\n#####\n", "line 3, column 1 is not a number"),
        ("0.5,1.5\n2.5,3.5\n# 4.5,5.5\n", "line 3 could be a comment, or a row"),
        (',a\n",0.5\nx,1.5\ny,1.5\nz,1.5\n",2.5\n', "line 2 opens a quote"),
        # A second block.
        ("0.5 1.5\n\n\n2.5 3.5\n", "line 2 is empty, so line 4 could begin another table"),
        ("# a b\n0.5 1.5\n# a b\n2.5 3.5\n", "line 3 is a comment, so line 4"),
        ("a,b\n0.5,1.5\na,b\n2.5,3.5\n", "line 3 is text"),
        (",0,1\n0,0.5,1.5\n,0,1\n0,2.5,3.5\n", "line 3 could be the header of another"),
        (",a,b\n0,0.5,1.5\n,7,8\n0,2.5,3.5\n", "line 3 could be the header of another"),
        ("0,1,2\n" + 150 * "0.5,1.5,2.5\n" + "0,1,2\n", "line 152 could be the header"),
        ("# name: S\n# type: sparse matrix\n# nnz: 2\n2 1 0.5\n1 2 1.5\n", "Octave's sparse"),
        # An index or data.
        ("a,b\n0.5,1.5,2.5\n3.5,4.5,5.5\n", "line 1 is text"),
        ('"","X","a"\n"1",1,0.5\n"2",2,1.5\n', "column 2 numbers the rows"),
        (",level_0,a\n0,8,0.5\n1,3,1.5\n", "column 2 numbers the rows"),
        ("".join(f"0.5,{n}\n" for n in range(5)), "column 2 numbers the rows"),
        ("a,Unnamed: 0,b\n0.5,4,1.5\n2.5,2,3.5\n", "gives column 2 no name"),
        (",,Title\n0.5,4.5,1.5\n2.5,2.5,3.5\n", "gives column 2 no name"),
        ("0.5,1.5,\n2.5,3.5,\n", "line 1, column 3 is an empty cell"),
        ("a,b,\n" + 150 * "0.5,1.5,\n" + "0.5,1.5,7\n", "line 152 has a cell that has no name"),
        ("1.5D+00 2.5D-01\n-3.5D+00 1.25D+00\n", "line 1, column 1 has Fortran's exponent"),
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
    header = separator.join(f"c{i}" for i in range(values.shape[1])) if has_header else ""
    np.savetxt("R.txt", values, delimiter=separator, header=header, comments=comments)
    assert_array_equal(read_one("R.txt"), values)


@pytest.mark.parametrize(
    "text",
    [
        "1,2,3\n4,5,6\n",
        "2 0\n0 0.5\n",
        "0 0\n0.1 0.2\n",
        "1,2\n3,3.5\n3,6.5\n",
        "0\n1\n1\n",
        "4,1,2\n1,3.5,0.5\n2,0.5,2.5\n",
    ],
)
def test_a_first_row_of_whole_numbers_like_the_others_is_a_row(text):
    Path("R.csv").write_text(text)
    assert_array_equal(read_one("R.csv"), np.loadtxt(io.StringIO(text.replace(",", " ")), ndmin=2))


def test_what_was_left_out_is_said():
    Path("R.csv").write_text("# made today\n,,a,b\nu,1,0.5,1.5\nu,2,2.5,3.5\n# the end\n")
    with open_array("R.csv", notify=pytest.fail) as array:
        assert array.left_out == "the header in line 2, 2 index columns, 2 comments"


def test_columns_by_name():
    Path("t.csv").write_text(",a,b,Token,c,c\n0,0.5,1.5, the,1,2\n1,2.5,3.5,,3,4\n")
    assert_array_equal(read_one("t.csv:a", min_dims=1), [0.5, 2.5])
    assert_array_equal(read_one("t.csv:b", min_dims=1), [1.5, 3.5])
    assert read_labels("t.csv:Token").values.tolist() == [" the", ""]
    with pytest.raises(InputError, match="no column is called token; the table has a, b, Token"):
        read_labels("t.csv:token")
    with pytest.raises(InputError, match="columns 5 and 6 are both called c"):
        read_one("t.csv:c", min_dims=1)


def test_all_columns_beside_an_index():
    Path("t.csv").write_text(",a,b\n0,0.5,1.5\n1,2.5,3.5\n")
    columns = read_all("t.csv", min_dims=1, by_column=True)
    assert {name: list(values) for name, values in columns.items()} == {
        "a": [0.5, 2.5],
        "b": [1.5, 3.5],
    }


LABELS = (
    *(
        "the",
        "##er",
        "#",
        "# x",
        "#1",
        "#N/A",
        "NA",
        "nan",
        "1",
        "2.5",
        "-3",
        "",
        " ",
        " is",
        "a b",
    ),
    *(",", ";", "|", "\t", '"', 'a"b', "'", "\n", "é", "\u3000", "\u2028", "sep=,", "[CLS]", "0,5"),
)
NAMES = ("a", "B", "x y", "#n", "n#", "Na", "f(a,b)", "p;q", "é", "2x", "2019", "NA", "'", 'in"')


def random_table(chance):
    """Text as pandas, R and spreadsheets write it, with its matrix."""
    rows, columns = chance.randint(1, 7), chance.randint(1, 4)
    cells = [[round(chance.gauss(0, 3), 4) + 1e-5 for _ in range(columns)] for _ in range(rows)]
    table = [list(row) for row in cells]
    names = chance.choice([None, chance.sample(NAMES, columns), [*range(columns)]])
    if names and chance.random() < 0.7:
        labels = chance.choice([range(rows), *3 * [chance.choices(LABELS, k=rows)]])
        table = [[label, *row] for label, row in zip(labels, table, strict=True)]
        names = [*chance.choice([[""], [""], ["Unnamed: 0"], []]), *names]
    text = io.StringIO(newline="")
    writer = csv.writer(
        text,
        delimiter=chance.choice(",;\t| "),
        lineterminator=chance.choice(["\n", "\r\n", "\r"]),
        quoting=chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL]),
    )
    writer.writerows([names, *table] if names else table)
    above = chance.choice(["", "", "\ufeff", "\n", "# made by a program, on a Monday\n"])
    return above + text.getvalue() + chance.choice(["", "\n\n"]), cells


def test_a_random_table_reads_back_exactly_or_is_refused(monkeypatch):
    chance, outcomes = random.Random(0), Counter()
    for _ in range(1000):
        text, expected = random_table(chance)
        Path("R.csv").write_bytes(text.encode())
        monkeypatch.setattr(text_module, "_BYTES_AT_ONCE", chance.choice([7, 40, 1000]))
        try:
            assert read_one("R.csv").tolist() == expected, text
            outcomes["read"] += 1
        except InputError:
            outcomes["refused"] += 1
    assert outcomes["read"] > 3 * outcomes["refused"]
