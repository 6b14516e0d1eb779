import json
from types import SimpleNamespace

import pytest

from treadle.cli import main


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def treadle(journal, capsys):
    """Run the command on the test's journal."""

    def run(*arguments):
        status = main([*map(str, arguments), "--journal", str(journal)])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, json=lambda: json.loads(out))

    return run
