"""What a call came to, in words for the model: its value, or its failure."""

import base64
import dataclasses
import math
import re
from collections import UserString
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple
lazy from decimal import Decimal

import msgspec

from treadle.core._messages import Image, clean_text

MAX_ITEMS = 1_000_000  # taken from an iterator, which may have no end
_MAX_PARTS = 2_000_000  # shared parts can make a small value unfold into an enormous one
_MAX_DEPTH = 100
_MAX_NUMBER_BITS = 14_000  # Python's own JSON parser stops at 4,300 digits
_MAX_SPELT_BITS = 400_000  # spelling out a number takes quadratic time


class ToolError(Exception):
    """A call failed, and this text goes to the model as it is."""


class OutcomeUnknown(ToolError):
    """The process or server that ran a call was lost, so a write may have happened."""


class Rendered(NamedTuple):
    """`is_json` says that `text` is the JSON of the value, and not a string that the tool returned."""

    text: str
    images: tuple[Image, ...] = ()
    is_json: bool = False


def render(value: object) -> Rendered:
    """Turn any value into valid Unicode: a string as it is, and the rest as strict JSON. Never raises."""
    if isinstance(value, str):
        return Rendered(clean_text(str.__str__(value)))
    if isinstance(value, Rendered):  # by an isolated tool's process
        return value
    simplifier = _Simplifier(trusted=(str, int))
    plain = simplifier.simplify(value)
    images = tuple(simplifier.images)
    if isinstance(value, Image):
        return Rendered(plain, images)
    try:
        text = msgspec.json.encode(plain)
    except ValueError:  # a lone surrogate or a huge integer: too rare to look for on the first pass
        text = msgspec.json.encode(_Simplifier().simplify(plain))
    return Rendered(text.decode(), images, True)


def as_json(value: object) -> Any:
    """The value as the model would read it, in JSON's types."""
    text, _, is_json = render(value)
    return msgspec.json.decode(text) if is_json else text


def drain(items: Iterable[Any]) -> list[Any]:
    """The items as a list, cut with a note at `MAX_ITEMS`."""
    taken = list(islice(items, MAX_ITEMS + 1))
    if len(taken) > MAX_ITEMS:
        taken[-1] = f"[more than {MAX_ITEMS:,} items: the rest is left out]"
    return taken


class _Simplifier:
    """Rebuilds a value from JSON's types, replacing only the parts that can't be represented."""

    def __init__(self, trusted: tuple[type, ...] = ()) -> None:
        self.images: list[Image] = []
        self._trusted = {bool, type(None), *trusted}
        self._parents: set[int] = set()
        self._parts = 0

    def simplify(self, value: Any) -> Any:
        kind = type(value)
        if kind in self._trusted or (kind is float and math.isfinite(value)):
            return value
        identity, parents = id(value), self._parents
        if identity in parents:
            return "[circular reference]"
        self._parts += 1
        if len(parents) > _MAX_DEPTH or self._parts > _MAX_PARTS:
            return "[left out: too deep or too large]"
        parents.add(identity)
        try:
            if kind is dict:
                return self._mapping(value)
            if kind is list:
                trusted = self._trusted
                return [item if type(item) in trusted else self.simplify(item) for item in value]
            return self._other(value)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # the value's own code ran, and may bail out in any way
            return clean_text(f"[unreadable {kind.__name__}: {describe_failure(error)}]")
        finally:
            parents.remove(identity)

    def _mapping(self, value: dict[Any, Any]) -> dict[str, Any]:
        plain = {}
        trusted = self._trusted
        key_type = str if str in trusted else None
        for key, item in value.items():
            name = key
            if type(key) is not key_type:
                name = self.simplify(key)
                name = name if isinstance(name, str) else render(name).text
                while name in plain or (name != key and name in value):  # 1 beside "1"
                    name += "'"
            is_plain = type(item) in trusted or (type(item) is float and math.isfinite(item))
            plain[name] = item if is_plain else self.simplify(item)
        return plain

    def _other(self, value: Any) -> Any:
        if isinstance(value, Image):
            self.images.append(value)
            return f"[image {len(self.images)}]"
        if isinstance(value, Enum):
            return self.simplify(value.value)
        if isinstance(value, str):
            return clean_text(str.__str__(value))
        if isinstance(value, int | float):
            return _number(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return _text_or_base64(bytes(value))
        if isinstance(value, BaseException):
            return describe_failure(value)
        return self.simplify(_contents(value))


def _number(value: float) -> float | str:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    bits = value.bit_length()
    if bits <= _MAX_NUMBER_BITS:
        return int(value)
    if bits > _MAX_SPELT_BITS:
        return f"[an integer of about {round(bits * math.log10(2)):,} digits]"
    return str(Decimal(value))


def _text_or_base64(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"[{len(data)} bytes, in base64] {base64.b64encode(data).decode()}"


def _contents(value: Any) -> Any:
    """One step from an object towards JSON: its fields, its items or its text."""
    kind = type(value)
    if (names := _field_names(kind)) is not None:
        return {name: getattr(value, name, None) for name in names}
    if kind.__module__ == "datetime" and hasattr(kind, "isoformat"):
        return value.isoformat()
    if hasattr(kind, "model_dump"):
        return value.model_dump(warnings=False)
    for method in ("tolist", "to_dict"):  # arrays and tables, whose text leaves most of them out
        if hasattr(kind, method):
            return getattr(value, method)()
    if isinstance(value, Mapping) or (isinstance(value, Collection) and hasattr(kind, "keys")):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=lambda item: (0, item) if isinstance(item, int | float) else (1, str(item)))
    if isinstance(value, Collection | Iterator) and not isinstance(value, UserString):
        return drain(value)
    speechless = all(getattr(kind, name) is getattr(object, name) for name in ("__str__", "__repr__"))
    if speechless or kind is SimpleNamespace:
        names = getattr(value, "__dict__", None) or getattr(kind, "__slots__", ())
        public = {name: getattr(value, name, None) for name in names if not name.startswith("_")}
        return public or f"[{kind.__name__}]"
    return str(value)


def _field_names(kind: type) -> Iterable[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    return getattr(kind, "_fields" if issubclass(kind, tuple) else "__struct_fields__", None)


# No match can run past the start of the next, so both take linear time. A password may hold a bare "/".
_CREDENTIALS = r"://(?:[^\s/:@\"]*+:(?!\d+[/?#\"])(?:(?!://)[^\s\"])*|[^\s/?\"]*)@"
_PATH_AND_QUERY = r"(/[^\s?#\"]*+)([?#][^\s\"]*+)?"


def describe_failure(error: BaseException) -> str:
    """An exception as the model sees it: no traceback, and no credentials or query string in a URL."""
    try:
        if isinstance(error, BaseExceptionGroup):
            return "; ".join(map(describe_failure, error.exceptions))
        text = clean_text(str(error))
    except Exception, SystemExit:
        text = ""
    if isinstance(error, ToolError) and text:
        return text
    text = re.sub(_PATH_AND_QUERY, _without_query, re.sub(_CREDENTIALS, "://", text))
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _without_query(match: re.Match[str]) -> str:
    path, query = match[1], match[2] or ""
    # HTTP clients also report a bare path with its query.
    if "=" not in query and not (query.startswith("?") and "//" in path):
        return match[0]
    return path + query[len(query.rstrip("')]}>,.;:")) :]


# Matched by name, so that no client is imported. SDKs name their wrappers in the same way.
_LOST_ANYWHERE = (
    r"Time[dD]?[oO]ut|DeadlineExceeded|Disconnected|Connection(Error|Closed|Lost|Reset|Aborted)"
    r"|IncompleteRead|^OutcomeUnknown$"
)
_LOST_IN_PACKAGE = {
    "aiohttp": ("ClientPayloadError",),
    "anyio": ("BrokenResourceError", "EndOfStream"),
    "http": ("BadStatusLine",),
    "httpcore": ("NetworkError", "RemoteProtocolError"),
    "httpx": ("NetworkError", "RemoteProtocolError"),
    "requests": ("ChunkedEncodingError",),
    "ssl": ("SSLEOFError", "SSLZeroReturnError", "SSLSyscallError"),
    "urllib": ("ContentTooShortError",),
    "urllib3": ("ProtocolError",),
}


def may_have_happened(error: BaseException) -> bool:
    """Whether a timeout or a broken connection lies anywhere behind this exception.

    A refused connection counts too: it may be a client's own retry of a request that did arrive.
    """
    queue, seen = [error], {id(error)}
    for link in queue:
        if any(map(_means_lost, type(link).__mro__)):
            return True
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for cause in (link.__cause__, link.__context__, vars(link).get("reason"), *link.args, *members):
            if isinstance(cause, BaseException) and id(cause) not in seen:
                seen.add(id(cause))
                queue.append(cause)
    return False


def _means_lost(kind: type) -> bool:
    package = kind.__module__.partition(".")[0].removesuffix("2")  # httpx2 and httpcore2
    return kind.__name__ in _LOST_IN_PACKAGE.get(package, ()) or bool(
        re.search(_LOST_ANYWHERE, kind.__name__)
    )
