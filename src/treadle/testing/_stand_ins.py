"""What a replay puts in the place of tools and models, so that neither is ever called."""

import copy
from contextlib import suppress
from typing import Any

from treadle.core._events import CallFinished
from treadle.core._exchange import Reply
from treadle.core._messages import Assistant
from treadle.models._model import Model
from treadle.tools._outcome import Rendered, ToolError, render
from treadle.tools._tool import Tool


class RecordedTool(Tool[..., Any]):
    """A tool with another's name, options and validation, and a recorded result in place of its function."""

    def __init__(self, real: Tool[..., Any], result: CallFinished) -> None:
        vars(self).update(vars(real), is_async=True, __wrapped__=None)
        self._outcome, self._text, self._value = (
            result.outcome,
            result.full or result.text,
            _value_of(real, result),
        )

    async def invoke(self, validated: Any, context: Any = None) -> Any:
        if self._outcome == "error":
            raise ToolError(self._text)
        return self._value


def _value_of(tool: Tool[..., Any], result: CallFinished) -> Any:
    """What the tool returned, as nearly as its text and its return type tell."""
    text = result.full or result.text
    if result.images:
        return Rendered(text, result.images)
    with suppress(Exception):  # The text is no JSON, or the hint can't be resolved.
        hint = tool.return_hint()
        if hint is not str and (hint is not Any or text.startswith(("{", "["))):
            value = tool.restore(text)
            if render(value).text == text:
                return value
    return text


def silenced(model: Model) -> Model:
    """A copy that measures and prices a request as `model` does, and sends nothing."""

    async def send(*_: Any, **__: Any) -> Reply:
        return Reply(Assistant())

    silent = copy.copy(model)
    vars(silent)["send"] = send
    return silent
