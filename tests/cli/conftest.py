import pytest
from support.cli import Cli, Shop


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)
