"""One tool with which the model calls many: it writes a program, and only the program's output comes back."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from treadle.core._errors import ConfigError, missing_extra
from treadle.tools._context import Context
from treadle.tools._outcome import ToolError
from treadle.tools._stubs import function_name, positional_names, stub
from treadle.tools._tool import Tool, Toolset
from treadle.tools._toolbox import AnyTool, collect, distinct_names, flatten, is_blocking

_DESCRIPTION = """\
Run a short Python program. Only what it prints and its last expression come back, so loop, filter and \
add up in the program. It has {timeout:g} s, no files or network, and only basic modules such as json, \
math, re and datetime. Nothing is kept between programs.

It can call these functions, without import or await, and not through map() or key=. They take and return \
plain JSON values, and raise RuntimeError when they fail.

{stubs}"""


class CodeMode(Toolset):
    """The tool `run_code(code)`, whose programs call `tools` as plain functions, in a sandbox.

    Only reads are taken, because a model that mends a failed program sends all of it again. `timeout` is
    in seconds for a whole program, its calls included.
    """

    def __init__(self, tools: Iterable[Any], *, timeout: float = 10, memory_mb: float = 256) -> None:
        try:
            from treadle.tools._program import Program
        except ImportError as error:
            raise missing_extra("CodeMode", "code") from error
        for option, value in (("timeout", timeout), ("memory_mb", memory_mb)):
            if type(value) not in (int, float) or not 0 < value < math.inf:
                raise ConfigError(f"CodeMode's {option} is a number above 0, not {value!r}.")
        self._program = Program
        self._items = list(flatten(tools))
        self._timeout_s = timeout
        self._memory_mb = memory_mb
        self.blocking = is_blocking(self._items)
        if not self.blocking:
            iter(self)  # so that a tool that it can't take is reported here

    def __iter__(self) -> Iterator[AnyTool]:
        return iter([self._tool])

    @cached_property
    def _functions(self) -> dict[str, AnyTool]:
        tools = collect(self._items)
        for tool in tools:
            _admit(tool)
        names = distinct_names((tool.name for tool in tools), function_name)
        return {names[tool.name]: tool for tool in tools}

    @cached_property
    def _tool(self) -> AnyTool:
        stubs = "\n\n".join(stub(name, tool) for name, tool in self._functions.items())
        description = _DESCRIPTION.format(timeout=self._timeout_s, stubs=stubs)
        return Tool(self._run_code, {"name": "run_code", "description": description, "effect": "read"})

    async def _run_code(self, code: str, context: Context[Any]) -> str:
        async def answer(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
            assert context._host is not None
            tool = self._functions[name]
            return await context._host.call_inner(tool, _by_name(name, positional_names(tool), args, kwargs))

        return await self._program(code, self._functions, self._timeout_s, self._memory_mb).run(answer)


def _admit(tool: AnyTool) -> None:
    if tool.delegates or tool.final:
        what = "a sub-agent, which may pause" if tool.delegates else "final, and a program can't end the run"
        raise ConfigError(f"CodeMode can't take {tool.name!r}: it is {what}. Pass it beside CodeMode.")
    if tool.effect != "read":
        raise ConfigError(
            f"CodeMode takes only reads, since a program may be run again, and the effect of {tool.name!r} "
            f"is {tool.effect!r}. Pass it beside CodeMode or, if it changes nothing, mark it effect='read'."
        )


def _by_name(function: str, names: list[str], args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        raise ToolError(f"{function}({', '.join(names)}) was given {len(args)} positional arguments.")
    arguments = dict(zip(names, args, strict=False))
    if twice := arguments.keys() & kwargs.keys():
        raise ToolError(f"{function} was given {min(twice)!r} both by position and by name.")
    return arguments | kwargs
