"""Typed output. The model gives it as a tool call, which every protocol allows beside other tools."""

import re
from typing import Any

import msgspec

from treadle.core._exchange import Declaration
from treadle.tools._outcome import ToolError
from treadle.tools._tool import tool

ANSWER_TOOL = "final_answer"
_FENCE = re.compile(r"\A```(?:json)?\n(.*)```\Z", re.DOTALL)


class OutputType:
    def __init__(self, kind: Any) -> None:
        def final_answer(answer: Any) -> Any:
            """Give your final answer. Call this once, on its own, when the task is done."""
            return answer

        final_answer.__annotations__ = {"answer": kind}
        self._tool = tool(final_answer, effect="read")
        wrapped = self._tool.parameters
        flat = _object_schema(wrapped)
        self._is_flat = flat is not None
        self.declaration = Declaration(ANSWER_TOOL, self._tool.description, flat or wrapped)

    def instructions(self, *, may_call: bool) -> str:
        if may_call:
            return f"When the task is done, give your answer by calling {ANSWER_TOOL}, not as text."
        schema = msgspec.json.encode(self.declaration.parameters).decode()
        return f"Give your answer as JSON that fits this schema, with no other text: {schema}"

    def from_call(self, arguments: dict[str, Any]) -> tuple[str, Any]:
        """The answer's JSON and its value. Raises `ToolError` with what is wrong."""
        if self._is_flat or arguments.keys() != {"answer"}:
            return self._checked(arguments)
        return self._checked(arguments["answer"])

    def from_text(self, text: str) -> tuple[str, Any]:
        """The same, for a reply that holds nothing but the JSON."""
        text = text.strip()
        try:
            data = msgspec.json.decode(_FENCE.sub(r"\1", text))
        except ValueError, RecursionError:
            raise ToolError("It is plain text, and not the JSON that was asked for.") from None
        return self.from_call(data) if isinstance(data, dict) else self._checked(data)

    def restore(self, text: str) -> Any:
        return self._checked(msgspec.json.decode(text))[1]

    def _checked(self, data: Any) -> tuple[str, Any]:
        value = self._tool.invoke(self._tool.validate({"answer": data}), None)
        return msgspec.json.encode(data).decode(), value


def _object_schema(wrapped: dict[str, Any]) -> dict[str, Any] | None:
    """The schema of the answer itself, where its fields can be the tool's arguments."""
    schema, definitions = wrapped["properties"]["answer"], wrapped.get("$defs", {})
    reference = schema.get("$ref", "")
    if reference:
        name = reference.rpartition("/")[2]
        schema = definitions[name]
        if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):
            definitions = {key: value for key, value in definitions.items() if key != name}
    if "properties" not in schema:
        return None
    return {**schema, "$defs": definitions} if definitions else dict(schema)
