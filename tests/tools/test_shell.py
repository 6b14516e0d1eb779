import pytest
from support.real_tools import agent_for, git, require_sandbox, use

from treadle import Agent, ConfigError
from treadle.testing import ScriptedModel, call
from treadle.tools import Shell


@pytest.fixture(autouse=True)
def _sandbox():
    require_sandbox()


@pytest.mark.parametrize(
    ("options", "status"), [({}, "done"), ({"write": True}, "paused"), ({"network": True}, "paused")]
)
def test_a_shell_that_can_change_something_needs_approval(tmp_path, options, status):
    agent = Agent(ScriptedModel([call("shell", command="true"), "Done."]), tools=[Shell(tmp_path, **options)])
    assert agent.run_sync("Go.").status == status


def test_a_failing_command_gives_its_status_and_both_streams(tmp_path):
    done = use(
        Shell(tmp_path, write=True), "shell", command="echo out; printf 'caf\\xc3\\xa9 \\xff' >&2; exit 3"
    )
    assert (done.outcome, done.result) == ("error", "Exit status 3.\nout\ncafé \ufffd")


def test_a_command_that_reads_its_input_does_not_wait(tmp_path):
    assert use(Shell(tmp_path), "shell", command="cat").result == "(no output)"


@pytest.mark.parametrize(
    ("command", "cause"), [("a\0b", "NUL"), ("x" * 200_000, "smaller")], ids=["nul", "long"]
)
def test_a_command_that_cannot_be_passed_on_is_refused(tmp_path, command, cause):
    done = use(Shell(tmp_path, write=True), "shell", command=command)
    assert (done.outcome, cause in done.result) == ("error", True)


def test_allowed_commands_run_with_their_quoted_arguments(tmp_path):
    git(tmp_path, "init")
    (tmp_path / "a b").touch()
    shell = Shell(tmp_path, allow=["ls", "git status"])
    assert use(shell, "shell", command="ls 'a b'").result == "a b\n"
    assert use(shell, "shell", command="git  status --short").result == '?? "a b"\n'


@pytest.mark.parametrize(
    "command",
    [
        *("touch x", "ls; touch x", "ls ; touch x", "ls && touch x", "ls | touch x", "ls\ntouch x", "ls > x"),
        *("ls $(touch x)", "ls `touch x`", "ls <(touch x)", "A=1 touch x", "git init x", "git", "", "ls '"),
        *("git -C . init x", "./ls x", "lsx x"),
    ],
)
def test_nothing_gets_past_the_allow_list(tmp_path, command):
    (tmp_path / "ls").write_text("#!/bin/sh\ntouch x")
    (tmp_path / "ls").chmod(0o755)
    done = use(Shell(tmp_path, write=True, allow=["ls", "git status"]), "shell", command=command)
    assert done.outcome == "error"
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"allow": "ls"}, "is a list"),
        ({"allow": [" "]}, "start of a command"),
        ({"read": "/usr"}, "is a list"),
        ({"read": ["/"]}, "holds everything"),
        ({"read": ["no-such-folder"]}, "not a folder"),
        ({"write": "false"}, "true or false"),
        ({"timeout": 0}, "above 0"),
    ],
)
def test_a_slip_in_the_options_is_an_error(tmp_path, options, cause):
    with pytest.raises(ConfigError, match=cause):
        Shell(tmp_path, **options)


def test_a_reading_and_a_writing_shell_go_together(tmp_path):
    (folder := tmp_path / "app").mkdir()
    replies = call("app_shell", command="touch a"), call("app_shell_write", command="touch b")
    agent_for([Shell(folder), Shell(folder, write=True)], *replies).run_sync("Go.")
    assert [path.name for path in folder.iterdir()] == ["b"]
