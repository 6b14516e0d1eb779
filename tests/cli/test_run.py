import json
import os
import signal
import subprocess
import sys

import pytest
from support.cli import COMMAND, model_flags, printed_command, wait_until
from support.needs import require
from support.server import Fail, Say, Server, call

from treadle import ConfigError
from treadle.tools import Shell


def test_the_answer_goes_to_stdout_and_the_trace_to_stderr(cli):
    with Server([call("calculate", expression="(12 + 5) * 3"), call("nope"), "It is 51."]) as server:
        ran = cli("run", "What is it?", *model_flags(server))
    assert (ran.returncode, ran.stdout) == (0, "It is 51.\n")
    first, second = ran.stderr.splitlines()
    assert first == '[step 1] calculate({"expression": "(12 + 5) * 3"}) -> 51'
    assert second.startswith("[step 2] nope({}) -> error: There is no tool")
    assert list(server.requests[0].tools) == ["calculate", "word_count", "now"]
    assert server.requests[0].instructions == ""


def test_json_has_the_fields_of_a_result_but_messages(cli):
    with Server([call("word_count", text="a b"), "Two."]) as server:
        result = cli.json("run", "Count", *model_flags(server), "--run-id", "r1", "--price", "1000,2000")
    assert result.pop("calls")[0].items() >= {"tool": "word_count", "result": "2", "outcome": "ok"}.items()
    assert result == {
        "run_id": "r1",
        "status": "done",
        "reason": None,
        "text": "Two.",
        "output": "Two.",
        "partial": "Two.",
        "pending": [],
        "usage": {"input_tokens": 20, "cached_tokens": 0, "output_tokens": 10, "usd": pytest.approx(0.04)},
        "steps": 2,
    }


@pytest.mark.parametrize(
    ("step", "status", "code"),
    [
        (Fail(401, "Bad key"), "failed", 1),
        (call("refund", order="17"), "paused", 3),
        (Say("The answer is", stop="length"), "truncated", 4),
        (Say("No.", stop="refusal"), "refused", 4),
        (call("echo", text="x"), "limit", 4),
    ],
)
def test_an_unfinished_run_prints_no_answer_and_has_its_exit_status(cli, shop, step, status, code):
    with Server(lambda _: step) as server:
        command = ["run", "Go", *model_flags(server), *shop.flags, "--max-steps", 1]
        plain, as_json = cli(*command), cli(*command, "--json")
    assert (plain.returncode, as_json.returncode, plain.stdout) == (code, code, "")
    assert status in plain.stderr
    assert json.loads(as_json.stdout).items() >= {"status": status, "text": None, "output": None}.items()


def test_the_text_of_a_failed_attempt_never_reaches_stdout(cli):
    with Server([Say(["Wrong ", "start"], cut="reset"), "Right."]) as server:
        ran = cli("run", "Go", *model_flags(server))
    assert ran.stdout == "Right.\n"
    assert ran.stderr.startswith("[retry in")


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_piped_answer_is_unchanged_whatever_the_locale(cli, encoding):
    answer = "\x1b[1mgrüß 世界\r\n\u202e end "
    with Server([answer]) as server:
        assert (
            cli("run", "Go", *model_flags(server), env={"PYTHONIOENCODING": encoding}).stdout == answer + "\n"
        )


def test_the_prompt_can_come_from_stdin(cli):
    with Server(["Oui."]) as server:
        cli("run", "-", *model_flags(server), "--instructions", "Be brief.", input="\ufeffÇa va?\nEt toi?")
    assert (server.requests[0].prompts, server.requests[0].instructions) == (["Ça va?\nEt toi?"], "Be brief.")


def test_what_tools_and_their_programs_print_stays_out_of_stdout(cli):
    (cli.folder / "noisy.py").write_text(
        "import os\nprint('loading')\ndef shout():\n    print('a\\x1b[2J')\n    os.system('echo child')\n"
    )
    with Server([call("shout"), "Done."]) as server:
        ran = cli("run", "Go", *model_flags(server), "--tools", "noisy.py")
    assert ran.stdout == "Done.\n"
    assert ran.stderr.splitlines()[:3] == ["loading", "a\\u001b[2J", "child"]


@pytest.mark.parametrize(
    "command", [["run", "Go"], ["chat"], ["batch", "/dev/stdin", "--out", "/dev/stdout"]]
)
def test_what_tools_print_after_the_run_stays_out_of_stdout(cli, command):
    (cli.folder / "late.py").write_text(
        "import atexit, os\natexit.register(print, 'bye')\natexit.register(os.write, 1, b'raw')\ndef f(): ..."
    )
    with Server(["Done."]) as server:
        ran = cli(*command, *model_flags(server), "--tools", "late.py", input="Go\n")
    (line,) = ran.stdout.splitlines()
    assert "Done." in line
    assert ran.stderr.endswith("rawbye\n")


@pytest.mark.parametrize(("closing", "answer"), [("<&- 2>&-", b"Done.\n"), (">&-", b"")])
def test_a_run_works_with_its_streams_closed(cli, closing, answer):
    with Server([call("now"), "Done."]) as server:
        command = ["sh", "-c", f'exec "$@" {closing}', "sh", *COMMAND, "run", "Go", *model_flags(server)]
        ran = subprocess.run(command, env=cli.env, capture_output=True)
    assert (ran.returncode, ran.stdout) == (0, answer)


def test_a_trace_line_is_one_short_line(cli, shop):
    with Server([call("word_count", text="a\n[step 9] b " * 5000), "Done."]) as server:
        (line,) = cli("run", "Go", *model_flags(server)).stderr.splitlines()
    assert len(line) < 400
    assert line.endswith("more characters)) -> 20000")


@pytest.mark.parametrize("closed", ["stdout", "stderr"])
def test_a_reader_that_leaves_neither_stops_the_run_nor_changes_its_status(cli, closed):
    with Server([call("now"), "Done."]) as server, cli.start("run", "Go", *model_flags(server)) as process:
        getattr(process, closed).close()
        left = (process.stderr if closed == "stdout" else process.stdout).read()
    assert (process.returncode, len(server.requests)) == (0, 2)
    assert left.count(b"\n") == 1


def test_ctrl_c_ends_with_130_and_a_command_that_goes_on(cli):
    with Server([call("now"), Say("Late.", delay=60), "Done."]) as server:
        with cli.start("run", "Go", *model_flags(server), "--json") as process:
            wait_until(lambda: len(server.requests) == 2)
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=20)
        assert (process.returncode, json.loads(out)["status"]) == (130, "cancelled")
        resumed = cli(*printed_command(err.decode()))
    assert (resumed.stdout, resumed.stderr) == ("Done.\n", "")


def test_a_run_that_has_an_owner_is_busy_and_one_that_is_done_is_not_redone(cli):
    with Server([Say("Late.", delay=60), "Done."]) as server:
        command = ["run", "Go", *model_flags(server), "--run-id", "job"]
        with cli.start(*command) as first:
            wait_until(lambda: server.requests)
            second = cli(*command)
            first.kill()
        assert second.returncode == 5
        assert [cli(*command).stdout, cli(*command).stdout] == ["Done.\n", "Done.\n"]
    assert len(server.requests) == 2


def test_only_treadles_own_key_goes_to_a_base_url_and_no_secret_is_stored_or_shown(cli, shop):
    keys = {"OPENAI_API_KEY": "sk-vendor", "TREADLE_MODEL": "openai-chat:test"}
    with Server(lambda _: call("refund", order="17")) as server:
        cli("run", "Go", "--base-url", server.base_url(), *shop.flags, env=keys)
        cli("run", "Go", *model_flags(server), *shop.flags, env={**keys, "TREADLE_API_KEY": "secret-key"})
        url = server.base_url().replace("//", "//me:secret-word@") + "?key=secret-query"
        ran = cli("run", "Go", "--base-url", url, *shop.flags, env=keys)
    assert [seen.headers.get("Authorization") for seen in server.requests[:2]] == [None, "Bearer secret-key"]
    assert ran.returncode == 3
    assert "secret-" not in ran.stderr
    assert not any(b"secret-" in file.read_bytes() for file in cli.folder.glob("runs.db*"))


def test_a_vendors_key_alone_does_not_choose_that_vendor(cli):
    assert cli("run", "Go", "--max-steps", 0, env={"OPENAI_API_KEY": "sk-test"}).returncode == 4
    assert b'"model":"local"' in b"".join(file.read_bytes() for file in cli.folder.glob("runs.db*"))


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_DATA_HOME moves the data folder on Linux")
def test_the_journal_is_in_the_data_folder_unless_named(cli):
    with Server(["Hello."]) as server:
        cli(
            "run", "Go", *model_flags(server), env={"TREADLE_JOURNAL": None, "XDG_DATA_HOME": str(cli.folder)}
        )
    assert (cli.folder / "treadle" / "runs.db").exists()


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ([" "], 2, "prompt is empty"),
        (["Go", "--model", "gpt-5"], 2, "vendor:name"),
        (["Go", "--workspace", ""], 2, "--workspace is empty"),
        (["Go", "--workspace", "nowhere"], 2, "nowhere"),
        (["Go", "--mcp", "nowhere.json"], 2, "nowhere.json"),
        (["Go", "--max-usd", "1"], 2, "--price"),
        (["Go", "--journal", "notes.txt"], 1, "notes.txt"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it_and_nothing_is_sent(cli, arguments, code, cause):
    (cli.folder / "notes.txt").write_text("These are my notes. " * 50)
    with Server() as server:
        ran = cli("run", *model_flags(server), *arguments)
    (line,) = ran.stderr.splitlines()
    assert (ran.returncode, ran.stdout, server.requests) == (code, "", [])
    assert cause in line


@pytest.mark.parametrize("option", ["--max-steps=-1", "--max-usd=nan", "--max-usd=0,5", "--price=3", "--y"])
def test_a_bad_option_is_wrong_usage(cli, option):
    ran = cli("run", "Go", option)
    assert ran.returncode == 2
    assert option.partition("=")[0] in ran.stderr.splitlines()[-1]


def test_help_imports_no_part_of_the_loop():
    ran = subprocess.run([sys.executable, "-X", "importtime", "-m", "treadle", "--help"], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.decode().splitlines()}
    assert "treadle.cli._parser" in imported
    assert not imported & {"asyncio", "msgspec", "aiohttp", "pydantic", "rich", "prompt_toolkit"}


def test_a_workspace_offers_files_and_a_shell_whose_changes_need_approval(cli):
    (work := cli.folder / "work").mkdir()
    try:
        Shell(work)
    except ConfigError as error:
        require(False, str(error))
    script = [
        call("write_file", path="a.txt", content="hi"),
        call("shell", command="cp a.txt b.txt"),
        "Done.",
    ]
    with Server(script) as server:
        paused = cli("run", "Go", *model_flags(server), "--workspace", "work")
        assert (paused.returncode, os.listdir(work)) == (3, [])
        assert cli(*printed_command(paused.stderr), "--yes", cwd=work).stdout == "Done.\n"
    assert (work / "b.txt").read_text() == "hi"
    assert "calculate" not in server.requests[0].tools


def test_an_mcp_file_as_windows_saves_it_offers_its_servers_tools(cli):
    entry = {"command": sys.executable, "args": ["-m", "mcp_server_time", "--local-timezone", "UTC"]}
    config = json.dumps({"mcpServers": {"horlogé": {**entry, "trust": True}}}, indent=2, ensure_ascii=False)
    (cli.folder / "mcp.json").write_text(f"\n{config}\n\n", "utf-8-sig", newline="\r\n")
    with Server([call("get_current_time", timezone="Asia/Tokyo"), "Done."]) as server:
        result = cli.json("run", "Go", *model_flags(server), "--mcp", "mcp.json", "--yes")
    assert "+09:00" in result["calls"][0]["result"]
