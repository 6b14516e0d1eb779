"""Tools for the files of one workspace."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from treadle.core._errors import ConfigError
from treadle.core._messages import Image
from treadle.sandbox._paths import real_folder
from treadle.tools._options import flag
from treadle.tools._outcome import ToolError
from treadle.tools._text_files import (
    SNIFFED_BYTES,
    compile_pattern,
    is_binary,
    matching_lines,
    read_lines,
    replace_text,
)
from treadle.tools._tool import Tool, Toolset, tool
from treadle.tools._workspace import Place, TooLarge, Workspace

MAX_LISTED = 500
MAX_MATCHES = 100
MAX_SEARCH_S = 20
MAX_IMAGE_BYTES = 5 * 2**20
MAX_WHOLE_BYTES = 20 * 2**20  # for a search or an edit, which hold the file in memory
MAX_READ_BYTES = 256 * 2**20


class Files(Toolset):
    """`list_files`, `read_file` and `search_files`; with `write`, also `write_file` and `edit_file`.

    The last two are `destructive`. No path leads out of `workspace`, `.env` files are hidden, and `.git` is
    read-only.
    """

    def __init__(self, workspace: str | os.PathLike[str], *, write: bool = False) -> None:
        self._workspace = Workspace(real_folder(workspace, "workspace"))
        self._writing = threading.Lock()  # or of two runs that edit one file, one would lose its edit
        self._tools: list[Tool[..., Any]] = [
            tool(self._list_files, name="list_files", effect="read"),
            tool(self._read_file, name="read_file", effect="read"),
            tool(self._search_files, name="search_files", effect="read"),
        ]
        if flag("write", write):
            self._tools.append(tool(self._write_file, name="write_file", effect="destructive"))
            self._tools.append(tool(self._edit_file, name="edit_file", effect="destructive"))

    def __iter__(self) -> Iterator[Tool[..., Any]]:
        return iter(self._tools)

    def renamed(self, member: Tool[..., Any]) -> Tool[..., Any]:
        return tool(member, name=f"{os.path.basename(self._workspace.root)}_{member.name}")

    def _list_files(self, path: str = ".", glob: str = "*") -> str:
        """List the files under a folder, at any depth. Dependency folders are entered only if named.

        Args:
            path: The folder, relative to the workspace.
            glob: Only names or paths like this, such as *.py or tests/*.
        """
        with self._workspace.visit(path) as top:
            found = (place.name + "/" * is_folder for place, is_folder in _like(glob, top))
            names = list(islice(found, MAX_LISTED + 1))
        lines = sorted(names[:MAX_LISTED])
        if len(names) > MAX_LISTED:
            lines.append(f"[Only the nearest {MAX_LISTED} are listed. Narrow it with path or glob.]")
        return "\n".join(lines) or "(no files)"

    def _read_file(self, path: str, start_line: int = 1, end_line: int | None = None) -> str | Image:
        """Read a text file, or look at a picture.

        Args:
            path: The file, relative to the workspace.
            start_line: The first line to read, counted from 1.
            end_line: The last line to read. By default, the file's last.
        """
        if start_line < 1 or (end_line is not None and end_line < start_line):
            raise ToolError("Lines are counted from 1, and end_line can't be before start_line.")
        with self._workspace.visit(path) as place, place.open(MAX_READ_BYTES) as file:
            if not is_binary(file.read(SNIFFED_BYTES)):
                file.seek(0)
                return read_lines(file, start_line, end_line)
            file.seek(0)
            if len(data := file.read(MAX_IMAGE_BYTES + 1)) <= MAX_IMAGE_BYTES:
                with suppress(ConfigError):
                    return Image(data)
        raise _not_text(path)

    def _search_files(self, pattern: str, path: str = ".", glob: str = "*") -> str:
        """Find the lines that match a regular expression, as file:line:text. Only UTF-8 text is searched.

        Args:
            pattern: The expression, in RE2 syntax. Begin it with (?i) to ignore case.
            path: The folder or file to search, relative to the workspace.
            glob: Only names or paths like this, such as *.py or tests/*.
        """
        compiled, deadline = compile_pattern(pattern), time.monotonic() + MAX_SEARCH_S
        lines: list[str] = []
        notes: list[str] = []
        with self._workspace.visit(path) as top:
            for place in (place for place, is_folder in _like(glob, top) if not is_folder):
                try:
                    matches = islice(matching_lines(compiled, _whole_text(place)), MAX_MATCHES + 1)
                    lines += [f"{place.name}:{number}:{text}" for number, text in matches]
                except (ToolError, OSError) as error:
                    if place is top:
                        raise
                    if isinstance(error, TooLarge):  # unlike binary files and links, it may hold a match
                        notes.append(f"[Not searched: {error}]")
                if len(lines) > MAX_MATCHES or time.monotonic() > deadline:
                    notes.insert(0, "[The search stopped early. Narrow it with pattern, path or glob.]")
                    break
        return "\n".join([*(lines[:MAX_MATCHES] or ["(no matches)"]), *notes[:10]])

    def _write_file(self, path: str, content: str) -> str:
        """Create a file, with any folders that it needs, or replace all of its content.

        Args:
            path: The file, relative to the workspace.
            content: The whole new text.
        """
        if path.endswith("/"):
            raise ToolError(f"{path} names a folder. Write a file in it, and the folder is made as well.")
        data = content.encode()
        with self._writing, self._workspace.visit(path, write=True) as place:
            place.replace(data)
        return f"Wrote {len(data):,} bytes to {place.name}."

    def _edit_file(self, path: str, old_text: str, new_text: str, replace_all: bool = False) -> str:
        """Replace a piece of text in a file.

        Args:
            path: The file, relative to the workspace.
            old_text: The exact text to replace, with enough around it to occur only once.
            new_text: What to put in its place.
            replace_all: Replace every occurrence.
        """
        with self._writing, self._workspace.visit(path, write=True) as place:
            data, count = replace_text(_whole_text(place), old_text, new_text, replace_all, MAX_WHOLE_BYTES)
            place.replace(data)
        return f"Made {count} replacement{'s' * (count > 1)} in {place.name}."


def _like(glob: str, top: Place) -> Iterator[tuple[Place, bool]]:
    """What is under `top` and fits `glob` in any ending of its path. `*` matches across folders."""
    if re.search(r"\{[^{},]*,", glob):
        raise ToolError("A glob can't list choices in braces. Make one call for each, or leave it out.")
    literal = "/" + glob.removeprefix("./")  # a name may hold brackets, as [id].tsx does
    glob = "*" + literal
    shallow = glob.replace("**/", "")  # which also stands for no folder at all
    for place, is_folder in top.walk():
        path = f"/{place.name}"
        if fnmatchcase(path, glob) or fnmatchcase(path, shallow) or path.endswith(literal):
            yield place, is_folder


def _whole_text(place: Place) -> bytes:
    with place.open(MAX_WHOLE_BYTES) as file:
        if is_binary(start := file.read(SNIFFED_BYTES)):
            raise _not_text(place.name)
        return start + file.read()


def _not_text(path: str) -> ToolError:
    return ToolError(f"{path} is not UTF-8 text: it is binary, UTF-16, or a picture of over 5 MB.")
