"""Showing the model part of a result, with a handle on the rest."""

import re
from collections.abc import Iterable

from msgspec import structs

from treadle.core._events import CallFinished
from treadle.core._messages import ToolResult

READ_TOOL = "read_result"
MOST_RESULT_CHARS = 64 * 1024 * 1024
_MOST_MATCHES = 20
_AROUND_MATCH = 150


def excerpt(text: str, limit: int, handle: int | None) -> str:
    """The start and end of `text`, in `limit` characters with the note that says what is missing."""

    def note(left_out: int, offset: int) -> str:
        how = f': {READ_TOOL}(handle="r{handle}", offset={offset})' if handle else ""
        return f"\n[{left_out} of {len(text)} characters left out{how}]\n"

    if len(text) <= limit:
        return text
    room = max(limit - len(note(len(text), limit)), min(limit // 2, 40))
    tail = room // 4
    head = room - tail
    return text[:head] + note(len(text) - room, head) + text[len(text) - tail :]


def cut(event: CallFinished, limit: int | None, first_handle: int) -> CallFinished:
    if limit is None or len(event.text) <= limit:
        return event
    return structs.replace(event, text=excerpt(event.text, limit, first_handle + event.call), full=event.text)


def stub(result: ToolResult) -> str:
    whole = result.full or result.text
    lost = " Its images are gone." if result.images else ""
    return f'{whole[:60]}… [{len(whole)} characters, put away: {READ_TOOL}(handle="r{result.handle}")]{lost}'


def page(result: ToolResult, offset: int, length: int) -> str:
    whole = result.full or result.text
    end = min(len(whole), offset + length)
    more = f"; next offset={end}" if end < len(whole) else ""
    return f"{whole[offset:end]}\n[characters {min(offset, end)} to {end} of {len(whole)}{more}]"


def search(results: Iterable[ToolResult], query: str, offset: int, length: int) -> str:
    """Where `query` occurs as plain text in any case, from `offset` on, in about `length` characters."""
    pattern = re.compile(re.escape(query), re.IGNORECASE)
    found: list[str] = []
    for result in results:
        whole, position = result.full or result.text, offset
        while match := pattern.search(whole, position):
            start = max(0, match.start() - _AROUND_MATCH)
            position = match.end() + _AROUND_MATCH
            place = f'[handle="r{result.handle}", offset={start}] {whole[start:position]}'
            length -= len(place) + 1
            if found and (length < 0 or len(found) == _MOST_MATCHES):
                more = f'[More matches from handle="r{result.handle}", offset={match.start()}.]'
                return "\n".join([*found, more])
            found.append(place)
            position = max(match.end(), position - len(query) + 1)
    return "\n".join(found) or f"No match for {query!r}. The search is for exact text, in any case."
