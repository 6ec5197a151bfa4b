"""The commands of docs/tutorial.md, run as printed, against its outputs and its claims."""

import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "tutorial.md").read_text()
NUMBER = re.compile(r"-?\d[\d,]*\.?\d*")


def commands_under(heading):
    """Each command, and the lines shown below it."""
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    blocks = re.findall(r"```console\n\$ (.*?)```", section.replace("\\\n", ""), re.S)
    return [block.splitlines() for block in blocks]


def split(line):
    """The words and the numbers, without the times."""
    line = re.sub(r" [\d.]+ [µm]?s$", "", line)
    figures = [float(text.replace(",", "")) for text in NUMBER.findall(line)]
    return NUMBER.sub("#", line).split(), figures


def column(lines, name):
    """The numbers under this heading of a table."""
    rows = [re.split(r"  +", line.strip()) for line in lines]
    top = next(i for i, row in enumerate(rows) if name in row)
    cells = [row[rows[top].index(name)] for row in rows[top + 1 : lines.index("", top)]]
    return [float(cell.strip("()").replace(",", "")) for cell in cells]


@pytest.fixture
def follow(precond):
    """Run a section, and return the lines that each of its commands printed."""
    Path("sample_data").symlink_to(ROOT / "sample_data")

    def run(heading):
        outputs = []
        for command, *shown in commands_under(heading):
            done = precond.shell(command)
            assert (done.returncode, done.stderr) == (0, "")
            assert "wider --lr" not in done.stdout  # Each best rate lies inside its list.
            outputs.append(done.stdout.splitlines())
            printed = [split(line) for line in outputs[-1]]
            for words, figures in map(split, shown):
                # Training near the largest stable rate magnifies a processor's rounding.
                near = pytest.approx(
                    figures, rel=0.1 if re.search("2-8-1|2-16-1|relu", command) else 1e-3
                )
                assert (words, near) in printed, done.stdout
        return outputs

    return run


def test_a_saddle_and_its_escape(follow):
    stuck, escaped = follow("A saddle and its escape")
    assert "  verdict        saddle" in stuck
    assert any(line.startswith("  verdict        minimum") for line in escaped)


def test_trained_networks_are_not_at_minima(follow):
    (lines,) = follow("Are trained networks at minima?")
    assert column(lines, "ratio")[0] < 0.3
    assert Path("ratio.png").stat().st_size


def test_flatter_points_do_not_generalise_better(follow):
    (lines,) = follow("Do small batches generalise better?")
    sharpness, held_out = column(lines, "sharpness"), column(lines, "held-out")
    assert sharpness == sorted(sharpness)
    assert held_out[0] > held_out[-1]


def test_momentum_crosses_a_shallow_dip(follow):
    (lines,) = follow("Momentum crosses a shallow dip")
    x = np.linspace(-10, 10, 200_001)
    lowest = x[(x**2 / 10 + np.sin(2 * x) / 3).argmin()]
    (plain, some, much), steps = column(lines, "at"), column(lines, "steps")
    assert plain == some > 2
    assert much == pytest.approx(lowest, abs=1e-3)
    assert steps[1] < steps[0] < steps[2]


def test_small_against_full_batches(follow):
    same_epochs, same_steps, _ = follow("Small against full batches")
    small, full = column(same_epochs, "loss")
    small_sharpness, full_sharpness = column(same_epochs, "sharpness")
    assert 2.5 < full / small < 4
    assert small_sharpness < full_sharpness
    assert column(same_steps, "loss")[0] < small
    assert column(same_steps, "sharpness")[0] <= small_sharpness


def test_preconditioned_against_plain_sgd(follow):
    scaled, even = follow("Preconditioned against plain SGD")
    data = np.load(ROOT / "sample_data" / "scaled.npz")
    assert data["x"].std(axis=0) == pytest.approx([10, 3, 1, 0.3], rel=0.15)
    noise = np.linalg.lstsq(np.column_stack([data["x"], np.ones(256)]), data["y"])[1][0] / 256
    assert noise == pytest.approx(0.01, rel=0.01)
    plain, kaldi, *_ = column(scaled, "loss")
    assert plain / 2 < kaldi < plain
    assert max(column(scaled, "worst")[2:]) < min(2 * noise, plain / 100)
    assert column(even, "loss") == pytest.approx([noise, noise], rel=0.01)
