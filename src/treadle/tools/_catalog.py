"""Hundreds or thousands of tools, of which the model is shown only those that it may need."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from treadle.core._errors import ConfigError
from treadle.tools._conform import shorten
from treadle.tools._context import Context
from treadle.tools._ranking import Index
from treadle.tools._tool import Tool, Toolset
from treadle.tools._toolbox import AnyTool, Searchable, Toolbox, collect, flatten, is_blocking

Rank = Callable[[str, Sequence[AnyTool]], Iterable[AnyTool]]


class Catalog(Searchable):
    """Tools that are declared on demand: the `k` best for the prompt, and `k` more for each `find_tools`.

    `rank(query, tools)` replaces the keyword search, and returns some of `tools`, best first. Every member
    can be called by name, offered or not.
    """

    def __init__(self, tools: Iterable[Any], *, k: int = 5, rank: Rank | None = None) -> None:
        if type(k) is not int or k < 1:
            raise ConfigError(
                f"A catalog's k is how many tools it offers at a time, so 1 or more, not {k!r}."
            )
        if rank is not None and not callable(rank):
            raise ConfigError(f"A catalog's rank is a function of (query, tools), not {rank!r:.80}.")
        self._items = list(flatten(tools))
        self._k = k
        self._rank = rank
        self.blocking = is_blocking(self._items)
        if not self.blocking:
            iter(self)  # so that a faulty tool is reported here

    @cached_property
    def _owners(self) -> dict[AnyTool, Toolset | None]:
        return collect(self._items)

    @cached_property
    def _by_name(self) -> dict[str, AnyTool]:
        return {tool.name: tool for tool in self._owners}

    @cached_property
    def _search(self) -> Callable[[str, int], Iterable[AnyTool]]:
        tools, rank = tuple(self._owners), self._rank
        return Index(tools).search if rank is None else lambda query, k: islice(rank(query, tools), k)

    def __iter__(self) -> Iterator[AnyTool]:
        self._search  # noqa: B018 (indexed now, and not on the event loop when a run first searches)
        return iter(self._owners)

    def renamed(self, tool: AnyTool) -> AnyTool | None:
        owner = self._owners[tool]
        return None if owner is None else owner.renamed(tool)

    def search(self, query: str, k: int = 5) -> list[AnyTool]:
        """At most `k` tools for the query, best first. A tool's exact name finds that tool first."""
        found = list(self._search(query, max(k, 0)))
        if strays := [each for each in found if not isinstance(each, Tool) or each not in self._owners]:
            raise ConfigError(f"A catalog's rank returns tools that it was given, not {strays[0]!r:.80}.")
        named = self._by_name.get(query.strip())
        return list(dict.fromkeys([named, *found] if named else found))[:k]

    def best_matches(self, prompt: str) -> list[AnyTool]:
        return self.search(prompt, self._k)

    @staticmethod
    def finder(toolbox: Toolbox) -> AnyTool:
        async def find_tools(query: str, context: Context[Any]) -> str:
            """Search a large catalog for more tools, which you can then call.

            Use it when no tool that you have fits. The query is a few words on what the tool should do.
            """
            assert context._host is not None
            tools = await asyncio.to_thread(toolbox.search, query)  # a user's ranking may be slow
            if not tools:
                return "No tool matches. Try other words for the action and for what it acts on."
            names = context._host.offer(tools)
            summaries = (shorten(" ".join(tool.description.split()), 200) for tool in tools)
            return "\n".join(["You can now call:", *map("{}: {}".format, names, summaries, strict=True)])

        return Tool(find_tools, {"effect": "read"})
