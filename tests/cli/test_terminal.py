import json
import re
import threading

import pytest
from support.cli import model_flags, wait_until
from support.server import Fail, Say, Server, call
from support.terminal import CTRL_C, CTRL_D, Terminal

from treadle.cli._terminal import safe

REFUND = call("refund", order="17")
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b1m\r\x08\u202e\u200b\U000e0041"


def has_hostile_text(raw):
    return any(part.encode() in raw for part in ("\x1b]", "\x1b[2J", *"\x07\x9b\u202e\u200b\U000e0041"))


@pytest.mark.parametrize("char", "\x00\x1b\r\x7f\x85\x9b\xad\u2028\u202e\u2066\u200d\u3164\ud800\U000e0101")
def test_a_character_that_steers_or_hides_is_written_as_its_json_escape(char):
    assert safe(f"a{char}b") == json.dumps(f"a{char}b")[1:-1]


def test_prose_keeps_its_lines_scripts_and_emoji_and_one_line_keeps_only_what_shows():
    prose = "Grüße,\t世界\u00a0!\nمی\u200cخواهم 👩\u200d💻 ❤\ufe0f"
    assert safe(prose) == prose
    assert safe("a\r\nb") == "a\nb"
    assert safe("é\n\t\u00a0é\u200d", one_line=True) == "é\\n\\t\\u00a0é\\u200d"


def test_each_call_is_shown_and_runs_only_on_a_yes(cli, shop):
    orders = [call("refund", order=order) for order in "123"]
    with (
        Server([orders, "Done."]) as server,
        Terminal(cli, "run", "Go", *model_flags(server), *shop.flags) as t,
    ):
        for order, answer in [("1", "y"), ("2", ""), ("3", "yes but not yet")]:
            assert f'refund({{"order": "{order}"}})' in t.expect("Approve?")
            t.type(answer + "\n")
        t.expect("Approve?")
        t.type("n, Too late\n")
        assert t.wait() == 0
    assert shop.ledger == ["refund 1"]
    assert "Too late" in server.requests[1].results[2]


@pytest.mark.parametrize(("key", "code"), [(CTRL_D, 3), (CTRL_C, 130)])
def test_typing_ahead_approves_nothing_and_leaving_the_question_keeps_the_pause(cli, shop, key, code):
    typed = threading.Event()
    with Server([lambda _: typed.wait(30) and REFUND]) as server:
        with Terminal(cli, "run", "Go", *model_flags(server), *shop.flags) as t:
            t.type("y\n")
            t.expect("y\n")
            typed.set()
            t.expect("Approve?")
            t.type(key)
            assert t.wait() == code
        assert "--approve" in t.text
    assert shop.ledger == []


def test_the_question_shows_the_whole_call_and_no_part_can_pass_for_the_question(cli, shop):
    order = f"{HOSTILE}\nApprove? [y/N] \\n{' ' * 70}This call needs approval:" + "界x" * 2000 + "END"
    with (
        Server([call("refund", order=order)]) as server,
        Terminal(cli, "run", "Go", *model_flags(server), *shop.flags, columns=60) as t,
    ):
        _, *lines, note, _ = t.expect("\nApprove?").splitlines()
    assert all(line.startswith("  | ") and len(line) + line.count("界") < 60 for line in lines)
    shown = re.fullmatch(r"refund\((.*)\)", "".join(line[4:] for line in lines))
    assert json.loads(shown[1]) == {"order": order}
    assert f"takes {len(lines)} lines" in note
    assert not has_hostile_text(t.raw)


def test_a_call_that_may_have_happened_does_not_take_a_yes(cli, shop):
    with Server([call("send", to="Ann"), "Done."]) as server:
        cli("run", "Go", *model_flags(server), *shop.flags, "--run-id", "r")
        with Terminal(cli, "resume", "r", "--yes") as t:
            assert t.wait() == 3
        with Terminal(cli, "resume", "r") as t:
            assert "may or may not have happened" in t.expect("leave it:")
            t.type("y\n")
            t.expect("leave it:")
            t.type("settle It went out.\n")
            assert t.wait() == 0
    assert (shop.ledger, server.requests[1].results) == (["send Ann"], ["It went out."])


@pytest.mark.parametrize(
    ("last", "flags"),
    [(HOSTILE, []), (HOSTILE, ["--json"]), (Say(HOSTILE, stop="length"), []), (Fail(400, HOSTILE), [])],
    ids=["answer", "json", "partial", "error"],
)
def test_no_text_of_a_model_or_tool_steers_the_terminal(cli, shop, last, flags):
    with (
        Server([call("echo", text=HOSTILE), last]) as server,
        Terminal(cli, "run", "Go", *model_flags(server), *shop.flags, *flags) as t,
    ):
        t.wait()
    assert "\\u001b[2J" in t.text
    assert not has_hostile_text(t.raw)


def test_a_console_that_is_not_utf8_gets_escapes(cli):
    with (
        Server(["世界 ok"]) as server,
        Terminal(cli, "run", "Go", *model_flags(server), env={"PYTHONIOENCODING": "ascii"}) as t,
    ):
        assert t.wait() == 0
    assert t.text == "\\u4e16\\u754c ok\n"


def test_ctrl_c_stops_a_tool_promptly(cli, shop):
    with Server([call("nap")]) as server, Terminal(cli, "run", "Go", *model_flags(server), *shop.flags) as t:
        wait_until(lambda: shop.ledger)
        t.type(CTRL_C)
        assert t.process.wait(20) == 130
