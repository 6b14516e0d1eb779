"""Three small tools for what models get wrong unaided: sums, counting and the date."""

from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from treadle.tools._arithmetic import evaluate
from treadle.tools._outcome import ToolError
from treadle.tools._tool import tool


@tool(effect="read")
def calculate(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, brackets, + - * / % ** and functions such as sqrt.
    """
    try:
        return evaluate(expression)
    except ValueError as error:
        raise ToolError(str(error)) from None


@tool(effect="read")
def word_count(text: str) -> int:
    """Count the words in a text."""
    return len(text.split())


@tool(effect="read")
def now(timezone: str | None = None) -> str:
    """Get the current date, time and day of the week.

    Args:
        timezone: An IANA time zone. Leave it out for local time.
    """
    try:
        moment = datetime.now(ZoneInfo(timezone)) if timezone else datetime.now().astimezone()
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise ToolError(
            f"{timezone!r:.80} is no known time zone. Give an IANA name, such as Asia/Tokyo, or leave it out."
        ) from None
    return f"{moment.isoformat(timespec='seconds')} ({moment:%A})"
