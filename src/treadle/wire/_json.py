"""JSON as servers really write it, and as the strictest of them reads it."""

import json
from typing import Any

import msgspec

from treadle.core._messages import clean_text

Json = dict[str, Any]


class RepeatedKeys(dict[str, Any]):
    """An object that names a key twice, and so has no one meaning. It is written back as it came."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self._pairs = pairs

    def items(self) -> Any:
        return self._pairs


def _object(pairs: list[tuple[str, Any]]) -> Json:
    value = dict(pairs)
    return value if len(value) == len(pairs) else RepeatedKeys(pairs)


# Slower than msgspec, but it keeps what msgspec refuses or hides: NaN, lone surrogates and repeated keys.
parse_exactly = json.JSONDecoder(object_pairs_hook=_object).decode


def _cleaned(value: Any) -> Any:
    return json.loads(clean_text(json.dumps(value, ensure_ascii=False)), parse_constant=lambda _: None)


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return msgspec.json.encode(_cleaned(value))


def storable(value: Any) -> Any:
    """The value as it would come back from strict JSON."""
    return msgspec.json.decode(encode(value))


def members(value: Json) -> bytes:
    """An object's members, each after a comma, to be spliced into another object."""
    return b"," + encode(value)[1:-1] if value else b""
