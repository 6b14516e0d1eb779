"""The LLM tool-use loop: no side effect twice, no false finish, next to no cost."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.core._decisions import Approve, Deny, Settle
    from treadle.core._errors import ConfigError, JournalError, ModelError, RunBusy, TreadleError, Unfinished
    from treadle.core._exchange import ReasoningDelta, Reply, Request, TextDelta
    from treadle.core._limits import Limits
    from treadle.core._messages import Image
    from treadle.models._model import Model
    from treadle.models._prices import Price
    from treadle.runtime._agent import Agent
    from treadle.runtime._calling import ToolRequest
    from treadle.runtime._result import Pending, Result
    from treadle.runtime._stream import Finished, Retrying, ToolFinished, ToolStarted
    from treadle.tools._context import Context
    from treadle.tools._outcome import ToolError
    from treadle.tools._tool import Tool, tool
else:
    # Names load on first use, so that `treadle --help` pays for none of them.
    _HOMES = {
        "core._decisions": "Approve Deny Settle",
        "core._errors": "ConfigError JournalError ModelError RunBusy TreadleError Unfinished",
        "core._exchange": "ReasoningDelta Reply Request TextDelta",
        "core._limits": "Limits",
        "core._messages": "Image",
        "models._model": "Model",
        "models._prices": "Price",
        "runtime._agent": "Agent",
        "runtime._calling": "ToolRequest",
        "runtime._result": "Pending Result",
        "runtime._stream": "Finished Retrying ToolFinished ToolStarted",
        "tools._context": "Context",
        "tools._outcome": "ToolError",
        "tools._tool": "Tool tool",
    }

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names.split():
                return globals().setdefault(name, getattr(import_module(f"treadle.{home}"), name))
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")

    def __dir__():
        return __all__


__all__ = [
    "Agent",
    "Approve",
    "ConfigError",
    "Context",
    "Deny",
    "Finished",
    "Image",
    "JournalError",
    "Limits",
    "Model",
    "ModelError",
    "Pending",
    "Price",
    "ReasoningDelta",
    "Reply",
    "Request",
    "Result",
    "Retrying",
    "RunBusy",
    "Settle",
    "TextDelta",
    "Tool",
    "ToolError",
    "ToolFinished",
    "ToolRequest",
    "ToolStarted",
    "TreadleError",
    "Unfinished",
    "tool",
]
