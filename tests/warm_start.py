"""The real command in a process of its own, forked from one that has done the imports.

Those are most of a small run, and the tests make many hundreds. A test of the start itself, of a
pipeline or of the environment starts a new Python.
"""

import atexit
import gc
import json
import os
import runpy
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec

MODULES = (
    *("numpy", "typer", "h5py", "mpmath", "threadpoolctl", "rich.console", "rich.table"),
    *("llvmlite.binding", "matplotlib.figure", "matplotlib.backends.backend_svg"),
    *("concurrent.futures.thread", "csv", "zipfile"),
    *("precond_cli.cli.app", "precond_cli.cli.options", "precond_cli.cli.reports.precondition"),
    *("precond_cli.cli.reports.verify", "precond_cli.cli.reports.dumps"),
    *("precond_cli.landscape.critical_points", "precond_cli.jobs.losses"),
    *("precond_cli.formats.hdf5.read", "precond_cli.formats.hdf5.write"),
)
LONGEST_REQUEST = 1 << 17


class WarmStarter:
    """`env` is fixed for whatever Python and the libraries read as they start."""

    def __init__(self, env):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # -P keeps this file's folder, which has a package called torch, off the path.
            command = [sys.executable, "-P", __file__, str(theirs.fileno())]
            options = {"env": env, "stdin": subprocess.DEVNULL, "pass_fds": [theirs.fileno()]}
            self._server = subprocess.Popen(command, **options)
        atexit.register(self._server.wait)
        atexit.register(self._socket.close)  # This one runs first, and ends the server.

    def run(self, arguments, *, cwd, env, text):
        """As subprocess.run with capture_output."""
        request = json.dumps({"arguments": arguments, "cwd": str(cwd), "env": env}).encode()
        pipes = [os.pipe() for _ in ("stdout", "stderr", "exit code")]
        write_ends = [write_end for _, write_end in pipes]
        socket.send_fds(self._socket, [request], write_ends)
        for write_end in write_ends:
            os.close(write_end)

        def drain(read_end):
            with open(read_end, "r" if text else "rb") as pipe:
                return pipe.read()

        with ThreadPoolExecutor(len(pipes)) as pool:
            stdout, stderr, code = pool.map(drain, [read_end for read_end, _ in pipes])
        return subprocess.CompletedProcess(arguments, int(code), stdout, stderr)


def _serve(requests):
    for name in MODULES:
        if find_spec(name.partition(".")[0]):
            import_module(name)
    gc.freeze()  # Or each run would search, and so copy, all that is imported.
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, LONGEST_REQUEST, 3)
        if not message:
            return
        stdout, stderr, exit_code = descriptors
        child = os.fork()
        if child == 0:
            requests.close()
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            for descriptor in descriptors:
                os.close(descriptor)
            _become_the_command(**json.loads(message))
        _, status = os.waitpid(child, 0)
        os.write(exit_code, str(os.waitstatus_to_exitcode(status)).encode())
        for descriptor in descriptors:
            os.close(descriptor)


def _become_the_command(arguments, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    # The old ones know their files' kind and position.
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.argv = ["precond", *arguments]
    runpy.run_module("precond_cli", run_name="__main__")
    sys.exit("the command did not end its process")


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
