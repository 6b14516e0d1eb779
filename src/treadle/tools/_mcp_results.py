"""An MCP tool's result, as text and pictures for the model."""

import base64
import json
from contextlib import suppress
from typing import Any

from mcp import types

from treadle.core._errors import ConfigError
from treadle.core._messages import Image
from treadle.tools._outcome import ToolError


def read_result(result: types.CallToolResult) -> str | list[str | Image]:
    """Raises ToolError for an error result."""
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    images = [part for part in parts if isinstance(part, Image)]
    if result.structured_content is not None and not _is_repeated(result):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = "\n".join(texts)
    if result.is_error:
        raise ToolError(text or "The tool failed, and gave no reason.")
    return [text, *images] if images and text else [*images] or text


def _part(block: types.ContentBlock) -> str | Image:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[resource {block.name}: {block.uri}]"
    if not isinstance(block, types.EmbeddedResource):
        return _picture(block.data) or f"[{block.mime_type} content, which can't be shown]"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return f"[resource {resource.uri}]\n{resource.text}"
    return _picture(resource.blob) or f"[resource {resource.uri}, whose binary content can't be shown]"


def _picture(encoded: str) -> Image | None:
    """Judged by its bytes, since a vendor refuses the whole request over one mislabelled picture."""
    try:
        return Image(base64.b64decode(encoded))
    except ValueError, ConfigError:
        return None


def _is_repeated(result: types.CallToolResult) -> bool:
    """Whether the content says all that the structured result does. Often it is only a summary."""
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    values = [_decoded(text) for text in texts]
    structured = result.structured_content
    if structured in values:
        return True
    if not isinstance(structured, dict) or len(structured) != 1:
        return False
    (wrapped,) = structured.values()  # SDKs wrap what is no object, as {"result": ...}
    blocks = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in result.content]
    return bool(blocks) and wrapped in (*texts, *values, texts, values, blocks)


def _decoded(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
