"""What a tool can know of the run that calls it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

lazy from treadle.tools._tool import Tool


class Host(Protocol):
    """What the run does for the built-in tools that reach back into it. Call it on the run's event loop."""

    async def call_inner(self, tool: Tool[..., Any], arguments: dict[str, Any]) -> Any:
        """Validate, count, run and record a read on behalf of the current call, and return its raw value.

        Raises `ToolError` with the text that a model would have been sent.
        """

    def offer(self, tools: Sequence[Tool[..., Any]]) -> list[str]:
        """Declare these tools of a catalog to the model, and return the names that it will see."""


@dataclass(frozen=True, slots=True)
class Context[Deps = Any]:
    """A parameter of this type is hidden from the model. Outside a call, the last two fields are empty."""

    deps: Deps = field(repr=False)
    run_id: str
    call_id: str = ""
    idempotency_key: str = ""
    _host: Host | None = field(default=None, repr=False, compare=False)
