"""What the four codecs share: a request is put together from bytes that were each encoded once.

A body is `head + messages + tail`. All that may change from step to step is in the tail, so each request
starts with the bytes of the last, and the vendor's prompt cache hits.
"""

import re
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from msgspec import Struct

from treadle.core._errors import ConfigError
from treadle.core._exchange import Declaration, Request
from treadle.core._messages import Assistant, Image, Message, Results, User
from treadle.wire._calls import PORTABLE_ID
from treadle.wire._json import Json, encode, members, storable
from treadle.wire._reader import Reader

EMPTY = "(empty)"  # stands in where a vendor refuses blank text

_CAP_FIELDS = (
    *("max_completion_tokens", "max_tokens", "max_output_tokens", "maxOutputTokens"),
    *("max_new_tokens", "n_predict", "num_predict"),
)
_CANDIDATE_FIELDS = ("n", "best_of", "candidateCount")
_OWN_FIELDS = {
    *("model", "messages", "input", "contents", "stream"),
    *("system", "instructions", "systemInstruction", "system_instruction"),
}
_TAIL_BYTES = 320  # room for the tool choice, the cap and the stream's options
_GO_ON = User(("Continue.",))


class Dialect(Struct, frozen=True):
    """How a compatible vendor departs from openai-chat."""

    cap_field: str = "max_completion_tokens"
    call_ids: str = PORTABLE_ID.pattern
    stream_options: bool = True
    user_after_tool: bool = True
    reasoning_on_calls: bool = False  # a turn with calls is refused without `reasoning_content`
    signed_calls: bool = False  # a call is refused without Gemini's thought signature


class Prepared(Struct, frozen=True):
    """An encoded request. `size` bounds its body's bytes, leaving out the data of its `images`."""

    request: Request
    size: int
    images: int
    codec: Codec | None = None
    head: bytes = b""
    pieces: tuple[bytes, ...] = ()  # one for each message
    pieces_size: int = 0


class Codec(ABC):
    """Encodes requests for one model. `origin` says whose native data may be echoed."""

    READER: ClassVar[type[Reader]]
    DEFAULTS: ClassVar[Json] = {}
    USER_OPENS: ClassVar[bool] = False  # the vendor refuses a conversation that the model opens
    PAUSES: ClassVar[bool] = False  # the vendor may pause a turn, and wants it back as the last message
    legal_ids: re.Pattern[str] = PORTABLE_ID

    def __init__(
        self, model: str, origin: str, settings: Mapping[str, Any], cap: int | None, dialect: Dialect
    ) -> None:
        self.model = model
        self.origin = origin
        self.dialect = dialect
        self._settings = self._adopt({**self.DEFAULTS, **_checked(settings)})
        self._server_tools = [encode(tool) for tool in self._settings.pop("tools", None) or ()]
        self.cap_field, set_cap = self._take_cap()
        self.cap = cap or set_cap
        self._tail_size = len(encode(self._settings)) + _TAIL_BYTES
        self._declarations: WeakKeyDictionary[Declaration, bytes] = WeakKeyDictionary()
        self._last_head: tuple[tuple[Declaration, ...], str, bytes] | None = None
        self._usual_tails: dict[tuple[bool, bool], bytes] = {}

    @abstractmethod
    def path(self, stream: bool) -> str:
        """What follows the base URL."""

    @abstractmethod
    def _head(self, instructions: str, tools: list[bytes]) -> bytes:
        """The body, up to where the first message goes."""

    @abstractmethod
    def _tail(self, fields: Json, tool_choice: str | None, cap: int | None, stream: bool) -> None:
        """Add to the settings in `fields`. `tool_choice` is None where no tool is offered."""

    @abstractmethod
    def _declaration(self, tool: Declaration) -> Json: ...

    @abstractmethod
    def _user(self, parts: Sequence[str | Image], before: Message | None) -> list[Json]: ...

    @abstractmethod
    def _assistant(self, message: Assistant, echo: Any) -> list[Json]: ...

    @abstractmethod
    def _results(self, message: Results, before: Message | None) -> list[Json]: ...

    def reader(self, request: Request) -> Reader:
        return self.READER(self.origin, request.tools)

    def prepare(self, request: Request, previous: Prepared | None = None) -> Prepared:
        messages = request.messages
        pieces: tuple[bytes, ...] = ()
        size = images = 0
        if previous is not None and previous.codec is self:
            pieces, size, images = _unchanged(previous, messages)
        added = []
        for index in range(len(pieces), len(messages)):
            added.append(self._piece(messages, index, first=not size))
            pictures, data_size = _pictures(messages[index])
            size += len(added[-1]) - data_size
            images += pictures
        head = self._cached_head(request)
        return Prepared(
            request, len(head) + size + self._tail_size, images, self, head, (*pieces, *added), size
        )

    def body(self, prepared: Prepared, *, stream: bool, cap: int | None = None) -> bytes:
        """The bytes to send. `cap` is a budget's, and nothing in the settings can lift it."""
        request = prepared.request
        if cap is None and request.tool_choice == "auto":
            key = (stream, bool(request.tools))
            tail = self._usual_tails.get(key)
            if tail is None:
                tail = self._usual_tails[key] = self._encoded_tail(request, stream, None)
        else:
            tail = self._encoded_tail(request, stream, cap)
        return b"".join((prepared.head, *prepared.pieces, self._ending(prepared), tail))

    def without_echoes(self, request: Request) -> Request | None:
        """The request as another vendor would get it, or None where that makes no difference."""
        messages = tuple(
            Assistant(message.text, message.calls)
            if isinstance(message, Assistant) and self._echo(message)
            else message
            for message in request.messages
        )
        return None if messages == request.messages else request.replace(messages=messages)

    def _awaits_user(self, message: Message) -> bool:
        """Only the vendor that paused a turn can pick it up. Any other needs the user to speak next."""
        return isinstance(message, Assistant) and not (self.PAUSES and self._echo(message))

    def _ending(self, prepared: Prepared) -> bytes:
        messages = prepared.request.messages
        if messages and not self._awaits_user(messages[-1]):
            return b""
        return self._piece((*messages[-2:], _GO_ON), len(messages[-2:]), first=not prepared.pieces_size)

    def _piece(self, messages: Sequence[Message], index: int, *, first: bool) -> bytes:
        message = messages[index]
        index -= 1
        while index >= 0 and _is_silent(messages[index]):
            index -= 1
        before = messages[index] if index >= 0 else None
        if isinstance(message, Results):
            items = self._results(message, before)
        elif isinstance(message, Assistant):
            items = self._assistant(message, self._echo(message))
            if items and (self.USER_OPENS if before is None else self._awaits_user(before)):
                items = self._user(_GO_ON.parts, None) + items
        else:
            parts = [part for part in message.parts if not isinstance(part, str) or part.strip()]
            items = self._user(parts or [EMPTY], before)
        if not items:
            return b""
        return (b"" if first else b",") + encode(items)[1:-1]

    def _echo(self, message: Message | None) -> Any:
        native = message.native if isinstance(message, Assistant) else None
        return native.data if native is not None and native.origin == self.origin else None

    def _cached_head(self, request: Request) -> bytes:
        last = self._last_head
        if last is not None and last[0] == request.tools and last[1] == request.instructions:
            return last[2]
        tools = []
        for tool in request.tools:
            encoded = self._declarations.get(tool)
            if encoded is None:
                encoded = self._declarations[tool] = encode(self._declaration(tool))
            tools.append(encoded)
        head = self._head(request.instructions if request.instructions.strip() else "", tools)
        self._last_head = (request.tools, request.instructions, head)
        return head

    def _tools_member(self, tools: list[bytes]) -> bytes:
        tools = tools + self._server_tools
        return b',"tools":[%b]' % b",".join(tools) if tools else b""

    def _encoded_tail(self, request: Request, stream: bool, budget: int | None) -> bytes:
        fields: Json = storable(self._settings)  # a deep copy
        if not request.tools and not self._server_tools:  # vendors refuse these without tools
            for name in ("tool_choice", "parallel_tool_calls", "toolConfig"):
                fields.pop(name, None)
        if budget is not None:
            for name in _CANDIDATE_FIELDS:  # each candidate would get the whole cap
                self._generation(fields).pop(name, None)
        cap = self.cap if budget is None else min(budget, self.cap or budget)
        self._tail(fields, request.tool_choice if request.tools else None, cap, stream)
        return b"]%b}" % members({key: value for key, value in fields.items() if value is not None})

    def _adopt(self, settings: Json) -> Json:
        """The settings, in the spelling that the codec works with."""
        return settings

    def _generation(self, fields: Json) -> Json:
        """The object in which the cap and the number of candidates go."""
        return fields

    def _take_cap(self) -> tuple[str, int | None]:
        """Take every spelling of the cap out of the settings, and give the lowest."""
        caps = []
        for holder in (self._settings, self._generation(self._settings)):
            for name in _CAP_FIELDS:
                value = holder.pop(name, None)
                if value is not None and type(value) is not int:
                    raise ConfigError(f"settings[{name!r}] must be a whole number, not {value!r}.")
                if value is not None and value > 0:
                    caps.append((value, name))
        cap, name = min(caps, default=(None, ""))
        return name, cap


def _checked(settings: Mapping[str, Any]) -> Json:
    if not settings:
        return {}
    if taken := _OWN_FIELDS.intersection(settings):
        raise ConfigError(f"settings can't hold {min(taken)!r}: Treadle sets it from the agent and the run.")
    try:
        copy: Json = storable(dict(settings))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"settings go into the request's body, so they must be JSON: {error}") from None
    return copy


def _unchanged(previous: Prepared, messages: tuple[Message, ...]) -> tuple[tuple[bytes, ...], int, int]:
    """The pieces that still hold, with their size and their number of images."""
    old = previous.request.messages
    if messages[: len(old)] == old:  # by identity, as a rule, so no message is looked into
        return previous.pieces, previous.pieces_size, previous.images
    size = images = kept = 0
    for was, now, piece in zip(old, messages, previous.pieces, strict=False):
        if was is not now:
            break
        pictures, data_size = _pictures(now)
        kept, size, images = kept + 1, size + len(piece) - data_size, images + pictures
    return previous.pieces[:kept], size, images


def _pictures(message: Message) -> tuple[int, int]:
    """How many images a message has, and the bytes that they take as base64."""
    if isinstance(message, Assistant):
        return 0, 0
    if isinstance(message, User):
        images = [part for part in message.parts if isinstance(part, Image)]
    else:
        images = [image for result in message.results for image in result.images]
    return (len(images), sum(len(image.data) * 4 // 3 for image in images)) if images else (0, 0)


def _is_silent(message: Message) -> bool:
    return isinstance(message, Assistant) and not message.calls and not message.text.strip()


def base64(image: Image) -> str:
    return b64encode(image.data).decode()


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{base64(image)}"


def images_as_prompt(message: Results) -> list[str | Image]:
    """The results' images, labelled, for a protocol in which only the user can show one."""
    parts: list[str | Image] = []
    for number, result in enumerate(message.results, 1):
        if result.images:
            parts += (f"From tool result {number} ({result.name}):", *result.images)
    return parts


def fit_thinking(fields: Json, name: str, budget_key: str, cap: int) -> None:
    """A thinking budget must be at least 1024 and below the cap. Shrink it, or else do without."""
    thinking = fields.get(name)
    if (
        isinstance(thinking, dict)
        and isinstance(thinking.get(budget_key), int)
        and thinking[budget_key] >= cap
    ):
        if cap > 1024:
            thinking[budget_key] = max(1024, cap // 2)
        else:
            del fields[name]
