"""`treadle show`: one run step by step, as text, JSON or a page."""

import asyncio
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from treadle.cli._exits import Exit
from treadle.cli._figures import counted, duration, moment
from treadle.cli._options import journal_of
from treadle.cli._report import as_json, dollars, ending_of, json_line
from treadle.cli._steps import Call, Run, Step, view_of
from treadle.cli._terminal import safe, say
from treadle.cli._trace import MOST_CHARS, call_text, cut
from treadle.core._errors import ConfigError
from treadle.journal import open_journal
from treadle.runtime._result import CallRecord, Result
from treadle.runtime._runs import state_of
lazy from treadle.cli._page import page

_TEXT_CHARS = 2000
_INDENT = "  "


def main(args: Namespace) -> int:
    """The exit status says that the run was shown, however the run itself ended."""
    events, owned = asyncio.run(open_journal(journal_of(args)).read(args.run_id))
    result: Result[Any] = Result(state_of(events, args.run_id), args.run_id, None, owned=owned)
    run = view_of(events, owned=owned, now=time.time())
    if args.html is not None:
        try:
            _write_privately(args.html, page(result, run).encode())
        except OSError as error:
            raise ConfigError(f"--html {args.html!r} can't be written: {error.strerror}.") from None
        say(f"Wrote {args.html}")
    if args.json:
        sys.stdout.write(json_line({**as_json(result), "timeline": msgspec.to_builtins(run)}))
    elif args.html is None:
        sys.stdout.writelines(f"{safe(line, one_line=True)}\n" for line in _lines(result, run))
    return Exit.DONE


def _write_privately(path: str, data: bytes) -> None:
    """The page holds all that the journal does, so it is as private, also where it replaces a file."""
    path = os.path.expanduser(path)
    if os.path.isfile(path):
        with open(path, "rb") as old:
            if old.read(16) == b"SQLite format 3\0":
                raise ConfigError(
                    f"{path} is a database, and was left as it is. Name another file for --html."
                )
        os.chmod(path, 0o600)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)


def _lines(result: Result[Any], run: Run) -> Iterator[str]:
    usage = result.usage
    yield f"Run {result.run_id}: {ending_of(result)}"
    yield (
        f"Started {moment(run.started_at)}. {counted(result.steps, 'step')}, {duration(run.seconds)}, "
        f"{usage.input_tokens:,} tokens in ({usage.cached_tokens:,} cached), {usage.output_tokens:,} out, "
        f"{dollars(usage.usd)}"
    )
    yield ""
    yield from _run_lines(run)
    for pending in result.pending:
        yield f"Pending {pending.id} ({pending.reason}): {call_text(pending)}"


def _run_lines(run: Run) -> Iterator[str]:
    if run.instructions:
        yield from _quoted("Instructions:", run.instructions)
    if run.earlier_messages:
        yield f"History: {counted(run.earlier_messages, 'earlier message')}"
    yield from _quoted("Prompt:", run.prompt + " [image]" * len(run.images))
    yield from (note.text for note in run.notes)
    for step in run.steps:
        yield from _step_lines(step, is_answer=step is run.steps[-1] and step.text == run.answer)
    if run.answer is not None:
        yield from _quoted("Answer:", run.answer, None)


def _step_lines(step: Step, *, is_answer: bool) -> Iterator[str]:
    tokens = step.tokens
    amiss = "" if step.state == "ok" else f", {step.state}"
    yield (
        f"Step {step.number}: {step.model}, {duration(step.seconds)}, {tokens.input:,} in, "
        f"{tokens.output:,} out, {dollars(step.usd)}{amiss}"
    )
    for attempt in step.attempts:
        if attempt.error is not None:
            yield f"{_INDENT}{attempt.model} {attempt.fate}: {cut(attempt.error, MOST_CHARS)}"
    if step.text.strip() and not is_answer:
        yield from _indented(_quoted("Says:", step.text))
    if step.detail:
        yield _INDENT + cut(step.detail, _TEXT_CHARS)
    for call in step.calls:
        yield from _indented(_call_lines(call))
    yield from _indented(note.text for note in step.notes)


def _call_lines(call: Call) -> Iterator[str]:
    state = [] if call.state == "ok" else [call.state]
    result = [] if call.result is None else [cut(call.result, MOST_CHARS)]
    took = f" [{duration(call.seconds)}]" if call.spans else ""
    asked = call_text(CallRecord(call.id, call.tool, call.arguments), MOST_CHARS)
    yield f"{asked} -> {': '.join(state + result)}{took}"
    for decision in call.decisions:
        yield f"{_INDENT}{decision.story} {cut(decision.detail, MOST_CHARS)}".rstrip()
    if call.late_result is not None:
        yield f"{_INDENT}Learnt later: {cut(call.late_result, MOST_CHARS)}"
    for inner in call.inner:
        yield from _indented(_call_lines(inner))
    if call.agent:
        yield from _indented(_run_lines(call.agent))


def _quoted(label: str, text: str, most_chars: int | None = _TEXT_CHARS) -> Iterator[str]:
    """Lines after the first are marked, so that no text can pass for a step or a call."""
    first, *rest = cut(text.strip(), most_chars).replace("\r\n", "\n").expandtabs(4).split("\n")
    yield f"{label} {first}"
    yield from (f"{_INDENT}| {line}".rstrip() for line in rest)


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (_INDENT + line for line in lines)
