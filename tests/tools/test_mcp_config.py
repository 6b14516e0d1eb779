import json
import sys

import pytest
from mcp_servers import unruly
from support.real_tools import use

from treadle import ConfigError
from treadle.tools import MCP


@pytest.fixture
def entry(tmp_path):
    return {"command": sys.executable, "args": [unruly.__file__, str(tmp_path / "calls.log")]}


@pytest.fixture
def load(tmp_path):
    def load(servers, encoding="utf-8", newline="\n", **options):
        text = json.dumps({"mcpServers": servers}, indent=2, ensure_ascii=False)
        (tmp_path / "mcp.json").write_text(f"\n{text}\n\n", encoding, newline=newline)
        return MCP.from_config(tmp_path / "mcp.json", **options)

    return load


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_gives_the_same_server_however_it_was_saved(load, entry, encoding, newline):
    with load({"café": entry | {"env": {"CITY": "Zürich"}}}, encoding, newline) as servers:
        assert json.loads(use(servers, "env").result)["CITY"] == "Zürich"


def test_a_file_in_a_code_page_is_refused_with_the_fix(load, entry):
    with pytest.raises(ConfigError, match="Save it as UTF-8"):
        load({"café": entry}, "cp1252")


def test_each_server_has_its_own_settings_and_clashes_get_its_name(load, entry):
    servers = {
        "a": entry | {"trust": True, "only": ["echo"], "autoApprove": []},
        "b": entry,
        "off": {"command": "${UNSET}", "disabled": True},
    }
    with load(servers, only=["echo", "pid"]) as tools:
        assert [each.effect for each in tools] == ["read", "destructive", "destructive"]
        assert [use(tools, name).outcome for name in ("a_echo", "b_echo", "pid")] == ["ok"] * 3


def test_variables_are_filled_in_and_numbers_become_text(load, entry, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "t")
    env = {"A": "x${TEST_TOKEN}", "B": "${UNSET:-d}", "C": 8080, "D": "$TEST_TOKEN"}
    with load({"a": entry | {"env": env}}) as servers:
        seen = json.loads(use(servers, "env").result)
    assert [seen[name] for name in env] == ["xt", "d", "8080", "$TEST_TOKEN"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"mcpServers": {\n"a": {},}}', "line 2.*trailing commas"),
        ('{"mcpServers": {"a": {"command": "x", "timeout": NaN}}}', "above 0, not nan"),
        ("[]", "needs the form"),
        ("[" * 100_000, "can't be used"),
        ('{"mcpServers": {"a": {}}}', "server 'a'.*`command` or a `url`"),
        ('{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' is given twice"),
        ('{"mcpServers": {"a": {"command": "x", "trust": "false"}}}', "server 'a'.*trust"),
        ('{"mcpServers": {"a": {"command": "x", "args": "-y"}}}', "server 'a'.*args"),
        ('{"mcpServers": {"a": {"command": "${UNSET}"}}}', "UNSET is not set"),
        ('{"mcpServers": {"a": {"url": "example"}}}', "begins with http"),
    ],
    ids=lambda value: value[:40],
)
def test_a_faulty_file_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(ConfigError, match=f"mcp.json.*{cause}"):
        MCP.from_config(tmp_path / "mcp.json")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"mcp\.json can't be read"):
        MCP.from_config(tmp_path / "mcp.json")
