"""A model that says what it is told to."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from treadle.core._errors import ConfigError
from treadle.core._exchange import Delta, Fault, Reply, Request, TextDelta, Tokens
from treadle.core._messages import Assistant, Call
from treadle.models._model import Model, Prepared
from treadle.models._prices import Price
from treadle.wire._calls import read_call

Line = str | Call | Sequence[str | Call] | Reply

_FREE = Price(0, 0)


def call(tool: str, /, **arguments: Any) -> Call:
    """A call of `tool`, for a script."""
    return read_call("", tool, json.dumps(msgspec.to_builtins(arguments)))


class ScriptedModel(Model):
    """Gives the replies of `script` in turn, and keeps what it was sent in `requests`.

    A reply is text, a `call`, a list of those, or a function from the request to one of these. In place of
    the whole script, such a function answers every request. Four bytes count as a token, at `price`.
    """

    name = "scripted"
    retries = 0

    def __init__(
        self,
        script: Iterable[Line | Callable[[Request], Line]] | Callable[[Request], Line],
        *,
        price: Price = _FREE,
    ) -> None:
        if isinstance(script, str):
            raise ConfigError(f"A script is a list of replies: ScriptedModel([{script!r}]).")
        self.requests: list[Request] = []
        self.given_price = price
        self._script = script if callable(script) else deque(script)

    def __repr__(self) -> str:
        return "ScriptedModel(…)"

    def prepare(self, request: Request, previous: Prepared | None = None) -> Prepared:
        known = previous.request.messages if previous else ()
        if previous and request.messages[: len(known)] == known:
            return Prepared(
                request, previous.size + len(msgspec.json.encode(request.messages[len(known) :])), 0
            )
        return Prepared(request, len(msgspec.json.encode(request)), 0)

    async def send(
        self,
        prepared: Prepared,
        *,
        max_output_tokens: int | None = None,
        on_deltas: Callable[[list[Delta]], None] | None = None,
    ) -> Reply:
        self.requests.append(prepared.request)
        if not self._script:
            raise Fault(f"the script has no reply left for request {len(self.requests)}", "fatal")
        line = self._script if callable(self._script) else self._script.popleft()
        reply = _reply(line(prepared.request) if callable(line) else line, prepared.size)
        if on_deltas:
            on_deltas([TextDelta(word) for word in re.findall(r"\S+\s*|\s+", reply.message.text)])
        return reply


def _reply(line: Line, request_bytes: int) -> Reply:
    if isinstance(line, Reply):
        return line
    parts = line if isinstance(line, list | tuple) else [line]
    if not all(isinstance(part, str | Call) for part in parts):
        raise ConfigError(f"A script's reply is text, a call(…) or a list of them, not {line!r}.")
    calls = tuple(part for part in parts if isinstance(part, Call))
    message = Assistant("".join(part for part in parts if isinstance(part, str)), calls)
    tokens = Tokens(request_bytes // 4, len(msgspec.json.encode(message)) // 4)
    return Reply(message, "tool_calls" if calls else "end", tokens)
