"""The LLM tool-use loop: no side effect twice, no false finish, next to no cost."""

# Names load on first use, so that `treadle --help` pays for none of them.
lazy from treadle.core._decisions import Approve, Deny, Settle
lazy from treadle.core._errors import ConfigError, JournalError, ModelError, RunBusy, TreadleError, Unfinished
lazy from treadle.core._exchange import ReasoningDelta, Reply, Request, TextDelta
lazy from treadle.core._limits import Limits
lazy from treadle.core._messages import Image
lazy from treadle.models._model import Model
lazy from treadle.models._prices import Price
lazy from treadle.runtime._agent import Agent
lazy from treadle.runtime._calling import ToolRequest
lazy from treadle.runtime._result import Pending, Result
lazy from treadle.runtime._stream import Finished, Retrying, ToolFinished, ToolStarted
lazy from treadle.tools._context import Context
lazy from treadle.tools._outcome import ToolError
lazy from treadle.tools._tool import Tool, tool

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
