import asyncio
import json
import signal
import sys
import time
from collections import Counter

import pytest
from support.cli import model_flags, wait_until
from support.server import Fail, Say, Server, call
from support.terminal import Terminal


def echo(seen):
    return f"Re: {seen.prompts[0]}"


def command(cli, server, prompts=None, name="in.txt"):
    if prompts is not None:
        (cli.folder / name).write_text("".join(f"{prompt}\n" for prompt in prompts), "utf-8")
    return ["batch", name, "--out", "out.jsonl", *model_flags(server)]


def output(cli, field=None):
    records = [json.loads(line) for line in (cli.folder / "out.jsonl").read_text().splitlines()]
    return [record.get(field) for record in records] if field else records


def asked(server):
    return Counter(seen.prompts[0] for seen in server.requests)


def test_results_are_in_input_order_and_a_slow_prompt_holds_up_no_other(cli):
    async def answer(seen):
        while seen.prompts == ["0"] and len(server.requests) < 50:
            await asyncio.sleep(0.01)
        most.append(server.active)
        return echo(seen)

    most = []
    with Server(answer) as server:
        ran = cli(*command(cli, server, range(50)), "--concurrency", 3, "--json")
        alone = cli.json("run", "1", *model_flags(server))
    assert (ran.returncode, json.loads(ran.stdout)) == (0, {"statuses": {"done": 50}, "usd": None})
    assert output(cli, "text") == [f"Re: {n}" for n in range(50)]
    assert output(cli)[1] | {"run_id": ""} == alone | {"run_id": ""}
    assert max(most) <= 3


def test_one_failure_stops_no_other_and_the_same_command_redoes_only_that(cli):
    with Server(lambda seen: Fail(400, "No luck") if seen.prompts == ["b"] else echo(seen)) as server:
        ran = cli(*command(cli, server, "abc"))
        assert (ran.returncode, output(cli, "status")) == (1, ["done", "failed", "done"])
        assert "No luck" in ran.stderr
        server.script = echo
        assert cli(*command(cli, server)).returncode == 0
    assert asked(server) == {"a": 1, "b": 2, "c": 1}


def test_a_paused_run_is_answered_with_resume_and_collected_by_the_same_command(cli, shop):
    with Server(lambda seen: "Done." if seen.results else call("refund", order=seen.prompts[0])) as server:
        batch = [*command(cli, server, "ab"), *shop.flags]
        assert cli(*batch).returncode == 3
        first = output(cli)[0]
        assert cli("resume", first["run_id"], "--approve", first["pending"][0]["id"]).returncode == 0
        assert cli(*batch, "--yes").returncode == 0
    assert shop.ledger == ["refund a", "refund b"]


def test_an_edited_file_redoes_only_its_new_lines_and_a_repeated_prompt_runs_each_time(cli):
    with Server(echo) as server:
        cli(*command(cli, server, "aba"))
        cli(*command(cli, server, "caa"), "--max-steps", 9)
    assert output(cli, "text") == ["Re: c", "Re: a", "Re: a"]
    assert asked(server) == {"a": 2, "b": 1, "c": 1}


def test_another_file_output_model_instruction_or_name_is_another_batch(cli):
    changes = [[], ["--out=b.jsonl"], ["--model=openai-chat:b"], ["--instructions=b"], ["--run-id=b"]]
    with Server(echo) as server:
        for change in changes:
            cli(*command(cli, server, "a"), *change)
        cli(*command(cli, server, "a", name="b.txt"))
    assert len(server.requests) == 6


def test_ten_thousand_prompts_killed_halfway_give_each_answer_once(cli):
    with Server(echo, strict=False) as server:
        batch = [*command(cli, server, range(10_000)), "--concurrency", 16]
        with cli.start(*batch) as process:
            wait_until(lambda: len(server.requests) >= 5000)
            process.kill()
        finished = len(output(cli))
        assert 0 < finished < 10_000
        assert cli(*batch).returncode == 0
    assert output(cli, "text") == [f"Re: {n}" for n in range(10_000)]
    repeated = [int(prompt) for prompt, times in asked(server).items() if times > 1]
    assert len(repeated) <= 16
    assert all(number >= finished for number in repeated)


def test_a_second_copy_is_busy_and_ctrl_c_leaves_a_batch_that_goes_on(cli):
    with Server(["Re: a", Say("Late.", delay=60), "Re: b"]) as server:
        batch = [*command(cli, server, "ab"), "--concurrency", 1]
        with cli.start(*batch) as process:
            wait_until(lambda: len(server.requests) == 2)
            assert (cli(*batch).returncode, output(cli, "text")) == (5, ["Re: a"])
            process.send_signal(signal.SIGINT)
        assert process.returncode == 130
        assert (cli(*batch).returncode, output(cli, "text")) == (0, ["Re: a", "Re: b"])


def test_a_rate_limit_slows_every_run(cli):
    def answer(seen):
        times.append(time.monotonic())
        return Fail(429, headers={"Retry-After": "1"}) if len(times) == 1 else Say("Done.", delay=0.3)

    times = []
    with Server(answer) as server:
        assert cli(*command(cli, server, range(4)), "--concurrency", 2).returncode == 0
    assert min(times[2:]) - times[0] >= 1


def dollars_billed(server):
    return sum(seen.max_output_tokens for seen in server.requests) / 1000


DOLLAR_A_REPLY = ["--price", "0,1000", "--max-output-tokens", 1000]


def bill_the_worst(seen, delay=0):
    return Say("Done.", usage=(1, seen.max_output_tokens), delay=delay)


def test_max_usd_caps_the_whole_batch_over_a_kill_and_an_edit(cli):
    with Server(lambda seen: bill_the_worst(seen, 60 * (len(server.requests) > 6))) as server:
        flags = [*DOLLAR_A_REPLY, "--max-usd", 15, "--concurrency", 4]
        with cli.start(*command(cli, server, range(40)), *flags) as process:
            wait_until(lambda: len(server.requests) == 10)
            process.kill()
        server.script = bill_the_worst
        ran = cli(*command(cli, server, range(40, 2, -1)), *flags)
    assert (ran.returncode, set(output(cli, "reason"))) == (4, {None, "usd"})
    assert 14 < dollars_billed(server) <= 15


def test_what_was_spent_counts_once_so_a_higher_cap_finishes_the_batch(cli):
    with Server(bill_the_worst) as server:
        batch = [*command(cli, server, range(10)), *DOLLAR_A_REPLY]
        assert cli(*batch, "--max-usd", 8).returncode == 4
        assert cli(*batch, "--max-usd", 12).returncode == 0
    assert len(server.requests) == 10


def test_max_usd_each_caps_each_run(cli):
    with Server(bill_the_worst) as server:
        assert cli(*command(cli, server, "abc"), *DOLLAR_A_REPLY, "--max-usd-each", 1).returncode == 0
    assert dollars_billed(server) == 1.5


@pytest.mark.parametrize("name", ["in.txt", "IN.JSONL"])
def test_a_file_as_editors_save_it_is_the_same_batch_as_a_clean_one(cli, name):
    prompts = ["Où est Zoë?", "one\u2028line", "世界"]
    lines = prompts
    if name == "IN.JSONL":
        entries = [{"id": "é", "prompt": prompts[0]}, {"id": 0, "prompt": prompts[1], "note": 1}]
        lines = [json.dumps(entry, ensure_ascii=False) for entry in [*entries, {"prompt": prompts[2]}]]
    with Server(echo) as server:
        cli(*command(cli, server, lines, name))
        clean = output(cli)
        for encoding, newline in [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]:
            (cli.folder / name).write_text("\n" + " \n\t\n\n".join(lines), encoding, newline=newline)
            assert (cli(*command(cli, server, name=name)).returncode, output(cli)) == (0, clean)
    assert output(cli, "text") == [f"Re: {prompt}" for prompt in prompts]
    assert output(cli, "id") == (["é", 0, None] if name == "IN.JSONL" else [None] * 3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a",}', "malformed"),
        (b'"just text"', "Expected `object`"),
        (b'{"question": "a"}', "`prompt`"),
        (b'{"prompt": 5}', "Expected `str`"),
        (b'{"prompt": " "}', "empty"),
        (b'{"prompt": "b", "id": 1}', "also on line 1"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        pytest.param(b'{"prompt": "a", "x": ' + b"[" * 200_000, "Write one object", id="nested"),
        pytest.param(b"x" * 20_000_001, "20,000,000 characters", id="long"),
    ],
)
def test_a_bad_line_is_named_by_its_number_before_anything_is_spent_or_written(cli, line, cause):
    (cli.folder / "in.jsonl").write_bytes(b'{"prompt": "a", "id": 1}\r\n\r\n' + line)
    with Server() as server:
        ran = cli(*command(cli, server, name="in.jsonl"))
    assert (ran.returncode, server.requests, (cli.folder / "out.jsonl").exists()) == (2, [], False)
    assert "line 3: " in ran.stderr
    assert cause in ran.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--out", "./in.txt"], "write over the file of prompts"),
        (["--out", "runs.db"], "write over the journal"),
        (["--out", "nowhere/out.jsonl"], "can't be written"),
        (["--out", "-"], "/dev/stdout"),
        (["--max-usd", 1], "--price"),
        (["--queue", "q"], "go together"),
        (["--temporal", "127.0.0.1:1", "--queue", "q"], "can't go with --temporal"),
    ],
)
def test_a_batch_that_cannot_work_is_refused_with_nothing_lost(cli, flags, cause):
    (cli.folder / "out.jsonl").write_text("earlier")
    with Server() as server:
        ran = cli(*command(cli, server, "a"), *flags)
    assert (ran.returncode, server.requests) == (2, [])
    assert cause in ran.stderr
    assert [(cli.folder / name).read_text() for name in ("in.txt", "out.jsonl")] == ["a\n", "earlier"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no /dev/stdout")
def test_a_batch_can_stand_in_a_pipeline(cli):
    with Server(echo) as server:
        ran = cli("batch", "/dev/stdin", "--out", "/dev/stdout", *model_flags(server), input="a\nb\n")
    assert [json.loads(line)["text"] for line in ran.stdout.splitlines()] == ["Re: a", "Re: b"]


def test_a_terminal_gets_a_progress_bar(cli):
    with (
        Server(["Done.", Say("Late.", delay=60)]) as server,
        Terminal(cli, *command(cli, server, "ab"), "--concurrency", 1) as t,
    ):
        assert "1/2" in t.expect("1 done")
