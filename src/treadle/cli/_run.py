"""`treadle run`, and the way to the end of a run that `treadle resume` shares."""

import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from treadle.cli._advice import advice
from treadle.cli._exits import Exit, exit_for
from treadle.cli._options import journal_of, prompt_from
from treadle.cli._questions import talk_through
from treadle.cli._recipe import Recipe
from treadle.cli._report import as_json, print_answer, print_json
from treadle.cli._terminal import is_attended, say
from treadle.cli._trace import follow
from treadle.runtime._agent import Agent
from treadle.runtime._result import Result
from treadle.runtime._stream import SyncStream


def main(args: Namespace) -> int:
    prompt = prompt_from(sys.stdin.buffer.read()) if args.prompt == "-" else args.prompt
    return drive(
        args, journal_of(args), Recipe.new(args), lambda agent: agent.stream_sync(prompt, run_id=args.run_id)
    )


def drive(
    args: Namespace, journal: str, recipe: Recipe, begin: Callable[[Agent[str]], SyncStream[str]]
) -> int:
    agent = recipe.agent(journal, approves_all=args.yes)
    result, was_interrupted = follow(begin(agent)), False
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
        print_json(as_json(result))
    elif result.status == "done":
        print_answer(result.text)
    if result.status != "done":
        for line in advice(result, journal, recipe, flags):
            say(line)
    return exit_for(result.status)
