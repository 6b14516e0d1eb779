"""`treadle resume`."""

from argparse import Namespace
from typing import Any

from treadle.cli._exits import Exit
from treadle.cli._options import journal_of, uses_workers
from treadle.cli._recipe import Recipe
from treadle.cli._remote import remote_agent
from treadle.cli._report import as_json, print_json
from treadle.cli._run import drive, report
from treadle.cli._terminal import say
from treadle.core._decisions import Approve, Decision, Deny, Settle
from treadle.core._errors import ConfigError, ModelError
from treadle.core._events import FINAL
from treadle.journal import open_journal
from treadle.runtime import _runs as runs
from treadle.runtime._blocking import wait_for
from treadle.runtime._deciding import events_for
from treadle.runtime._result import Result


def main(args: Namespace) -> int:
    journal, decisions = journal_of(args), _decisions(args)
    located = runs.locate(args.run_id, open_journal(journal))
    if args.abandon:
        if decisions:
            raise ConfigError("--abandon ends the run, so it takes no decisions. Give one or the other.")
        return _report_abandoned(args, wait_for(lambda _: runs.abandon(*located)))
    result = wait_for(lambda _: runs.get(*located))
    events_for(result._state, decisions)  # A bad decision is refused before any of the run's code is loaded.
    if result.status in FINAL:
        return report(args, result, journal)
    if uses_workers(args):
        return _hand_to_workers(args, journal, decisions)
    return drive(
        args, journal, _recipe(args, result), lambda agent: agent.resume_stream_sync(args.run_id, decisions)
    )


def _decisions(args: Namespace) -> dict[str, Decision]:
    pairs: list[tuple[str, Decision]] = [(pause, Approve()) for pause in args.approve]
    pairs += [(pause, Approve(again=True)) for pause in args.again]
    for pause, _, reason in (each.partition("=") for each in args.deny):
        pairs.append((pause, Deny(reason)))
    for pause, equals, text in (each.partition("=") for each in args.settle):
        if not equals:
            raise ConfigError(f"--settle needs what really happened, as in --settle '{pause}=It was sent.'")
        pairs.append((pause, Settle(text)))
    decisions: dict[str, Decision] = {}
    for pause, decision in pairs:
        if decisions.setdefault(pause, decision) != decision:
            raise ConfigError(f"{pause} is given two different decisions. Keep one.")
    return decisions


def _recipe(args: Namespace, result: Result[Any]) -> Recipe:
    instructions = result._state.instructions
    if None not in (args.instructions, instructions) and args.instructions != instructions:
        raise ConfigError(
            f"Run {result.run_id} keeps the instructions that it began with. Leave out --instructions, "
            "or start another run."
        )
    if stored := Recipe.of(result):
        return stored.taken_up(args)
    if args.model is None:
        raise ConfigError(
            f"A program started run {result.run_id}, so its model and tools are not stored. Resume it from "
            "that program, or name them with --model and --tools, or its workers with --temporal and --queue."
        )
    return Recipe.new(args)


def _report_abandoned(args: Namespace, result: Result[Any]) -> int:
    if args.json:
        print_json(as_json(result))
    say(f"Run {result.run_id} is {result.status}.")
    return Exit.DONE


def _hand_to_workers(args: Namespace, journal: str, decisions: dict[str, Decision]) -> int:
    try:
        result = remote_agent(args, journal).resume_sync(args.run_id, decisions)
    except ModelError as error:
        result = error.result
    return report(args, result, journal, flags=["--temporal", args.temporal, "--queue", args.queue])
