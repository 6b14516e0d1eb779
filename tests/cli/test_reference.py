import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_command_reference_is_that_of_the_parser():
    fresh = runpy.run_path(str(DOCS / "make_reference_cli.py"))["page"]() + "\n"
    stored = (DOCS / "reference-cli.md").read_text("utf-8")
    assert stored == fresh, "Run: python docs/make_reference_cli.py > docs/reference-cli.md"
