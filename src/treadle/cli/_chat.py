"""`treadle chat`. Each turn is a run, whose history is the turn before."""

import contextlib
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import structs
lazy from prompt_toolkit import PromptSession
lazy from prompt_toolkit.history import InMemoryHistory
lazy from prompt_toolkit.output import create_output

from treadle.cli._exits import Exit, exit_for_all
from treadle.cli._options import journal_of, prompt_from
from treadle.cli._questions import talk_through
from treadle.cli._recipe import Recipe, labels_of
from treadle.cli._report import dollars, ending_of, print_answer
from treadle.cli._terminal import is_attended, reserved_stdout, say
from treadle.cli._trace import Follower, follow
from treadle.core._errors import ConfigError, RunBusy
from treadle.core._events import FINAL
from treadle.journal import Journal, open_journal
from treadle.models._vendors import split_name
from treadle.runtime import _runs as runs
from treadle.runtime._blocking import wait_for
from treadle.runtime._result import Result
lazy from treadle.cli._chat_view import TurnView
lazy from treadle.models._local import ensure_server

_PREFIX = "chat-"  # of run ids, so that the last turn is found without reading every run


def main(args: Namespace) -> int:
    journal = journal_of(args)
    last = wait_for(lambda _: _last_turn(open_journal(journal))) if args.continues else None
    stored = last and Recipe.of(last)
    recipe = stored.taken_up(args) if stored else Recipe.new(args)
    chat = Chat(recipe, journal, approves_all=args.yes)
    if last:
        chat.take_in(last)
        say(f"Going on from: {last._state.created.prompt.text[:80]}")
    if chat.is_drawn:
        _fetch_if_local(recipe.model)
        say(f"Chatting with {recipe.model}. Ctrl-C stops a turn, and Ctrl-D leaves.")
    for prompt in _typed(chat.history) if chat.is_drawn else _piped():
        if prompt.strip() in ("/exit", "/quit"):
            break
        if prompt.strip():
            chat.turn(prompt)
    return Exit.DONE if chat.is_drawn else exit_for_all(chat.statuses)


class Chat:
    def __init__(self, recipe: Recipe, journal: str, *, approves_all: bool) -> None:
        self._agent = recipe.agent(journal, approves_all=approves_all)
        self._limits = recipe.limits()
        self.is_drawn = is_attended() and reserved_stdout().isatty()
        self.history: list[dict[str, Any]] = []
        self.statuses: set[str] = set()  # of the turns that this process took
        self._usd: float | None = 0.0
        self._held_usd = 0.0  # the worst case of requests whose bill never arrived
        self._follow: Follower = follow
        if self.is_drawn:
            self._follow = TurnView().follow

    def turn(self, prompt: str) -> None:
        agent = self._agent.replace(limits=structs.replace(self._limits, usd=self._usd_left()))
        agent._labels = {**agent._labels, "chat": {"usd": self._usd, "held_usd": self._held_usd}}
        run_id, result = _PREFIX + os.urandom(8).hex(), None
        with contextlib.suppress(KeyboardInterrupt):
            result = self._follow(agent.stream_sync(prompt, run_id=run_id, history=self.history))
            if is_attended():
                result = talk_through(agent, result, self._follow)
        if result is None:
            say("Stopped.")
            self.statuses.add("cancelled")
            return
        result = agent.get_sync(run_id)  # Ctrl-C at a question may have left `result` behind the log.
        self.statuses.add(result.status)
        if result.status == "done" and not self.is_drawn:
            print_answer(result.text)
        self.take_in(result)
        tokens = result.usage.input_tokens + result.usage.output_tokens
        say(f"[{tokens:,} tokens; this chat: {dollars(self._usd)}]")

    def take_in(self, turn: Result[Any]) -> None:
        """Make `turn` the one that the next goes on from, however it ended."""
        if turn.status != "done":
            say(f"That turn has no answer: {ending_of(turn)}")
        if turn.status == "limit":
            say(f"For more, leave and run `treadle chat --continue` with a higher --max-{turn.reason}.")
        before = labels_of(turn)["chat"]
        usd = turn.usage.usd
        self._usd = None if before["usd"] is None or usd is None else before["usd"] + usd
        self._held_usd = before["held_usd"] + turn._state.meter.held_usd
        if turn.status in ("failed", "refused") and not turn.calls:
            # The prompt itself may be the cause, and would then spoil every later turn.
            prompts = [n for n, message in enumerate(turn.messages) if _is_prompt(message)]
            self.history = turn.messages[: prompts[-1]]
        else:  # Once abandoned, it can't be resumed to do a write that the next turn does too.
            self.history = (turn if turn.status in FINAL else self._agent.abandon_sync(turn)).messages

    def _usd_left(self) -> float | None:
        if self._limits.usd is None:
            return None
        return max(0.0, self._limits.usd - (self._usd or 0.0) - self._held_usd)


def _fetch_if_local(model: str) -> None:
    """Now, since a download's progress bars can't be drawn inside a turn."""
    prefix, spec = split_name(model)
    if prefix == "local":
        ensure_server(spec)


async def _last_turn(journal: Journal) -> Result[Any]:
    for run_id in await journal.run_ids():
        if run_id.startswith(_PREFIX) and "chat" in labels_of(turn := await runs.get(journal, run_id)):
            if turn.status == "running":
                raise RunBusy("The last chat is in the middle of a turn in another process. Wait for it.")
            return turn
    raise ConfigError("The journal has no chat to continue. Start one with `treadle chat`.")


def _is_prompt(message: dict[str, Any]) -> bool:
    return message["role"] == "user" and "kind" not in message


def _piped() -> Iterator[str]:
    return (prompt_from(line).strip() for line in sys.stdin.buffer)


def _typed(history: Iterable[dict[str, Any]]) -> Iterator[str]:
    said = [message["content"] for message in history if _is_prompt(message)]
    session: PromptSession[str] = PromptSession(
        "> ", history=InMemoryHistory(said), output=create_output(reserved_stdout())
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
