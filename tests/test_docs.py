"""The manual against the product."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from precond_cli.cli import app
from tests.truth import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_OF = {"hessian": ["hessian"], "descend": ["descend", "hessian"]}


def text(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", ["README.md", "docs/commands.md", "docs/triage.md"])
def test_the_examples_print_what_is_shown(precond, page):
    Path("sample_data").symlink_to(ROOT / "sample_data")
    examples = text(ROOT / page).replace("\\\n", "")
    commands = re.findall(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", examples, re.M)
    assert len(commands) >= 3
    for command, shown in commands:
        done = precond.shell(re.sub("^python", shlex.quote(sys.executable), command))
        complaints = [line for line in done.stderr.splitlines() if ": warning: dump.h5" not in line]
        assert (done.returncode, complaints) == (int("FAIL" in shown), [])
        printed = done.stdout.splitlines()
        if "Rounding" in shown:  # Float32's errors differ from one processor to the next.
            shown, *printed = (re.sub(r"\d[\d.e+-]*", "#", part) for part in (shown, *printed))
        assert [line for line in shown.splitlines() if line not in printed] == []
    for code in re.findall(r"```python\n(.*?)```", examples, re.S):
        subprocess.run([sys.executable, "-c", code], env=precond.env, check=True)


@pytest.mark.parametrize("name", app.COMMANDS)
def test_every_option_is_grouped_and_documented(precond, name):
    pages = ["commands", *PAGES_OF.get(name, ["clusters"])]
    manual = "".join(text(ROOT / f"docs/{page}.md") for page in pages)
    parameters = app.build((name,)).commands[name].params
    options = [p for p in parameters if p.opts[0].startswith("-") and not p.hidden]
    assert [o.opts for o in options if not (o.rich_help_panel and o.help)] == []
    flags = [flag for option in options for flag in option.opts]
    assert [flag for flag in flags if not re.search(rf"[` ]{flag}(?![\w-])", manual)] == []
    shown = precond(name, "--help", env={"NO_COLOR": "1"}).stdout
    assert f"Example: precond {name}" in shown
    assert not re.search(r"<(bool|str|int|float|list)", shown + precond("--help").stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in text(PAGES[0])
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text(page)):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(target).lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
