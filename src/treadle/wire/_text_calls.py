"""Noticing a tool call that arrived as text, because the server did not parse the model's markup."""

import json
import re
from collections.abc import Sequence

from treadle.core._exchange import Declaration

# Patterns are compiled on first use: most answers hold no bracket, and never get that far.
_CODE = r"(?s)```.*?(?:```|\Z)|~~~.*?(?:~~~|\Z)|`[^`\n]*`"
_OPENING = (
    r"<(?:\w{1,20}:)?(?:tool_calls?|tool_use|function_calls?|TOOLCALL)>\s*(?:[{\[<]|[\w.-]{1,64}\s*[<({]|\Z)"
    r"|<function=[\w.-]|<invoke name=|\[TOOL_CALLS\]\s*(?:\[|[\w.-]{1,64}[\[{])|<\|python_tag\|>\S"
    r"|<[|｜](?:tool[_▁]calls?|DSML)[^>\n]{0,30}>\s*\S|<\|channel\|>\w{1,20} to="
)


def is_call_as_text(text: str, tools: Sequence[Declaration]) -> bool:
    """Whether the text makes a call. Markup that prose quotes, in code or in mid-sentence, makes none."""
    if "<" not in text and "{" not in text and "[" not in text:
        return False
    text = text.strip()
    bare = text.partition("\n")[2].lstrip() if _is_one_code_block(text) else text
    if bare.startswith(("{", "[")) and _opens_with_bare_call(bare, tools):
        return True
    prose = re.sub(_CODE, "code", text)
    opening = re.search(_OPENING, prose)
    if opening is None:
        return False
    before, markup = prose[: opening.start()], prose[opening.start() :]
    if not before:
        return True
    names_a_tool = any(tool.name in markup[:200] for tool in tools)
    starts_a_line = before.rstrip(" ").endswith("\n")
    ends_the_text = markup.endswith((">", "}", "]"))
    follows_a_sentence = before.rstrip().endswith((".", "!", ">"))
    return names_a_tool + (starts_a_line or follows_a_sentence) + ends_the_text >= 2


def _is_one_code_block(text: str) -> bool:
    return text.startswith("```") and text.find("```", 3) == len(text) - 3


def _opens_with_bare_call(text: str, tools: Sequence[Declaration]) -> bool:
    try:
        value, _ = json.JSONDecoder().raw_decode(text)  # further calls may follow
    except ValueError, RecursionError:
        return False
    call = value[0] if isinstance(value, list) and value else value
    if isinstance(call, dict):
        call = call.get("function", call)
    return (
        isinstance(call, dict)
        and ("arguments" in call or "parameters" in call)
        and "description" not in call  # that would be a declaration
        and any(tool.name == call.get("name") for tool in tools)
    )
