from support.cli import model_flags, wait_until
from support.server import Fail, Say, Server, call
from support.terminal import CTRL_C, CTRL_D, UP, Terminal


def ask(terminal, keys):
    terminal.expect("\n>")
    terminal.type(keys + "\r")


def test_a_chat_with_a_tool_call_an_approval_a_denial_and_ctrl_c(cli, shop):
    script = [
        *(call("echo", text="hi"), "It said **hi** in a List<int>."),
        *(call("refund", order="1"), "Paid."),
        *(call("refund", order="2"), "Not paid."),
        call("nap"),
        Say(["Once upon ", "a time"], cut="stall"),
        call("refund", order="3"),
        "Still here.",
    ]
    with (
        Server(script) as server,
        Terminal(cli, "chat", *model_flags(server), *shop.flags, "--price=1000,0") as t,
    ):
        ask(t, "Sy hi\x01\x06a")  # Ctrl-A and Ctrl-F move the cursor.
        t.expect('[step 1] echo({"text": "hi"}) -> hi')
        assert "It said hi in a List<int>." in t.expect("this chat: $0.0200")
        assert b"\x1b[1mhi" in t.raw

        for order, answer, reply in [("1", "y", "Paid."), ("2", "n", "Not paid.")]:
            ask(t, f"Refund {order}")
            assert f'refund({{"order": "{order}"}})' in t.expect("Approve?")
            t.type(answer + "\n")
            assert reply in t.expect("this chat")

        for prompt, sign in [("Nap", "running nap({})"), ("Story", "Once upon"), ("Refund 3", "Approve?")]:
            ask(t, prompt)
            t.expect(sign)
            t.type(CTRL_C)
            assert "That turn has no answer" in t.expect("this chat")

        ask(t, UP)
        assert "Still here." in t.expect("this chat: $0.0900")
        t.expect("\n>")
        t.type(CTRL_D)
        assert t.wait() == 0
    assert shop.ledger == ["refund 1", "nap"]
    assert server.rejected == []
    said = ["Say hi", "Refund 1", "Refund 2", "Nap", "Story", "Refund 3", "Refund 3"]
    assert "\n".join(server.requests[-1].prompts).split("\n") == said


def test_a_voided_reply_is_not_left_on_the_screen_and_markdown_cannot_steer_it(cli):
    reply = "Right \x1b]0;a\x07 &#x202e; <http://a.example/%1b]0;b%07> [here](http://b.example)"
    script = [Say(["Wrong ", "start"], gap=0.2, cut="reset"), reply]
    with Server(script) as server, Terminal(cli, "chat", *model_flags(server), columns=200) as t:
        ask(t, "Go")
        assert "Wrong" in t.expect("[retry in")
        after = t.expect("this chat")
    assert "Wrong" not in after
    assert "here (http://b.example)" in after
    assert not any(part.encode() in t.raw for part in ("\x1b]", "\x07", "\u202e"))


def test_what_a_tool_prints_during_a_turn_stays_text(cli):
    (cli.folder / "noisy.py").write_text(
        "import sys\ndef shout(text: str):\n    print(text)\n"
        "    print(text, end='', file=sys.stderr, flush=True)"
    )
    with (
        Server([call("shout", text="[/b] \x9b2J\u202e"), "Done."]) as server,
        Terminal(cli, "chat", *model_flags(server), "--tools", "noisy.py") as t,
    ):
        ask(t, "Go")
        assert t.expect("this chat").count("[/b] \\u009b2J\\u202e\n") == 2
    assert not any(char.encode() in t.raw for char in "\x9b\u202e")


def test_continue_picks_up_the_last_chat_its_options_and_its_cost_from_any_folder(
    cli, shop, tmp_path_factory
):
    with Server(["Old.", "Hello Ann.", "Unrelated.", call("echo", text="x"), "Ann."]) as server:
        cli("chat", *model_flags(server), input="An older chat\n")
        cli("chat", *model_flags(server), *shop.flags, "--price=1000,0", input="I am Ann\n\n/exit\nUnsent\n")
        cli("run", "Other", *model_flags(server))
        ran = cli("chat", "--continue", input="Who am I?\n", cwd=tmp_path_factory.mktemp("elsewhere"))
    assert (ran.stdout, server.requests[-1].results) == ("Ann.\n", ["x"])
    assert [turn.text for turn in server.requests[3].turns] == ["I am Ann", "Hello Ann.", "Who am I?"]
    assert (ran.returncode, "this chat: $0.0300" in ran.stderr) == (0, True)


def test_continue_needs_a_chat_that_no_one_is_in(cli):
    assert cli("chat", "--continue").returncode == 2
    with Server([Say("Late.", delay=60)]) as server, cli.start("chat", *model_flags(server)) as first:
        first.stdin.write(b"Go\n")
        first.stdin.flush()
        wait_until(lambda: server.requests)
        assert cli("chat", "--continue").returncode == 5
        first.kill()


def test_a_write_that_a_crash_cut_is_not_repeated_by_the_continued_chat(cli, shop):
    with Server([call("send", to="Ann"), call("send", to="Ann"), "Fine."]) as server:
        assert cli("chat", *model_flags(server), *shop.flags, input="Send it\n").returncode == 9
        ran = cli("chat", "--continue", "--yes", input="Try again\nNever mind\n")
    assert "paused (unknown)" in ran.stderr
    assert (ran.stdout, shop.ledger, server.rejected) == ("Fine.\n", ["send Ann"], [])


def test_a_prompt_that_the_vendor_rejects_does_not_spoil_later_turns(cli):
    with Server(["One.", Fail(400, "Bad prompt"), "Three."]) as server:
        ran = cli("chat", *model_flags(server), input="First\nSecond\nThird\n")
    assert (ran.stdout, server.requests[-1].prompts) == ("One.\nThree.\n", ["First", "Third"])
    assert (ran.returncode, "Bad prompt" in ran.stderr) == (1, True)


def test_a_piped_line_that_is_not_utf8_is_refused_and_not_sent_garbled(cli):
    with Server() as server, cli.start("chat", *model_flags(server)) as process:
        _, err = process.communicate("Café\n".encode("cp1252"))
    assert (process.returncode, b"not UTF-8" in err, server.requests) == (2, True, [])


def test_max_usd_caps_the_whole_chat(cli):
    def bill_the_worst(seen):
        return Say("Yes.", usage=(1, seen.max_output_tokens))

    with Server(bill_the_worst) as server:
        ran = cli("chat", *model_flags(server), "--price=0,1000", "--max-usd=5", input="Again\n" * 10)
        cli("chat", "--continue", input="Again\n")
    assert 4 < sum(seen.max_output_tokens for seen in server.requests) / 1000 <= 5
    assert "higher --max-usd" in ran.stderr
