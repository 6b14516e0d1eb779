"""Tool calls: reading their arguments without guessing, and giving them names and ids that a vendor takes."""

import hashlib
import json
import math
import re
from base64 import b64encode
from typing import Any

from treadle.core._messages import Call, clean_text
from treadle.wire._json import RepeatedKeys, parse_exactly

MAX_NESTING = 64
MAX_QUOTED_CHARS = 2000

# In place of a signature, this tells Gemini that a call is another model's.
UNSIGNED = b64encode(b"skip_thought_signature_validator").decode()
PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
LEGAL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_call(call_id: Any, name: Any, arguments: Any) -> Call:
    """A call whose arguments came as JSON text or as a value. Where they are unreadable, `fault` says why."""
    call_id = clean_text(call_id) if isinstance(call_id, str) else ""
    name = clean_text(name) if isinstance(name, str) else ""
    try:
        return Call(call_id, name, _named_values(arguments))
    except (ValueError, RecursionError) as error:
        problem = f"nested over {MAX_NESTING} deep" if isinstance(error, RecursionError) else error
        sent = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        fault = (
            f"The arguments can't be read as one JSON object ({problem}), so the tool did not run. "
            f"Call it again with a valid JSON object. You sent: {quote(sent)}"
        )
        return Call(call_id, name, {}, fault)


def quote(text: str, limit: int = MAX_QUOTED_CHARS) -> str:
    """Outside text, made short and safe enough to go in a message."""
    if len(text) > limit:
        text = f"{text[:limit]}…"
    return text.encode(errors="backslashreplace").decode()


def _named_values(arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, str):
        if not arguments.isascii():  # the halves of a character may have come in different fragments
            arguments = arguments.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        arguments = parse_exactly(arguments) if arguments.strip() else None
        if isinstance(arguments, str) and arguments.startswith("{"):  # some servers encode twice
            arguments = parse_exactly(arguments)
    if arguments is None:
        return {}
    if not isinstance(arguments, dict):
        raise ValueError("they are not an object")
    _check(arguments, 1)
    return arguments


def _check(value: Any, depth: int) -> None:
    kind = type(value)
    if kind is str:
        if not value.isascii() and _SURROGATE.search(value):
            raise ValueError("a string holds half of a character")
    elif kind is dict or kind is list:
        if depth > MAX_NESTING:
            raise RecursionError
        for item in (*value, *value.values()) if kind is dict else value:
            _check(item, depth + 1)
    elif kind is float and not math.isfinite(value):
        raise ValueError("a number is not finite")
    elif kind is RepeatedKeys:
        raise ValueError("a key is given twice")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def legal_name(name: str) -> str:
    """The name, or a stand-in where the model made up one that no vendor would take back."""
    if LEGAL_NAME.fullmatch(name):
        return name
    return f"_{re.sub(r'[^A-Za-z0-9_-]', '_', name[:50])}_{_digest(name)[:8]}"


def legal_id(call_id: str, legal: re.Pattern[str]) -> str:
    """The id, or a stand-in of nine letters and digits, which suits every vendor."""
    if legal.fullmatch(call_id):
        return call_id
    number = int(_digest(call_id), 16)
    return "".join("abcdefghijklmnopqrstuvwxyz0123456789"[number // 36**place % 36] for place in range(9))
