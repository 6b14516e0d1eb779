"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.real_tools import require_sandbox

import treadle
import treadle.testing
import treadle.tools

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLE = re.compile(r"(<!-- not run:[^\n]*\n)?```python\n(.*?)```", re.DOTALL)


def code_of(page):
    return "\n".join(
        code for skipped, code in EXAMPLE.findall(page.read_text(encoding="utf-8")) if not skipped
    )


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path):
    code = code_of(page)
    if "Shell(" in code:
        require_sandbox()
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    keyless = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=keyless, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                anchor
            )


@pytest.mark.parametrize(
    "module", [treadle, treadle.tools, treadle.testing], ids=lambda module: module.__name__
)
def test_every_public_name_exists_and_is_in_the_reference(module):
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    for name in module.__all__:
        assert getattr(module, name) and re.search(rf"`{name}\b", reference), name
