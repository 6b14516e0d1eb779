import pytest
from support.cli import Cli, Shop


@pytest.fixture
def cli(tmp_path, tmp_path_factory):
    cli = Cli(tmp_path)
    if cli.env.pop("PYTHONDONTWRITEBYTECODE", None):  # Each process would compile all of Treadle again.
        cli.env["PYTHONPYCACHEPREFIX"] = str(tmp_path_factory.getbasetemp() / "bytecode")
    return cli


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)
