"""An output appears whole or not at all."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from precond_cli.errors import InputError, ResourceError
from precond_cli.formats.storage import files
from precond_cli.formats.storage.atomic import Drafts, remove_litter
from precond_cli.formats.storage.targets import InputFiles, check_target
from tests.formats.forms import ENV, replacing

OUT = Path("out")


def publish(data, path="out", *, force=False):
    with replacing(path, force=force) as draft:
        draft.file.write(data)


def python(script, *arguments, **options):
    prelude = "import os, sys\nfrom precond_cli.formats.storage.atomic import *\n"
    prelude += "from tests.formats.forms import replacing\n"
    prelude += "from precond_cli.formats.storage.targets import *\nif True:"
    command = [sys.executable, "-c", prelude + script, *arguments]
    return subprocess.Popen(command, env=ENV, text=True, stdout=subprocess.PIPE, **options)


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture(params=["ordinary", "without locks or hard links"])
def file_system(request, monkeypatch):
    if request.param != "ordinary":
        monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    return request.param


@pytest.fixture
def rival():
    """Another process, halfway through writing the output. A line lets it finish."""
    script = """
        with replacing("out", force=True) as draft:
            draft.disk.write_at(b"rival", 0)
            print(flush=True)
            input()
    """
    with python(script, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("input", "overwrite the input input"),
        ("folder/../input", "overwrite the input"),
        ("hard", "overwrite the input"),
        ("soft", "overwrite the input"),
        ("folder", "is a directory"),
        ("new/", "is a directory"),
        ("missing/out", "folder missing does not exist"),
        ("input/out", "folder input does not exist"),
    ],
)
def test_targets_that_even_force_cannot_have(path, cause):
    Path("input").touch()
    os.mkdir("folder")
    os.link("input", "hard")
    os.symlink("input", "soft")
    for inputs in (["gone", "input"], InputFiles(["gone", "input"])):
        with pytest.raises(InputError, match=cause):
            check_target(path, force=True, inputs=inputs)


def test_an_existing_file_needs_force_and_a_stream_does_not():
    OUT.touch()
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="already exists"):
        check_target("out", force=False, inputs=[])
    for path, force in (("out", True), ("new", False), ("pipe", False), ("/dev/null", False)):
        check_target(path, force=force, inputs=[])


def test_a_folder_that_cannot_be_written(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Root may write anywhere.
    with pytest.raises(InputError, match="not writable"):
        check_target("out", force=False, inputs=[])


def test_redirected_standard_input_is_an_input():
    OUT.touch()
    script = """
        check_target("out", force=True, inputs=["-"])
    """
    with OUT.open() as file:
        errors = python(script, stdin=file, stderr=subprocess.PIPE).communicate()[1]
    assert "would overwrite standard input" in errors


@pytest.mark.parametrize("name", ["out", "é" * 127])
def test_nothing_shows_until_the_end(file_system, name):
    with replacing(name, force=False) as draft:
        draft.file.write(b"new")
        assert [entry for entry in os.listdir() if not entry.startswith(".")] == []
    assert Path(name).read_bytes() == b"new"
    assert os.listdir() == [name]


def test_a_failure_leaves_the_old_output():
    publish(b"old")
    with pytest.raises(KeyError), replacing("out", force=True) as draft:  # noqa: PT012
        draft.file.write(b"new")
        raise KeyError
    assert (OUT.read_bytes(), os.listdir()) == (b"old", ["out"])


def test_a_file_that_appears_meanwhile_is_kept(file_system):
    with pytest.raises(InputError, match="appeared"), replacing("out", force=False):
        OUT.write_bytes(b"theirs")
    assert (OUT.read_bytes(), os.listdir()) == (b"theirs", ["out"])


def test_a_link_stays_and_its_target_is_replaced():
    os.mkdir("store")
    os.symlink("store/real", "out")
    publish(b"old")
    publish(b"new", force=True)
    assert OUT.is_symlink()
    assert (Path("store/real").read_bytes(), os.listdir("store")) == (b"new", ["real"])


def test_permissions_follow_the_umask_or_the_old_file():
    before = os.umask(0o027)
    try:
        publish(b"old")
        assert OUT.stat().st_mode & 0o777 == 0o640
        OUT.chmod(0o604)
        publish(b"new", force=True)
        assert OUT.stat().st_mode & 0o777 == 0o604
    finally:
        os.umask(before)


@pytest.mark.parametrize("rerun", [lambda: publish(b"new"), lambda: remove_litter("out")])
def test_what_a_killed_job_leaves_is_hidden_and_the_rerun_removes_it(rival, file_system, rerun):
    rival.send_signal(signal.SIGKILL)
    rival.wait()
    assert os.listdir() == [".out.partial"]
    rerun()
    assert set(os.listdir()) <= {"out"}


def test_a_live_rival_cannot_corrupt_the_output(rival, file_system):
    with replacing("out", force=True) as draft:
        draft.disk.write_at(b"ours, ", 0)
        errors = rival.communicate("\n")[1]
        if file_system == "ordinary":
            assert OUT.read_bytes() == b"rival"
        else:
            assert "another job with the same output" in errors
            assert not OUT.exists()
        draft.disk.write_at(b"whole", 6)
    assert (OUT.read_bytes(), os.listdir()) == (b"ours, whole", ["out"])


def test_of_many_racers_without_force_exactly_one_wins():
    def race(index):
        try:
            publish(bytes([index]) * 1000)
        except InputError:
            return None
        return bytes([index]) * 1000

    with ThreadPoolExecutor(8) as pool:
        winners = list(filter(None, pool.map(race, range(32))))
    assert (winners, os.listdir()) == ([OUT.read_bytes()], ["out"])


def test_a_signal_handler_discards_the_drafts_of_busy_threads():
    script = """
        import itertools, signal, threading
        from precond_cli import process
        def work(thread):
            for index in itertools.count():
                with replacing(f"{thread}-{index % 5}", force=True) as draft:
                    draft.file.write(b"whole")
                if (thread, index) == (0, 5):
                    signal.setitimer(signal.ITIMER_REAL, 0.01)
        signal.signal(signal.SIGALRM, lambda *_: process.leave_soon(143))
        for thread in range(1, 6):
            threading.Thread(target=work, args=[thread]).start()
        work(0)
    """
    for _ in range(3):
        with python(script, stderr=subprocess.DEVNULL) as process:
            assert process.wait() == 143
        assert {path.read_bytes() for path in Path().iterdir()} == {b"whole"}


def test_a_write_that_the_disk_loses_in_the_background_is_reported(monkeypatch):
    failures = [OSError(errno.EIO, "Input/output error")]

    def fsync_failing_once(descriptor):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(files, "_WRITE_BACK_EVERY", 10)
    monkeypatch.setattr(os, "fsync", fsync_failing_once)
    with pytest.raises(ResourceError), replacing("out", force=False) as draft:
        draft.disk.write_at(bytes(100), 0)
    assert os.listdir() == []


def test_a_full_disk_leaves_the_old_output_at_whatever_point_it_fills():
    """A limit on the size of files makes real writes fail as they do on a full disk."""
    script = """
        import resource
        import numpy as np
        from precond_cli.errors import ResourceError
        from tests.formats.forms import open_output
        def write(format, groups, rows):
            with open_output("out", format, force=True) as output:
                for group in range(1 if format == "npy" else groups):
                    output.put(str(group), "P", np.ones((rows, 100)))
        def limit(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        for format in ("npy", "ark", "npz", "h5"):
            for groups, rows in ((1, 2), (2, 2000), (400, 1)):
                limit(resource.RLIM_INFINITY)
                write(format, groups, rows)
                old = open("out", "rb").read()
                for size in (0, len(old) // 2, len(old) - 1):
                    limit(size)
                    try:
                        write(format, groups, rows)
                    except ResourceError as error:
                        print(error.where, open("out", "rb").read() == old, os.listdir())
    """
    process = python(script, stderr=subprocess.PIPE)
    assert process.communicate() == (36 * "out True ['out']\n", "")
    assert process.returncode == 0


SET = ("a", "b", "c")
STRUCK_WHILE_RENAMING = """
    import signal, threading, time
    from precond_cli import process
    number, step, in_thread = map(int, sys.argv[1:])
    signal.signal(signal.SIGTERM, lambda *_: process.leave_soon(143))
    def striking(rename):
        def strike(*paths):
            global step
            rename(*paths)
            step -= 1
            if step == 0:
                signal.pthread_kill(threading.main_thread().ident, number)
                time.sleep(0.02)
        return strike
    os.replace, os.rename = striking(os.replace), striking(os.rename)
    def publish():
        with Drafts(force=True) as drafts:
            for name in "abc":
                drafts.add(name).file.write(b"new")
    if in_thread:
        threading.Thread(target=publish).start()
        time.sleep(10)
    else:
        publish()
"""


def struck_while_renaming(number, step, *, in_thread=False):
    """What the outputs hold after a signal that follows this many renames."""
    for name in SET:
        Path(name).write_text("old")
    with python(STRUCK_WHILE_RENAMING, f"{number:d}", str(step), f"{in_thread:d}") as process:
        assert process.wait() in (143, -signal.SIGKILL)
    return [Path(name).read_text() for name in SET if Path(name).exists()]


@pytest.mark.parametrize(("step", "in_thread"), [(1, False), (3, False), (4, True)])
def test_a_signal_waits_for_the_last_rename(step, in_thread):
    assert struck_while_renaming(signal.SIGTERM, step, in_thread=in_thread) == ["new"] * 3
    assert sorted(os.listdir()) == [*SET]


@pytest.mark.parametrize(("step", "left"), [(2, ["old"]), (3, ["new"]), (4, ["new", "new"])])
def test_even_sigkill_leaves_no_mixed_set(step, left):
    assert struck_while_renaming(signal.SIGKILL, step) == left


@pytest.mark.parametrize("old", [SET, ("b",), ()])
def test_a_failed_rename_undoes_the_others(file_system, old):
    for name in old:
        Path(name).write_text("old")
    drafts = Drafts(force=bool(old))
    *_, last = map(drafts.add, SET)
    os.unlink(last.name)
    with pytest.raises(InputError, match="temporary file was removed"), drafts:
        pass
    assert {path.name: path.read_text() for path in Path().iterdir()} == dict.fromkeys(old, "old")
