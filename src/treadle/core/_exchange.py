"""One exchange with a model: the request, the deltas on the way, and the reply or the fault."""

from typing import Any, Literal, Self

from msgspec import Struct, structs

from treadle.core._messages import Assistant, Message

Stop = Literal["end", "tool_calls", "length", "refusal", "pause", "unusable"]


class Declaration(Struct, frozen=True, eq=False, weakref=True):
    """A tool as the model is told of it, under a name that every vendor accepts.

    Compared by identity, so that a model can keep its encoded bytes.
    """

    name: str
    description: str
    parameters: dict[str, Any]


class Request(Struct, frozen=True):
    """What a model is asked. `tool_choice` is `auto`, `none`, `required` or a declared name."""

    messages: tuple[Message, ...]
    instructions: str = ""
    tools: tuple[Declaration, ...] = ()
    tool_choice: str = "auto"

    def replace(self, **changes: Any) -> Self:
        return structs.replace(self, **changes)


class Tokens(Struct, frozen=True, omit_defaults=True):
    """`input` includes those read from and written to the cache, and `output` includes reasoning."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0


class Reply(Struct, frozen=True):
    """A reply that arrived whole.

    An `unusable` one is neither an answer nor a set of calls to run: its calls were lost, malformed or
    written as text, or it ended for a reason that we don't know. `detail` then gives the user the cause and
    the fix, and `feedback`, if any, tells the model how to do better. For a refusal, `detail` says why.
    """

    message: Assistant
    stop: Stop = "end"
    tokens: Tokens = Tokens()
    detail: str = ""
    feedback: str = ""

    def replace(self, **changes: Any) -> Self:
        return structs.replace(self, **changes)


class Fault(Exception):
    """One attempt at a request failed. The message is the vendor's own where it gave one, and holds no key.

    `passing` and `rate_limit` are worth another attempt, `overflow` needs a shorter conversation, and
    nothing mends `fatal`. `billed` says that the vendor may have charged for the attempt.
    """

    def __init__(
        self,
        message: str,
        kind: Literal["passing", "rate_limit", "overflow", "fatal"],
        *,
        retry_after_s: float | None = None,
        billed: bool = False,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after_s = retry_after_s
        self.billed = billed


class TextDelta(Struct, frozen=True, gc=False):
    """A piece of the reply's visible text."""

    text: str


class ReasoningDelta(Struct, frozen=True, gc=False):
    """A piece of the model's reasoning."""

    text: str


Delta = TextDelta | ReasoningDelta
