"""One page on this machine's GPU: the hardware, the commit, the GPU tests and a short benchmark.

Run `make gpu-report`, or `python -m tests.gpu_report` in the project's folder.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS = 450
SHARE_OF_TESTS = 0.6
BENCHMARKS = "gpu_quick", "gpu_opening", "optimizer_steps"
LIBRARIES = "cupy", "numpy", "numba", "torch", "jax", "typer"
MOST_PROCESSES = 6  # Each has its own CUDA context, of some hundreds of megabytes.
MOST_FAILURES_LISTED = 20
PYTEST = sys.executable, "-m", "pytest", "-m", "gpu", "--color=no", "-p", "no:cacheprovider"

DESCRIBE_GPU = """
import sys
from precond_cli.devices.opening import open_gpu
from precond_cli.errors import GpuError

try:
    runtime = open_gpu(0).xp.cuda.runtime
except GpuError as error:
    sys.exit(str(error))
facts = runtime.getDeviceProperties(0)
print(
    f"{facts['name'].decode()}, {facts['totalGlobalMem'] / 2**30:.0f} GiB,",
    f"compute capability {facts['major']}.{facts['minor']},",
    f"CUDA runtime {runtime.runtimeGetVersion()}, driver {runtime.driverGetVersion()}",
)
"""


class Ran(NamedTuple):
    output: str
    code: int | None  # None if the time ran out.


class Section(NamedTuple):
    text: str
    is_good: bool


def run_until(deadline, *command):
    """What it printed is kept even if the deadline ends it."""
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        return Ran("", None)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run(command, cwd=ROOT, timeout=seconds, check=False, **streams)
        output, code = done.stdout, done.returncode
    except subprocess.TimeoutExpired as expired:
        output, code = expired.stdout or b"", None
    return Ran(output.decode(errors="replace"), code)


def commit_of_checkout(deadline):
    if not (ROOT / ".git").exists():
        return "unknown: this copy has no git history, and --commit was not given"
    describe = "git", "describe", "--always", "--exclude=*", "--dirty= with uncommitted changes"
    return run_until(deadline, *describe).output.strip()


def machine(gpu, commit):
    versions = {each.name.lower(): each.version for each in metadata.distributions()}
    software = [f"Python {platform.python_version()}"]
    software += [f"{name} {versions[name]}" for name in versions if is_named_library(name)]
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    facts = {
        "Commit": commit,
        "Date": time.strftime("%Y-%m-%d"),
        "GPU": gpu,
        "CPU": f"{cores} cores, {processor[1] if processor else platform.machine()}",
        "Software": ", ".join(software),
    }
    return "\n".join(f"- **{name}:** {fact}" for name, fact in facts.items())


def is_named_library(name):
    return name in LIBRARIES or name.startswith("cupy-")


def gpu_tests(deadline, log):
    """A process for each file, so that it needs no plug-in and a crash costs only that file."""
    listing = run_until(deadline, *PYTEST, "--collect-only", "-q", "tests")
    tests = re.findall(r"^(\S+\.py::.*)$", listing.output, re.M)
    unread = re.findall(r"^ERROR (\S+\.py)", listing.output, re.M)
    files = Counter(test.partition("::")[0] for test in tests)
    longest_first = [file for file, _ in files.most_common()]
    with ThreadPoolExecutor(min(MOST_PROCESSES, len(os.sched_getaffinity(0)))) as pool:
        runs = list(pool.map(lambda file: run_until(deadline, *PYTEST, "-v", file), longest_first))
    output = "\n".join(ran.output for ran in runs)
    log.write_text(listing.output + output, encoding="utf-8")

    outcomes = dict(re.findall(r"^(\S+\.py::.*?) (PASSED|FAILED|ERROR|SKIPPED)", output, re.M))
    counts = Counter(outcomes.values())
    failed = [test for test, outcome in outcomes.items() if outcome in ("FAILED", "ERROR")]
    unfinished = len(tests) - len(outcomes)
    lines = [
        f"{counts['PASSED']} passed, {len(failed)} failed, {counts['SKIPPED']} skipped and "
        f"{unfinished} unfinished. The whole output is in `{log.name}`.\n"
    ]
    lines += [f"- Failed: `{test}`" for test in failed[:MOST_FAILURES_LISTED]]
    if len(failed) > MOST_FAILURES_LISTED:
        lines.append(f"- Failed: {len(failed) - MOST_FAILURES_LISTED} more")
    lines += [f"- Could not be imported: `{file}`" for file in unread]
    is_good = counts["PASSED"] > 0 and not (failed or unfinished or unread)
    return Section("\n".join(lines), is_good)


def benchmark(deadline, name):
    ran = run_until(deadline, sys.executable, "-m", "tests.benchmarks", name)
    tables = "".join(re.findall(r"^.+\n\n(?:\|.*\n)+\n?", ran.output, re.M)).strip()
    if ran.code is None:
        return Section(f"{tables}\n\n`{name}` ran out of time.", is_good=False)
    if ran.code != 0:
        cause = "\n".join(ran.output.splitlines()[-5:])
        return Section(f"{tables}\n\n`{name}` failed:\n\n```\n{cause}\n```", is_good=False)
    return Section(tables, is_good=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_report", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "build/gpu-report.md")
    parser.add_argument("--commit", help="for a copy without git history")
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="the time limit")
    options = parser.parse_args()
    start = time.monotonic()
    deadline = start + options.seconds

    gpu = run_until(deadline, sys.executable, "-c", DESCRIBE_GPU)
    description = gpu.output.strip().rpartition("\n")[2]
    if gpu.code != 0:
        sys.exit(f"There is no usable GPU: {description or 'it did not open in time'}")
    facts = machine(description, options.commit or commit_of_checkout(deadline))
    options.output.parent.mkdir(parents=True, exist_ok=True)

    print("Running the GPU tests.", flush=True)
    log = options.output.with_name(f"{options.output.stem}-tests.log")
    tests = gpu_tests(start + SHARE_OF_TESTS * options.seconds, log)
    benchmarks = []
    for name in BENCHMARKS:
        print(f"Running the benchmark {name}.", flush=True)
        benchmarks.append(benchmark(deadline, name))

    parts = ["# precond on this GPU", facts, "## Tests", tests.text, "## Benchmark"]
    parts += [section.text for section in benchmarks]
    parts.append(f"The report took {time.monotonic() - start:.0f} s.")
    options.output.write_text("\n\n".join(part.strip() for part in parts) + "\n", encoding="utf-8")
    print(f"Wrote {options.output}.")
    if not all(section.is_good for section in (tests, *benchmarks)):
        sys.exit("Something failed or did not finish: see the report.")


if __name__ == "__main__":
    main()
