"""`treadle run`, and the way to the end of a run that `treadle resume` shares."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from treadle.cli._advice import advice
from treadle.cli._exits import Exit, exit_for
from treadle.cli._options import journal_of
from treadle.cli._questions import talk_through
from treadle.cli._recipe import Recipe
from treadle.cli._report import as_json, json_line, print_answer
from treadle.cli._terminal import is_attended, say, stdout_kept_clear, write
from treadle.cli._trace import follow
from treadle.core._errors import ConfigError
from treadle.runtime._agent import Agent
from treadle.runtime._result import Result
from treadle.runtime._stream import SyncStream


def main(args: Namespace) -> int:
    prompt = _piped_prompt() if args.prompt == "-" else args.prompt
    return drive(
        args, journal_of(args), Recipe.new(args), lambda agent: agent.stream_sync(prompt, run_id=args.run_id)
    )


def _piped_prompt() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"The prompt is not UTF-8 text (at byte {error.start}). Save it as UTF-8."
        ) from None


def drive(
    args: Namespace, journal: str, recipe: Recipe, begin: Callable[[Agent[str]], SyncStream[str]]
) -> int:
    was_interrupted = False
    with stdout_kept_clear():
        agent = recipe.agent(journal, approves_all=args.yes)
        result = follow(begin(agent))
        if is_attended() and not args.yes:
            try:
                result = talk_through(agent, result, follow)
            except KeyboardInterrupt:
                say()
                result, was_interrupted = agent.get_sync(result), True
    status = report(args, result, journal, recipe, ["--yes"] * args.yes)
    return Exit.CANCELLED if was_interrupted else status


def report(
    args: Namespace,
    result: Result[Any],
    journal: str,
    recipe: Recipe | None = None,
    flags: Sequence[str] = (),
) -> int:
    """Print how a run ended, and give the exit status for it."""
    if args.json:
        write(json_line(as_json(result)), sys.stdout)
    elif result.status == "done":
        print_answer(result.text)
    if result.status != "done":
        for line in advice(result, journal, recipe, flags):
            say(line)
    return exit_for(result.status)
