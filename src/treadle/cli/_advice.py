"""What to tell someone whose run has no answer, with the commands that go on from there."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import structs

from treadle.cli._options import default_journal, implied_journal
from treadle.cli._questions import headline
from treadle.cli._recipe import Recipe
from treadle.cli._report import ending_of
from treadle.cli._terminal import safe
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
    shown = _without_password(journal)
    # Whoever has the password in TREADLE_JOURNAL needs no flag, and one without it would not work.
    is_implied = journal == implied_journal() and (shown != journal or journal == default_journal())
    flags = flags if is_implied else [*flags, "--journal", shown]

    def command(*decision: str) -> str:
        options = [*decision, *flags]
        words = [*options, "--", result.run_id] if result.run_id[0] == "-" else [result.run_id, *options]
        return "  " + " ".join(map(_quoted, ["treadle", "resume", *words]))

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
    if shown != journal and not is_implied:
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


def _quoted(word: str) -> str:
    """`word` for a shell. What a terminal can't show goes in `$'...'`, as bytes that the shell restores."""
    if safe(word, one_line=True) == word:
        return shlex.quote(word)
    escaped = re.sub(rb"[^\w ./=-]", lambda byte: b"\\%03o" % ord(byte[0]), os.fsencode(word))
    return f"$'{escaped.decode()}'"
