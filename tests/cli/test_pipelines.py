"""The command in pipelines, with real pipes."""

import io
import os
import pty
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.formats.forms import ARK, FORMS, clean, kaldi_binary, npy, read_all, read_one

pytestmark = pytest.mark.timeout(60)

R = clean(12, 5)
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture
def P(precond):
    """The result for R.npy, from file to file."""
    npy("R.npy", R)
    precond("precondition", "R.npy", "-o", "clean.npy")
    return np.load("clean.npy")


def run(precond, script):
    done = precond.shell(script)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    "script",
    [
        "cat R.npy | precond precondition - -o - | cat > P",
        "precond precondition - -o - < R.npy > P",
        "precond precondition <(cat R.npy) -o >(cat > P); wait $!",
        "precond precondition /dev/stdin -o /dev/stdout < <(cat R.npy) | cat > P",
        "mkfifo i o; cat R.npy > i & cat o > P & precond precondition i -o o && wait && test -p o",
    ],
)
def test_every_kind_of_pipe_gives_the_same_bytes_as_files(precond, P, script):
    run(precond, script)
    assert Path("P").read_bytes() == Path("clean.npy").read_bytes()


@pytest.mark.parametrize("form", ["hdf5-gzip", "npz", "safetensors", "npy-fortran", "kaldi-text"])
def test_other_formats_arrive_through_a_pipe(precond, P, form):
    FORMS[form]("dump", R)
    run(precond, "cat dump | precond precondition - -o P.npy")
    assert_array_equal(np.load("P.npy"), P)


@pytest.mark.parametrize("format", ["npy", "ark"])
def test_each_result_is_written_as_soon_as_it_is_ready(precond, P, format):
    sent, expected = Path("R.npy").read_bytes(), Path("clean.npy").read_bytes()
    if format == "ark":
        sent, expected = kaldi_binary("utt", R), kaldi_binary("utt", P)
    with precond.start("precondition", "-", "-o", "-", "--format", format, **PIPES) as process:
        for _ in range(3):
            process.stdin.write(sent)
            process.stdin.flush()
            assert process.stdout.read(len(expected)) == expected
        assert process.communicate()[0] == b""
    assert process.returncode == 0


def test_records_larger_than_the_pipe_and_the_memory_limit(precond):
    npy("R.npy", clean(40, 100, 200), clean(20_000, 50), clean(50, 20_000))
    limit = "--max-memory 16M --threads 2"
    run(precond, f"cat R.npy | precond precondition - -o - {limit} | cat > P")
    assert [record["passed"] for record in precond.json("verify", "R.npy", "P")] == 42 * [True]


@pytest.mark.parametrize("format", ["npy", "ark", "h5", "npz"])
def test_the_output_pipes_into_verify(precond, format):
    np.savez("R.npz", a=R, b=R.T)
    # A container brings its settings along, and the others must be told them.
    told = "--alpha 4" if format in ("npy", "ark") else ""
    writer = f"precond precondition R.npz --alpha 4 -o - --format {format}"
    done = run(precond, f"{writer} | precond verify R.npz - --json {told}")
    assert done.stdout.count('"passed": true') == 2


def test_an_unnamed_matrix_pipes_into_verify(precond):
    npy("R.npy", R)
    for format in ("npy", "ark"):
        writer = f"precond precondition R.npy -o - --format {format}"
        assert '"passed": true' in run(precond, f"{writer} | precond verify R.npy - --json").stdout


def test_it_sits_in_a_kaldi_pipe(precond):
    run(precond, f"cat '{ARK}/compressed.ark' | precond precondition - -o - --format ark | cat > P")
    assert list(read_all("P")) == ["utt1", "utt2", "utt3"]
    precond("verify", ARK / "compressed.npz", "P")


def test_stdout_holds_only_arrays_and_the_report_goes_to_stderr(precond, P):
    done = precond("precondition", "R.npy", "-o", "-", "--json", text=False)
    assert done.stdout == Path("clean.npy").read_bytes()
    assert b'"rows": 12' in done.stderr


def test_devices_and_redirected_files_are_written_to_and_never_replaced(precond, P):
    assert "12 rows" in precond("precondition", "R.npy", "-o", "/dev/null").stdout
    assert stat.S_ISCHR(os.stat("/dev/null").st_mode)
    run(precond, "cp R.npy log; precond precondition R.npy -o /dev/stdout >> log")
    assert_array_equal(list(read_all("log").values()), [R, P])


@pytest.mark.parametrize("ending", ["R.npy -o - >> R.npy", "- -f -o R.npy < R.npy"])
def test_a_redirection_cannot_overwrite_the_input(precond, ending):
    npy("R.npy", R)
    done = precond.shell(f"precond precondition {ending}")
    assert (done.returncode, "overwrite" in done.stderr) == (2, True)
    assert_array_equal(read_one("R.npy"), R)


@pytest.mark.parametrize(("stream", "arguments"), [("stdout", "R.npy -o -"), ("stdin", "-")])
def test_arrays_never_go_to_or_come_from_a_terminal(precond, stream, arguments):
    npy("R.npy", R)
    controller, terminal = pty.openpty()
    with open(controller), open(terminal):
        process = precond.start("precondition", *arguments.split(), **PIPES | {stream: terminal})
        assert b"terminal" in process.communicate()[1]
    assert process.returncode == 2


@pytest.mark.parametrize("arguments", ["-o -", "-o - --format h5", "--json"])
def test_a_closed_pipe_exits_141_in_silence(precond, arguments):
    npy("R.npy", clean(5000, 12, 5))
    with precond.start("precondition", "R.npy", *arguments.split(), **PIPES) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.parametrize("keep", [0, 100, 300, 500])
def test_a_pipe_that_ends_early_is_an_error_and_leaves_no_output(precond, keep):
    records = io.BytesIO()
    np.save(records, R)
    np.save(records, R)
    sent = records.getvalue()[:keep]
    done = precond("precondition", "-", "-o", "out.h5", input=sent, text=False, code=2)
    assert (b"truncated" if keep else b"empty") in done.stderr
    assert os.listdir() == []
