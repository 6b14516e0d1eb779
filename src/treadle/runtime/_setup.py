"""An agent's options, checked and made ready for the driver."""

import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import msgspec

from treadle.core._decisions import Decision
from treadle.core._errors import ConfigError
from treadle.core._excerpts import READ_TOOL
from treadle.core._exchange import Reply, Request
from treadle.core._limits import Limits
from treadle.journal import open_journal
from treadle.journal._base import Journal
from treadle.models._model import Model
from treadle.runtime._output import ANSWER_TOOL, OutputType
from treadle.runtime._result import Pending
from treadle.runtime._threads import in_worker
from treadle.tools._context import Context
from treadle.tools._toolbox import Toolbox, is_blocking
lazy from treadle.runtime._calling import ToolRequest

Instructions = str | Callable[[Context[Any]], str | Awaitable[str]]
Approver = Callable[[Pending, Context[Any]], Decision | Awaitable[Decision | None] | None]
AroundModel = Callable[[Request, Callable[[Request], Awaitable[Reply]]], Awaitable[Reply]]
AroundTool = Callable[["ToolRequest", Callable[["ToolRequest"], Awaitable[Any]]], Awaitable[Any]]

CHOICES = ("auto", "none", "required")


def listed(items: Any) -> tuple[Any, ...]:
    """A lone function or model may stand for a list of one."""
    return tuple(items) if isinstance(items, Iterable) and not isinstance(items, str) else (items,)


class Tools:
    """An agent's toolbox. One with a server's tools is filled by the first run, off the event loop."""

    def __init__(self, items: Any) -> None:
        self._items = tuple(items) if isinstance(items, list | tuple) else (items,)
        self._filling = threading.Lock()
        self.box = None if is_blocking(self._items) else Toolbox(self._items)

    def fill(self) -> Toolbox:
        with self._filling:
            self.box = self.box or Toolbox(self._items)
            return self.box


class Setup:
    def __init__(
        self,
        model: str | Model | Sequence[str | Model],
        tools: Any,
        instructions: Instructions | None,
        output: Any,
        tool_choice: str,
        limits: Limits,
        approve: Approver | None,
        journal: str | os.PathLike[str] | Journal | None,
        around_model: Iterable[AroundModel],
        around_tool: Iterable[AroundTool],
    ) -> None:
        self.models = tuple(Model(each) if isinstance(each, str) else each for each in listed(model))
        self.tools = tools if isinstance(tools, Tools) else Tools(tools)
        self.instructions = instructions
        self.output = output_type(output)
        self.tool_choice = tool_choice
        self.limits = limits
        self.approve = approve
        self.journal = open_journal(journal) if isinstance(journal, str | os.PathLike) else journal
        self.around_model: tuple[AroundModel, ...] = listed(around_model)
        self.around_tool: tuple[AroundTool, ...] = listed(around_tool)
        self._check_options()
        if self.tools.box:
            self._check_tools(self.tools.box)

    def _check_options(self) -> None:
        if not self.models or not all(isinstance(model, Model) for model in self.models):
            raise ConfigError('model must be a name such as "openai:gpt-5", a Model, or a list of them.')
        if not isinstance(self.limits, Limits):
            raise ConfigError("limits must be a Limits, such as Limits(steps=10).")
        if not (
            self.instructions is None or isinstance(self.instructions, str) or callable(self.instructions)
        ):
            raise ConfigError("instructions must be text, or a function that takes a Context.")
        if not (self.approve is None or callable(self.approve)):
            raise ConfigError("approve must be a function, such as `lambda pending, context: Approve()`.")
        if not all(map(callable, self.around_model + self.around_tool)):
            raise ConfigError("around_model and around_tool take functions: `async def f(request, next)`.")
        if not (self.journal is None or hasattr(self.journal, "own")):
            raise ConfigError('journal must be a path such as "runs.db", or a postgresql:// URL.')
        if self.limits.usd is not None:
            self.check_prices()

    def check_prices(self) -> None:
        for model in self.models:
            if model.price is None:
                raise ConfigError(
                    f"A limit in dollars needs the price of {model.name}, which is not known. Give it in "
                    "dollars per million tokens, as Model(…, price=Price(input, output)), or limit tokens."
                )

    def _check_tools(self, box: Toolbox) -> None:
        for name in (READ_TOOL, ANSWER_TOOL) if self.output else (READ_TOOL,):
            if box.find(name):
                raise ConfigError(
                    f"The loop offers a tool named {name!r}. Rename yours with tool(…, name=…)."
                )
        if self.tool_choice not in CHOICES and not box.find(self.tool_choice):
            raise ConfigError(
                f"tool_choice={self.tool_choice!r} is none of {', '.join(CHOICES)} or a tool's name."
            )
        if self.tool_choice == "required" and not (box.declarations or self.output):
            raise ConfigError('tool_choice="required" needs at least one tool.')
        for model in self.models:
            if model.max_tools is not None and len(box.declarations) + bool(self.output) > model.max_tools:
                raise ConfigError(
                    f"{model.name} accepts {model.max_tools} tools; this agent has {len(box.declarations)}. "
                    "Put them in a treadle.tools.Catalog, which offers the model the ones that it needs."
                )

    async def toolbox(self) -> Toolbox:
        box = self.tools.box
        if box is None:
            box = await in_worker(self.tools.fill)
        self._check_tools(box)
        return box

    def restore(self, tool_name: str | None, text: str) -> Any:
        if tool_name is None and self.output:
            return self.output.restore(text)
        final = tool_name and self.tools.box and self.tools.box.find(tool_name)
        return final.restore(text) if final else msgspec.json.decode(text)


def output_type(output: Any) -> OutputType | None:
    if output is None or output is str:
        return None
    return output if isinstance(output, OutputType) else OutputType(output)
