"""Asking the person at the terminal about a paused run."""

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

lazy from rich.cells import chop_cells

from treadle.cli._terminal import safe, say, write
from treadle.cli._trace import MOST_CHARS, Follower, call_text, cut
from treadle.core._decisions import Approve, Decision, Deny, Settle
from treadle.runtime._agent import Agent
from treadle.runtime._result import Pending, Result

_MARGIN = "  | "


def talk_through(agent: Agent[Any], result: Result[Any], follow: Follower) -> Result[Any]:
    """Put each pause to the person, until the run is no longer paused or they leave it so.

    The run is stopped while they think, so no tool can write over the question.
    """
    while result.status == "paused" and (decision := _ask(result.pending[0])):
        result = follow(agent.resume_stream_sync(result, {result.pending[0].id: decision}))
    return result


def headline(pending: Pending) -> str:
    if pending.reason == "approval":
        return "This call needs approval:"
    late = f" (it later reported: {cut(pending.late_result, MOST_CHARS)})" if pending.late_result else ""
    return f"This call may or may not have happened{late}:"


def _ask(pending: Pending) -> Decision | None:
    _forget_typing()
    say(headline(pending))
    size = os.get_terminal_size(2)
    lines = list(_framed(call_text(pending), size.columns or 80))
    write("".join(lines), sys.stderr)
    if len(lines) > (size.lines or 24) - 3:
        say(f"The call of {pending.tool} takes {len(lines):,} lines. Scroll up to read all of it.")
    try:
        return _ask_approval() if pending.reason == "approval" else _ask_what_happened()
    except EOFError:
        say()
        return None


def _framed(call: str, columns: int) -> Iterator[str]:
    """The whole call, with a margin on every line of the screen, so that no part can pass for our words."""
    for line in re.findall(r"(?:[^\\]|\\[^n])+(?:\\n)?|\\n", safe(call, one_line=True)):
        for part in chop_cells(line, max(columns - len(_MARGIN) - 1, 10)):
            yield f"{_MARGIN}{part}\n"


def _ask_approval() -> Decision:
    while True:
        word, rest = _read("Approve? [y/N, or n and a reason] ")
        if word in ("y", "yes") and not rest:
            return Approve()
        if word in ("", "n", "no"):
            return Deny(rest)


def _ask_what_happened() -> Decision | None:
    say("Find out, then type `settle WHAT HAPPENED`, `again` to run it, or `deny` to go on without it.")
    while True:
        word, rest = _read("settle, again, deny, or Enter to leave it: ")
        if not word:
            return None
        if word == "again" and not rest:
            return Approve(again=True)
        if word == "deny":
            return Deny(rest)
        if word == "settle" and rest:
            return Settle(rest)


def _read(question: str) -> tuple[str, str]:
    write(question, sys.stderr)
    line = sys.stdin.buffer.readline().decode(sys.stdin.encoding, "replace")
    if not line:
        raise EOFError
    word, _, rest = line.strip().partition(" ")
    return word.lower().rstrip(",:."), rest.strip()


def _forget_typing() -> None:
    """What was typed before a call was shown is no answer about it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(0, termios.TCIFLUSH)
