"""Every command's arguments. This imports nothing of ours, so that `--help` is quick."""

import math
from argparse import ArgumentParser, ArgumentTypeError

STATUSES = (
    *("done", "paused", "limit", "truncated", "refused"),
    *("cancelled", "failed", "abandoned", "running", "interrupted"),
)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="treadle",
        description="Run a model with tools: no side effect twice, and no false finish.",
        epilog="Exit status: 0 done, 1 failed, 2 wrong usage, 3 paused, 4 any other unfinished run, 5 busy, "
        "130 cancelled.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in (
        ("run", "Answer one prompt.", _run),
        ("resume", "Go on with a run, with the model and tools that it began with.", _resume),
        ("chat", "Hold a conversation.", _chat),
        ("batch", "Answer every prompt in a file. The same command again redoes nothing.", _batch),
        ("runs", "List the runs in the journal, newest first.", _runs),
        ("show", "Print a run step by step.", _show),
        ("worker", "Serve an agent's runs from a Temporal queue.", _worker),
    ):
        add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def _run(parser: ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="what to do, or - to read it from standard input")
    parser.add_argument("--run-id", metavar="ID", help="name the run; a known id goes on with that run")
    _json(parser, "print the result as one JSON object")
    _agent(parser, "the run")


def _resume(parser: ArgumentParser) -> None:
    parser.add_argument("run_id", metavar="RUN_ID", help="the run, as `treadle runs` lists it")
    _json(parser, "print the result as one JSON object")
    group = parser.add_argument_group("decisions", "ID names a pause. Give one decision for each, or fewer.")
    for flag, metavar, text in (
        ("--approve", "ID", "run a call that waits for approval"),
        ("--again", "ID", "run a call although it may already have happened"),
        ("--deny", "ID", "don't run the call; ID=REASON also tells the model why"),
        ("--settle", "ID=TEXT", "don't run the call, and record TEXT as what really happened"),
    ):
        group.add_argument(flag, metavar=metavar, action="append", default=[], help=text)
    group.add_argument("--abandon", action="store_true", help="end the run for good")
    _agent(parser, "the run")
    _temporal(parser, required=False)


def _chat(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--continue", dest="continues", action="store_true", help="pick up the last chat, with its options"
    )
    _agent(parser, "the whole chat")


def _batch(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help='a prompt on each line or, in a .jsonl file, an object with "prompt" and an optional "id"',
    )
    parser.add_argument(
        "--out", metavar="FILE", required=True, help="where the results go, as JSONL in order"
    )
    parser.add_argument(
        "--concurrency", metavar="N", type=_positive, default=8, help="runs at once (default: 8)"
    )
    parser.add_argument("--max-usd-each", metavar="USD", type=_amount, help="dollars for each run")
    parser.add_argument("--run-id", metavar="NAME", help="name the batch; under a new name it starts afresh")
    _json(parser, "print the batch's totals as one JSON object")
    _agent(parser, "the whole batch, over restarts")
    _temporal(parser, required=False)


def _runs(parser: ArgumentParser) -> None:
    parser.add_argument("--status", metavar="STATUS", choices=STATUSES, help=f"only: {', '.join(STATUSES)}")
    parser.add_argument("--limit", metavar="N", type=_positive, help="list at most N runs")
    parser.add_argument("--delete", metavar="RUN_ID", help="remove this run for good")
    _journal(parser)
    _json(parser, "print JSON")


def _show(parser: ArgumentParser) -> None:
    parser.add_argument("run_id", metavar="RUN_ID", help="the run, as `treadle runs` lists it")
    parser.add_argument("--html", metavar="FILE", help="write a self-contained page with a timeline")
    _journal(parser)
    _json(parser, "print JSON")


def _worker(parser: ArgumentParser) -> None:
    parser.add_argument("agent", metavar="FILE_OR_MODULE:AGENT", help="an Agent with a PostgreSQL journal")
    parser.add_argument("--concurrency", metavar="N", type=_positive, help="runs at once (default: 100)")
    _temporal(parser, required=True)


def _agent(parser: ArgumentParser, spender: str) -> None:
    """None has a default here, so that `resume` can tell which of them override the stored ones."""
    _journal(parser)
    parser.add_argument(
        "--yes", action="store_true", help="approve every call, but never repeat one whose outcome is unknown"
    )

    add = parser.add_argument_group("model").add_argument
    add("--model", metavar="VENDOR:NAME", help="default: $TREADLE_MODEL, else local, the embedded model")
    add("--base-url", metavar="URL", help="the model's server; its key, if any, goes in $TREADLE_API_KEY")
    add("--instructions", metavar="TEXT", help="the system prompt")
    add("--price", metavar="IN,OUT", type=_price, help="dollars per million tokens, where none is listed")
    add("--max-output-tokens", metavar="N", type=_positive, help="the longest reply")

    add = parser.add_argument_group(
        "tools", "With none of these: calculate, word_count and now."
    ).add_argument
    add("--tools", metavar="FILE_OR_MODULE", action="append", help="the public functions and tools that it "
        "defines (repeatable)")  # fmt: skip
    add("--mcp", metavar="FILE", action="append", help="the tools of the servers in an mcpServers file")
    add("--workspace", metavar="DIR", help="files and a sandboxed shell in DIR; each change needs approval")

    add = parser.add_argument_group("limits").add_argument
    add("--max-usd", metavar="USD", type=_amount, help=f"dollars for {spender}")
    add("--max-steps", metavar="N", type=_count, help="model replies in a run (default: 50)")
    add("--max-calls", metavar="N", type=_count, help="tool calls in a run (default: 500)")
    add("--max-repeats", metavar="N", type=_count, help="steps in a row with the same calls (default: 5)")
    add("--max-tokens", metavar="N", type=_count, help="tokens in a run, in and out")
    add("--max-seconds", metavar="SECONDS", type=_amount, help="time for a run, pauses aside")


def _temporal(parser: ArgumentParser, *, required: bool) -> None:
    add = parser.add_argument_group("workers").add_argument
    add("--temporal", metavar="ADDRESS", required=required, help="the Temporal server, as HOST:PORT")
    add("--queue", metavar="NAME", required=required, help="the task queue that the workers serve")


def _journal(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--journal",
        metavar="FILE_OR_URL",
        help="where runs are kept (default: $TREADLE_JOURNAL, else a file in your data folder)",
    )


def _json(parser: ArgumentParser, text: str) -> None:
    parser.add_argument("--json", action="store_true", help=text)


def _count(text: str, least: int = 0) -> int:
    if not text.isdecimal() or not least <= int(text) < 2**63:
        raise ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
    return int(text)


def _positive(text: str) -> int:
    return _count(text, 1)


def _amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number from 0 up, such as 0.50")


def _price(text: str) -> tuple[float, ...]:
    if text.count(",") != 1:
        raise ArgumentTypeError(f"{text!r} is not an input and an output price, such as 2.50,10")
    return tuple(map(_amount, text.split(",")))
