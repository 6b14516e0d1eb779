"""A chat's turn on the screen: Markdown as it streams, and the tools that are running."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.file_proxy import FileProxy
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment
from rich.spinner import Spinner
from rich.text import Text

from treadle.cli._terminal import safe
from treadle.cli._trace import MOST_CHARS, call_text, follow, trace_line
from treadle.core._exchange import TextDelta
from treadle.runtime._result import Result
from treadle.runtime._stream import Retrying, StreamEvent, SyncStream, ToolFinished, ToolStarted

_MOST_LIVE_CHARS = 4000
_MOST_LIVE_CALLS = 5
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])  # Rich hides HTML.


class SafeMarkdown(Markdown):
    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)  # A link shows where it leads.
        self.parsed = _PARSER.parse(safe(text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # Entities and links are decoded by the parser, so its output needs escaping as much as its input.
        for part in super().__rich_console__(console, options):
            for segment in [part] if isinstance(part, Segment) else console.render(part, options):
                yield Segment(safe(segment.text), segment.style)


class _Printed(FileProxy):
    """What tools print, drawn above the part of the screen that is redrawn."""

    def write(self, text: str) -> int:
        super().write(safe(text))
        return len(text)


class TurnView:
    """A reply stays in the redrawn part of the screen until it is whole, since a retry may void it."""

    def __init__(self) -> None:
        self._console = Console(file=sys.stderr, highlight=False, markup=False)
        self._reply = io.StringIO()
        self._running: dict[str, Text] = {}
        self._spinner = Spinner("dots", style="dim")

    def follow(self, stream: SyncStream[Any]) -> Result[Any]:
        self._running = {}
        printed = _Printed(self._console, sys.stderr)
        try:
            with (
                Live(self, console=self._console, transient=True, refresh_per_second=10),
                redirect_stdout(printed),
                redirect_stderr(printed),
            ):
                result = follow(stream, self._watch)
                if result.status == "done" and self._reply.getvalue() != result.text:  # a final tool's
                    self._reply = io.StringIO(result.text)
                return result
        finally:
            printed.flush()
            self._print_reply()

    def _watch(self, event: StreamEvent[Any]) -> None:
        match event:
            case TextDelta(text):
                self._reply.write(text)
            case Retrying():
                self._reply = io.StringIO()
            case ToolStarted(_, call):
                self._print_reply()
                status = safe(f"running {call_text(call, MOST_CHARS)}", one_line=True)
                self._running[call.id] = Text(status, "cyan", no_wrap=True, overflow="ellipsis")
            case ToolFinished(_, call):
                self._print_reply()
                self._running.pop(call.id, None)
        if line := trace_line(event):
            self._console.print(Text(safe(line, one_line=True), "dim"), soft_wrap=True)

    def _print_reply(self) -> None:
        text, self._reply = self._reply.getvalue(), io.StringIO()
        if text.strip():
            self._console.print(SafeMarkdown(text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        running = list(self._running.values())[:_MOST_LIVE_CALLS]
        room = max(1, console.height - len(running) - 2)
        if text := _tail(self._reply.getvalue()):
            for line in console.render_lines(SafeMarkdown(text), options, pad=False)[-room:]:
                yield from (*line, Segment.line())
        yield from running
        yield self._spinner


def _tail(text: str) -> str:
    """The end of a reply, so that a redraw costs the same however long it grows."""
    if len(text) <= _MOST_LIVE_CHARS:
        return text
    head, tail = text[:-_MOST_LIVE_CHARS], text[-_MOST_LIVE_CHARS:]
    return "```\n" * (head.count("```") % 2) + tail
