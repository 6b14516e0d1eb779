"""A scripted job that needs more context than its server allows."""

from support.server import Fail, Say, call
from treadle import tool

TOO_LONG = Fail(400, "prompt is too long", "context_length_exceeded")


@tool(effect="read")
def fetch(page: int, size: int = 10_000) -> str:
    return f"{'a' * (size // 2)} secret-{page}={page * 7919} {'z' * (size // 2)}"


class Job:
    """Fetches pages, then searches for a fact in the third, behind a window that counts 4 bytes a token."""

    def __init__(self, pages, window):
        self.left = [call("fetch", page=n) for n in range(1, pages + 1)] + [
            call("read_result", query="secret-3=")
        ]
        self.window, self.overflows, self.summaries = window, 0, 0

    def __call__(self, seen):
        usage = (len(seen.raw) // 4, 10)
        if usage[0] > self.window:
            self.overflows += 1
            return TOO_LONG
        if not seen.tools:
            self.summaries += 1
            return Say("Pages were fetched.", usage=usage)
        assert "The task." in seen.prompts[0] and seen.instructions == "Rules."
        return Say(calls=[self.left.pop(0)], usage=usage) if self.left else Say(seen.results[-1], usage=usage)
