"""A batch's prompts. All are checked before any is run, and they wait on disk, so memory stays flat."""

import hashlib
import io
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from treadle.core._errors import ConfigError

MAX_LINE_CHARS = 20_000_000

_EXAMPLE = 'Write one object on each line, such as {"id": "a1", "prompt": "Say hello."}'


class Entry(Struct):
    """A line of the file. Other keys are the user's own, and are left alone."""

    prompt: str
    id: str | int | None = None


class Job(Struct, array_like=True):
    """`key` depends on the entry and not on its place, so an edit to the file redoes no other line."""

    position: int
    key: str
    entry: Entry


def spool_jobs(path: str, spool: IO[bytes]) -> int:
    """Copy the file's prompts to `spool`, and count them. A bad line is a `ConfigError` that names it."""
    suffixes = Path(path.lower()).suffixes
    if suffixes[-1:] == [".json"]:
        raise ConfigError(f"{path} is a .json file, which is not read by lines. {_EXAMPLE} Name it .jsonl.")
    has_objects = ".jsonl" in suffixes or ".ndjson" in suffixes
    line_of_id: dict[str | int, int] = {}
    copies: Counter[bytes] = Counter()
    count = 0
    for number, line in _lines(path):
        try:
            entry = _entry(line, has_objects)
            if entry.id is not None and line_of_id.setdefault(entry.id, number) != number:
                raise ValueError(
                    f"the id {entry.id!r:.80} is also on line {line_of_id[entry.id]}. Change one."
                )
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
        digest = hashlib.sha256(msgspec.json.encode(entry)).digest()[:8]
        copies[digest] += 1
        spool.write(msgspec.json.encode(Job(count, f"{digest.hex()}-{copies[digest]}", entry)) + b"\n")
        count += 1
    if not count:
        raise ConfigError(f"{path} holds no prompts. Put one on each line.")
    return count


def spooled_jobs(spool: IO[bytes]) -> Iterator[Job]:
    spool.seek(0)
    return map(msgspec.json.Decoder(Job).decode, spool)


def _lines(path: str) -> Iterator[tuple[int, str]]:
    """Each line that isn't blank, with its number."""
    try:
        with open(path, "rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape")
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARS:
                    raise ConfigError(f"{path}, line {number}: it is over {MAX_LINE_CHARS:,} characters.")
                if text := line.lstrip("\ufeff").strip():  # Files that were joined keep their BOMs.
                    yield number, text
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not Unicode text. Save it as UTF-8.") from None


def _entry(line: str, has_objects: bool) -> Entry:
    if "\0" in line:
        raise ValueError("it holds a NUL character, so it is not text. Save the file as plain UTF-8 text.")
    if any("\udc80" <= char <= "\udcff" for char in set(line)):
        raise ValueError("it is not UTF-8 text. Save the file as UTF-8.")
    if not has_objects:
        return Entry(line)
    try:
        entry = msgspec.json.decode(line, type=Entry)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{error}. {_EXAMPLE}") from None
    if not entry.prompt.strip():
        raise ValueError("its prompt is empty. Fill it in, or remove the line.")
    return entry
