import shlex
import shutil
import subprocess

import pytest
from support.cli import COMMAND, Shop, model_flags, printed_command
from support.needs import require
from support.postgres import Postgres
from support.server import Say, Server, call

from treadle import Agent, tool

REFUND = call("refund", order="17")


@pytest.mark.parametrize("run_id", ["plain", "it's $(a) run; #1", "--yes"])
def test_the_printed_command_approves_once_from_any_folder(cli, shop, tmp_path_factory, run_id):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    with Server([REFUND, "Refunded."]) as server:
        flags = [*model_flags(server), *shop.flags, "--journal", "my runs.db", f"--run-id={run_id}"]
        paused = cli("run", "Go", *flags, "--instructions", "Be kind.", input="y\n")
        assert (paused.returncode, shop.ledger) == (3, [])
        assert 'refund({"order": "17"})' in paused.stderr
        first, second = (cli(*printed_command(paused.stderr), cwd=elsewhere) for _ in range(2))
    assert (first.stdout, second.stdout, shop.ledger) == ("Refunded.\n", "Refunded.\n", ["refund 17"])
    assert f"Loading {cli.folder / 'shop.py'}" in first.stderr
    assert server.requests[1].instructions == "Be kind."


def test_a_shell_restores_what_the_printed_command_has_to_escape(cli, shop):
    require(shutil.which("bash"), "bash is not installed")
    with Server([REFUND, "Refunded."]) as server:
        flags = ["--journal", "9.41\u202fAM.db", "--run-id", "it's\t\x1b[2J\\n\u00a0é1"]
        paused = cli("run", "Go", *model_flags(server), *shop.flags, *flags)
        line = paused.stderr.splitlines()[-1]
        script = f'treadle() {{ {shlex.join(COMMAND)} "$@"; }}; {line}'
        resumed = subprocess.run(["bash", "-c", script], env=cli.env, capture_output=True)
    assert line.isprintable()
    assert (resumed.stdout, shop.ledger) == (b"Refunded.\n", ["refund 17"])


def test_new_instructions_are_refused_since_a_run_keeps_its_own(cli, shop):
    with Server([REFUND, "Done."]) as server:
        run = ["run", "Go", *model_flags(server), *shop.flags, "--run-id", "r", "--instructions"]
        cli(*run, "Be kind.")
        assert "--instructions" not in printed_command(cli(*run, "Be curt.").stderr)
        refused = cli("resume", "r", "--yes", "--instructions", "Be curt.")
        assert (refused.returncode, "keeps the instructions" in refused.stderr, shop.ledger) == (2, True, [])
        assert cli("resume", "r", "--yes", "--instructions", "Be kind.").stdout == "Done.\n"


def test_calls_are_answered_one_at_a_time_and_a_denial_carries_its_reason(cli, shop):
    with Server([[REFUND, call("refund", order="18")], "Done."]) as server:
        first, second = cli.json("run", "Go", *model_flags(server), *shop.flags, "--run-id", "r")["pending"]
        assert cli.json("resume", "r", "--approve", first["id"])["pending"] == [second]
        assert cli("resume", "r", "--deny", f"{second['id']}=Too late").returncode == 0
    assert shop.ledger == ["refund 17"]
    assert "Too late" in server.requests[1].results[1]


@pytest.mark.parametrize(
    ("flag", "value", "sends", "told"),
    [("--again", "", 2, "sent"), ("--settle", "=It went: a=b", 1, "It went: a=b"), ("--deny", "", 1, "not")],
)
def test_only_a_decision_about_it_moves_a_write_that_a_crash_cut(cli, shop, flag, value, sends, told):
    with Server([call("send", to="Ann"), "Done."]) as server:
        assert cli("run", "Go", *model_flags(server), *shop.flags, "--run-id", "r").returncode == 9
        (pending,) = cli.json("resume", "r", "--yes")["pending"]
        still = cli("resume", "r", "--approve", pending["id"])
        assert (pending["reason"], still.returncode, shop.ledger) == ("unknown", 3, ["send Ann"])
        assert "--settle" in printed_command(still.stderr)
        assert cli("resume", "r", flag, pending["id"] + value).stdout == "Done.\n"
    assert len(shop.ledger) == sends
    assert told in server.requests[1].results[0]


def test_the_printed_command_raises_the_limit_and_keeps_earlier_overrides(cli, shop):
    with Server([call("echo", text="a"), REFUND, "Done."]) as server:
        stopped = cli("run", "Go", *model_flags(server), *shop.flags, "--max-steps", 1, "--run-id", "r")
        assert printed_command(stopped.stderr)[:4] == ["resume", "r", "--max-steps", "2"]
        paused = cli("resume", "r", "--max-steps", 3, "--price", "1,2")
        assert cli(*printed_command(paused.stderr)).stdout == "Done.\n"


def test_a_truncated_run_goes_on_with_a_higher_cap(cli):
    with Server([Say("Half", stop="length"), "Whole."]) as server:
        cli("run", "Go", *model_flags(server), "--max-output-tokens", 5, "--run-id", "r")
        assert cli("resume", "r", "--max-output-tokens", 500).stdout == "Whole.\n"
    assert [seen.max_output_tokens for seen in server.requests] == [5, 500]


def test_abandoning_loads_no_code_and_ends_the_run_for_good(cli, shop):
    with Server([REFUND]) as server:
        paused = cli("run", "Go", *model_flags(server), *shop.flags, "--run-id", "r")
    (cli.folder / "shop.py").unlink()
    assert cli("resume", "r", "--abandon").returncode == 0
    late = cli(*printed_command(paused.stderr))
    assert (late.returncode, shop.ledger) == (4, [])
    assert "abandoned" in late.stderr


def test_an_address_that_held_secrets_must_be_given_again(cli, shop):
    with Server([REFUND, "Done."]) as server:
        url = server.base_url() + "?key=abc"
        cli("run", "Go", "--model", "openai-chat:test", "--base-url", url, *shop.flags, "--run-id", "r")
        refused = cli("resume", "r", "--yes")
        assert (refused.returncode, "--base-url" in refused.stderr, shop.ledger) == (2, True, [])
        assert cli("resume", "r", "--yes", "--base-url", url).stdout == "Done.\n"


def test_a_module_is_never_taken_from_another_folder_unasked(cli, shop):
    (project := cli.folder / "project").mkdir()
    Shop(project)
    with Server([REFUND, "Done."]) as server:
        cli("run", "Go", *model_flags(server), "--tools", "shop", "--run-id", "r", cwd=project)
        shutil.rmtree(project)
        refused = cli("resume", "r", "--yes")
        assert (refused.returncode, "is gone" in refused.stderr, shop.ledger) == (2, True, [])
        assert cli("resume", "r", "--yes", "--tools", "shop").stdout == "Done.\n"


def test_a_programs_run_needs_its_model_named(cli, shop):
    def refund(order: str): ...

    with Server([REFUND, "Done."]) as server:
        agent = Agent(server.model(), tools=[tool(refund, effect="destructive")], journal=cli.journal)
        approve = ["resume", "r", "--approve", agent.run_sync("Go", run_id="r").pending[0].id]
        assert cli(*approve).returncode == 2
        assert cli(*approve, *model_flags(server), *shop.flags).stdout == "Done.\n"
    assert shop.ledger == ["refund 17"]


def test_a_bad_decision_changes_nothing(cli, shop):
    with Server([REFUND]) as server:
        pause = cli.json("run", "Go", *model_flags(server), *shop.flags, "--run-id", "r")["pending"][0]["id"]
        for arguments in (
            ["other"],
            ["r", "--approve", "p9"],
            ["r", "--settle", pause],
            ["r", "--approve", pause, "--deny", pause],
            ["r", "--approve", pause, "--abandon"],
        ):
            assert cli("resume", *arguments).returncode == 2
        assert cli.json("resume", "r")["pending"][0]["id"] == pause
    assert shop.ledger == []


def test_a_postgresql_journal_works_and_its_password_is_not_shown(cli, shop):
    with Postgres() as postgres, Server([REFUND, "Done."]) as server:
        url = postgres.new_database() + "?sslpassword=hunter2&application_name=shop"
        paused = cli("run", "Go", *model_flags(server), *shop.flags, "--journal", url)
        assert "hunter2" not in paused.stderr
        assert f":{postgres.password}@" not in paused.stderr
        assert "set PGPASSWORD" in paused.stderr
        assert cli(*printed_command(paused.stderr), env={"PGPASSWORD": postgres.password}).stdout == "Done.\n"
