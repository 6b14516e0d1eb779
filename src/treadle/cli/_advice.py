"""What to tell someone whose run has no answer, with the commands that go on from there."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import structs

from treadle.cli._options import default_journal
from treadle.cli._questions import headline
from treadle.cli._recipe import Recipe
from treadle.cli._report import ending_of
from treadle.cli._trace import MOST_CHARS, call_text, cut
from treadle.core._events import FINAL
from treadle.runtime._result import Result


def advice(
    result: Result[Any], journal: str, recipe: Recipe | None, flags: Sequence[str] = ()
) -> Iterator[str]:
    """Lines for standard error. `recipe` is the one in use, and `flags` go into each command."""
    yield f"Run {result.run_id} has no answer: {ending_of(result)}"
    if result.status in ("truncated", "refused") and result.partial:
        yield f"Its last reply began: {cut(result.partial, MOST_CHARS)}"
    if result.status in FINAL:
        return
    if recipe:
        flags = [*flags, *_with_room(recipe, result).flags_beyond(Recipe.of(result) or Recipe())]
    place = _without_password(journal)

    def command(*decision: str) -> str:
        options = [*decision, *flags, *_journal_flags(journal, place)]
        words = [*options, "--", result.run_id] if result.run_id[0] == "-" else [result.run_id, *options]
        return "  " + shlex.join(["treadle", "resume", *words])

    for pending in result.pending:
        yield f"{headline(pending)} {call_text(pending)}"
        if pending.reason == "approval":
            yield "To run it (or put --deny for --approve):"
            yield command("--approve", pending.id)
        else:
            yield f"Find out. If it did, say so; if not, put --again {pending.id} or --deny {pending.id}:"
            yield command("--settle", f"{pending.id}=It happened.")
    if not result.pending:
        yield "To go on:"
        yield command()
    if recipe and recipe.storable().lacks_secrets:
        yield "Add --base-url again: its credentials and query are neither stored nor shown."
    if place != journal and _journal_flags(journal, place):
        yield "The journal's password is not shown. Put it back, or set PGPASSWORD."


def _with_room(recipe: Recipe, result: Result[Any]) -> Recipe:
    """The recipe with the limit that stopped the run doubled."""
    if result.status != "limit" or not result.reason:
        return recipe
    reached = getattr(recipe.limits(), result.reason)
    return (
        recipe if reached is None else structs.replace(recipe, **{f"max_{result.reason}": reached * 2 or 1})
    )


def _without_password(journal: str) -> str:
    if "://" not in journal:
        return journal
    bare = re.sub(r"(://[^:/@]*):[^/]*@", r"\1@", journal)
    return re.sub(r"(?<=[?&])\w*password=[^&]*&?", "", bare).rstrip("?&")


def _journal_flags(journal: str, shown: str) -> list[str]:
    from_environment = os.environ.get("TREADLE_JOURNAL")
    is_implied = (
        journal == from_environment and shown != journal if from_environment else journal == default_journal()
    )
    return [] if is_implied else ["--journal", shown]
