"""Printing a run's result."""

import json
from typing import Any

import msgspec

from treadle.cli._terminal import reserved_stdout, safe, write
from treadle.runtime._result import Result


def as_json(result: Result[Any]) -> dict[str, Any]:
    """The fields of `Result` but `messages`, as plain JSON. `text` and `output` are None unless done."""
    is_done = result.status == "done"
    return {
        "run_id": result.run_id,
        "status": result.status,
        "reason": result.reason,
        "text": result.text if is_done else None,
        # Read from the log, since a final tool's own value may be of any type.
        "output": Result(result._state, result.run_id, None).output if is_done else None,
        "partial": result.partial,
        "pending": msgspec.to_builtins(result.pending),
        "calls": msgspec.to_builtins(result.calls),
        "usage": result.usage.as_dict(),
        "steps": result.steps,
    }


def json_line(value: object) -> str:
    """All ASCII, so that it is safe at a terminal and one line to every reader."""
    return json.dumps(value) + "\n"


def print_json(value: object) -> None:
    write(json_line(value), reserved_stdout())


def print_answer(text: str) -> None:
    out = reserved_stdout()
    write((safe(text) if out.isatty() else text) + "\n", out)


def ending_of(result: Result[Any]) -> str:
    return f"{result.status} ({result.reason})" if result.reason else result.status


def dollars(usd: float | None) -> str:
    return "price unknown" if usd is None else f"${usd:.4f}"
