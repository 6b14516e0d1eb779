"""A conversation, in a form that belongs to no vendor."""

import os
import re
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from treadle.core._errors import ConfigError

Outcome = Literal["ok", "error", "unknown", "skipped"]

_IMAGE_MAGIC = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)", re.S
)


def clean_text(text: str) -> str:
    """Replace lone surrogates, which neither UTF-8 nor strict JSON can hold."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Image(Struct, frozen=True):
    """A picture in a prompt or a tool's result. `media_type` is read from the data unless given."""

    data: bytes
    media_type: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise ConfigError("Image takes the picture's bytes. For a file, use Image.from_path(path).")
        if not self.media_type:
            magic = _IMAGE_MAGIC.match(self.data)
            if magic is None:
                raise ConfigError("This image is no PNG, JPEG, GIF or WebP. Convert it, or pass media_type=.")
            force_setattr(self, "media_type", f"image/{magic.lastgroup}")

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Image:
        with open(path, "rb") as file:
            return cls(file.read())

    def __repr__(self) -> str:
        return f"Image({self.media_type}, {len(self.data)} bytes)"


class Call(Struct, frozen=True, omit_defaults=True):
    """A tool call as the model made it.

    Where its arguments can't be read, `arguments` is empty and `fault` tells the model what it sent.
    """

    id: str
    name: str
    arguments: dict[str, Any]
    fault: str = ""


class Native(Struct, frozen=True):
    """What a vendor wants echoed. `data` is JSON that only its codec reads, and goes only to `origin`.

    It refers to calls by position, because their ids may be replaced after decoding.
    """

    origin: str
    data: Any


class User(Struct, frozen=True, omit_defaults=True, tag="user", tag_field="role"):
    """A turn on the user's side: their `prompt`, a `note` from the loop, or a `summary` of earlier turns."""

    parts: tuple[str | Image, ...]
    kind: Literal["prompt", "note", "summary"] = "prompt"

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))


class Assistant(Struct, frozen=True, omit_defaults=True, tag="assistant", tag_field="role"):
    text: str = ""
    calls: tuple[Call, ...] = ()
    native: Native | None = None


class ToolResult(Struct, frozen=True, omit_defaults=True):
    """The answer to one call. `name` is the call's, and `full` is the whole text where `text` was cut."""

    call_id: str
    name: str
    text: str
    outcome: Outcome = "ok"
    images: tuple[Image, ...] = ()
    full: str | None = None
    handle: int = 0


class Results(Struct, frozen=True, tag="tool", tag_field="role"):
    """The results of all calls of the reply before, in the order of those calls."""

    results: tuple[ToolResult, ...]


Message = User | Assistant | Results


def with_unique_ids(calls: Sequence[Call], taken: set[str]) -> tuple[Call, ...]:
    """Keep each id that is non-empty and new to the conversation, and make one up for the other calls."""
    unique: dict[str, Call] = {}
    given = {call.id for call in calls}
    for call in calls:
        call_id, number = call.id, len(taken) + len(unique)
        while (
            not call_id.strip()
            or call_id in taken
            or call_id in unique
            or (call_id != call.id and call_id in given)
        ):
            number += 1
            call_id = f"call_{number}"
        unique[call_id] = call if call_id == call.id else replace(call, id=call_id)
    return tuple(unique.values())
