"""Reading, searching and editing text, however its lines end."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

lazy import re2  # type: ignore[import-untyped]

from treadle.tools._outcome import ToolError

PAGE_CHARS = 30_000  # so that a page and its note fit in a result of the default size
SNIFFED_BYTES = 8192
_MATCH_BYTES = 300
_UNDECODED = re.compile("[\udc80-\udcff]")


def is_binary(start: bytes) -> bool:
    return b"\0" in start


def read_lines(file: BinaryIO, first: int, last: int | None) -> str:
    """Lines `first` to `last`, counted from 1, or as many as fit on a page, with a note of where to go on."""
    page: list[str] = []
    room, number = PAGE_CHARS, 0
    with io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape", newline="\n") as text:
        while number != last and (line := text.readline(PAGE_CHARS)):
            number, rest = number + 1, line
            while len(rest) == PAGE_CHARS and rest[-1] != "\n" and (rest := text.readline(PAGE_CHARS)):
                line = f"{line[:PAGE_CHARS]}\n[Line {number} is cut here. Look into it with search_files.]\n"
            if number < first:
                continue
            if (room := room - len(line)) < 0 and page:
                page.append(f"[The file goes on. Continue with start_line={number}.]")
                break
            page.append(line)
    if number < first and first > 1:
        raise ToolError(f"There is no line {first}: the file has {number}.")
    shown, bad = _UNDECODED.subn("\ufffd", "".join(page).replace("\r\n", "\n"))
    if bad:
        shown += "\n[This file is not UTF-8. Each \ufffd stands for a byte that rewriting it would lose.]"
    return shown or "(empty file)"


def compile_pattern(pattern: str) -> Any:
    """With RE2, which takes linear time on any pattern. Python's own engine can take years, unstoppably."""
    options = re2.Options()
    options.log_errors, options.never_nl, options.never_capture = False, True, True
    try:
        return re2.compile(b"(?m)" + pattern.encode(), options)
    except re2.error as error:
        raise ToolError(
            f"The pattern is no valid regular expression: {error.args[0].decode(errors='replace'):.200}. "
            "Escape special characters with a backslash. Lookarounds and backreferences are not supported."
        ) from None


def matching_lines(pattern: Any, data: bytes) -> Iterator[tuple[int, str]]:
    """The number of each line that matches, and the part of it around the match."""
    data = data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").removesuffix(b"\n")
    number, position = 1, 0
    while data and position <= len(data) and (match := pattern.search(data, position)):
        found = match.start()
        number += data.count(b"\n", position, found)
        start, end = data.rfind(b"\n", 0, found) + 1, data.find(b"\n", found)
        end = len(data) if end < 0 else end
        start = max(start, min(found - _MATCH_BYTES // 3, end - _MATCH_BYTES))
        yield number, data[start : min(end, start + _MATCH_BYTES)].decode(errors="replace")
        number, position = number + 1, end + 1


def replace_text(data: bytes, old_text: str, new_text: str, every: bool, max_bytes: int) -> tuple[bytes, int]:
    """The edited file and the count of replacements. All bytes but those replaced stay as they were."""
    old, new = (text.encode().replace(b"\r\n", b"\n") for text in (old_text, new_text))
    if not (old + new).isascii() and _UNDECODED.search(data.decode(errors="surrogateescape")):
        raise ToolError(
            "The file is not UTF-8, so old_text and new_text can only be ASCII: other characters would "
            "leave it in two encodings. Edit round them, or have the file converted."
        )
    plain = data.replace(b"\r\n", b"\n")
    if not old or not (count := plain.count(old)):
        raise ToolError(
            "old_text is not in the file. Read it again, and copy the text with its exact spacing."
        )
    if not every and plain.find(old, plain.find(old) + 1) >= 0:
        raise ToolError(
            "old_text is in the file more than once. Include more of the lines around it, or set replace_all."
        )
    if len(data) + count * (len(new) - len(old)) > max_bytes:
        raise ToolError(f"The edit would make the file larger than {max_bytes >> 20} MB.")
    forms = {False: new, True: new.replace(b"\n", b"\r\n")}
    edited, position, line_end, crlf = bytearray(), 0, -1, False
    last_end = data.rfind(b"\n")
    for kept in plain.split(old)[:-1]:
        start = _advance(data, position, kept)
        if line_end < min(start, last_end):  # new lines end as the line does that the match starts on
            line_end = data.find(b"\n", min(start, last_end))
            crlf = data[line_end - 1 : line_end] == b"\r"
        edited += data[position:start] + forms[crlf]
        position = _advance(data, start, old)
    return bytes(edited) + data[position:], count


def _advance(data: bytes, position: int, plain: bytes) -> int:
    """Where `plain`, which begins at `position`, ends in `data`, whose lines may end in CRLF."""
    for _ in range(plain.count(b"\n")):
        position = data.index(b"\n", position) + 1
    return position + len(plain) - (plain.rfind(b"\n") + 1)
