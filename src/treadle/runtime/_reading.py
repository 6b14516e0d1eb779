"""The tool that the loop offers once a result has been cut or put away."""

from functools import cache
from typing import Any

from treadle.core import _excerpts as excerpts
from treadle.core._exchange import Declaration
from treadle.runtime._calling import host_of
from treadle.tools._context import Context
from treadle.tools._outcome import ToolError
from treadle.tools._tool import Tool, tool

_PAGE_CHARS = 20_000
_NOTE_CHARS = 80


async def read_result(context: Context[Any], handle: str = "", query: str = "", offset: int = 0) -> str:
    """Read or search an earlier tool result that was cut or put away.

    Args:
        handle: The result's handle, such as "r3". Leave it out to search all results.
        query: Exact text to search for. Leave it out to read one page.
        offset: The character to start from.
    """
    driver = host_of(context).driver
    stored, limit = driver.state.stored, driver.limits.result_chars
    length = max(_NOTE_CHARS, min(_PAGE_CHARS, (limit or 2 * _PAGE_CHARS) - _NOTE_CHARS))
    offset = max(0, offset)
    if query and not handle:
        originals = (result for result in stored.values() if result.name != excerpts.READ_TOOL)
        return excerpts.search(originals, query, offset, length)
    number = handle.removeprefix("r")
    result = stored.get(int(number)) if number.isdecimal() and len(number) < 10 else None
    if result is None:
        raise ToolError(
            f'No result has the handle {handle!r}. Give one like "r3", or a query to search them all.'
        )
    return (
        excerpts.search([result], query, offset, length) if query else excerpts.page(result, offset, length)
    )


@cache
def reader() -> tuple[Tool[..., Any], Declaration]:
    made = tool(read_result, effect="read")
    return made, Declaration(made.name, made.description, made.parameters)
