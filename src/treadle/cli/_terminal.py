"""The standard streams, and writing text from a model or a tool to them so that it stays text."""

import functools
import io
import json
import os
import re
import sys
import unicodedata
from typing import TextIO
lazy import logging

_NOT_PLAIN = re.compile(r"[^ -~]")
# Drawn as nothing, although Unicode counts them as letters, marks or symbols, or has yet to assign them.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u2800\u3164\ufe00-\ufe0f\uffa0\ufff0-\ufff8"
    "\U000e0000-\U000e0fff]"
)
_JOINERS = "\u200c\u200d\ufe0e\ufe0f"  # Emoji and several scripts are spelt with these.


def safe(text: str, *, one_line: bool = False) -> str:
    """`text` with whatever could steer a terminal, reorder a line or hide in it written as a JSON escape.

    Prose keeps its line ends, tabs, special spaces, and joiners outside ASCII words. `one_line` keeps none.
    """

    def escape(match: re.Match[str]) -> str:
        char, before = match[0], match.string[match.start() - 1 : match.start()]
        kind = unicodedata.category(char)
        is_hidden = kind[0] == "Z" or kind in ("Cc", "Cf", "Cs") or _BLANK.match(char)
        is_prose = char in "\n\t" or kind == "Zs" or (char in _JOINERS and not before.isascii())
        return json.dumps(char)[1:-1] if is_hidden and (one_line or not is_prose) else char

    return _NOT_PLAIN.sub(escape, text if one_line else text.replace("\r\n", "\n"))


def say(line: str = "") -> None:
    """One line to standard error."""
    write(safe(line, one_line=True) + "\n", sys.stderr)


def write(text: str, stream: TextIO) -> None:
    """A reader that has left is no reason to stop a run, nor to change its exit status."""
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        discard(stream)


def discard(stream: TextIO) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def is_attended() -> bool:
    """Whether a person can see a question and answer it."""
    return os.isatty(0) and os.isatty(2)


def prepare_streams() -> None:
    """Pipes and files get UTF-8. A closed stream is opened on nothing, lest a journal take its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None:
            stream = os.fdopen(os.open(os.devnull, os.O_RDWR), mode, closefd=False)
            setattr(sys, name, stream)
        if mode == "w" and isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def escape_logs() -> None:
    """Warnings quote vendors and servers."""

    class Formatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return safe(super().format(record))

    if logging.lastResort:
        logging.lastResort.setFormatter(Formatter())
        logging.getLogger("treadle").addHandler(logging.lastResort)


class _Escaping(io.TextIOWrapper):
    def write(self, text: str, /) -> int:
        super().write(safe(text))
        return len(text)

    def isatty(self) -> bool:
        return False


@functools.cache
def reserved_stdout() -> TextIO:
    """Standard output, for results alone. From the first call on, all other printing goes to standard error.

    That lasts as long as the process, since tools also print from threads and at exit.
    """
    ours = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors, closefd=False)
    os.dup2(2, 1)
    theirs = io.FileIO(1, "w", closefd=False)
    sys.stdout = _Escaping(theirs, sys.stderr.encoding, sys.stderr.errors, line_buffering=True)
    return ours
