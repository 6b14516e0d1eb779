import pytest
from support.real_tools import require_sandbox


@pytest.fixture
def workspace(tmp_path):
    require_sandbox()
    (tmp_path / "outside.txt").write_text("private")
    folder = tmp_path / "workspace"
    folder.mkdir()
    (folder / "notes.txt").write_text("hello\n")
    return folder
