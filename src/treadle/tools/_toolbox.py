"""The tools of one agent, each under a name that every vendor accepts."""

import re
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any
lazy from difflib import get_close_matches

import msgspec

from treadle.core._errors import ConfigError
from treadle.core._exchange import Declaration
from treadle.tools._conform import listing, shorten
from treadle.tools._tool import Tool, Toolset
from treadle.wire._calls import LEGAL_NAME

AnyTool = Tool[..., Any]

_MAX_NAME = 64


class Searchable(Toolset):
    """A toolset whose members are declared only once they are offered. See `Catalog`."""

    @abstractmethod
    def best_matches(self, prompt: str) -> list[AnyTool]:
        """The members to offer at the start of a run."""

    @staticmethod
    @abstractmethod
    def finder(toolbox: Toolbox) -> AnyTool:
        """The one tool with which the model searches all of a toolbox's catalogs."""


def is_blocking(items: Iterable[Any]) -> bool:
    """Whether building a `Toolbox` of these does I/O."""
    return any(isinstance(item, Toolset) and item.blocking for item in flatten(items))


def flatten(items: Any) -> Iterator[Any]:
    """The functions, tools and toolsets in nested lists."""
    if isinstance(items, Toolset) or callable(items):
        yield items
    elif isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping):
        for item in items:
            yield from flatten(item)
    elif isinstance(items, Mapping):
        raise ConfigError("A dict is no tool. Give a declaration its function: Tool.from_schema(it, fn).")
    else:
        raise ConfigError(f"{items!r:.80} is no tool. Pass a function, a Tool, a set of tools or a list.")


def collect(items: Any) -> dict[AnyTool, Toolset | None]:
    """Every tool in the items, under a name of its own, with the toolset that it came from."""
    members = _members(flatten(items))
    return {tool: owner for tool, (_, owner) in zip(_settle_names(members), members, strict=True)}


def _members(items: Iterable[Any]) -> list[tuple[AnyTool, Toolset | None]]:
    members: list[tuple[AnyTool, Toolset | None]] = []
    for item in items:
        if isinstance(item, Toolset):
            members += [(member, item) for member in item]
        elif isinstance(item, type) and issubclass(item, Toolset):
            raise ConfigError(f"{item.__name__} is a class. Pass an instance: {item.__name__}(...).")
        else:
            members.append((item if isinstance(item, Tool) else Tool(item, {}), None))
    return members


def _settle_names(members: list[tuple[AnyTool, Toolset | None]]) -> list[AnyTool]:
    """What each member becomes, so that a name means one tool. All sides of a clash give way if they can."""
    first: dict[str, AnyTool] = {}
    clashes = {
        tool.name
        for tool, _ in members
        if (other := first.setdefault(tool.name, tool)) is not tool and not other.same_as(tool)
    }
    tools: dict[str, AnyTool] = {}
    settled = []
    for tool, owner in members:
        if tool.name in clashes and owner is not None:
            tool = owner.renamed(tool) or tool
        kept = tools.setdefault(tool.name, tool)
        if kept is not tool and not kept.same_as(tool):
            # Numbering them by position could send a stored call to the other one, once the order changes.
            fix = (
                "[tool(each, name=f'other_{each.name}') for each in a_set]" if owner else "tool(fn, name=...)"
            )
            raise ConfigError(f"Two tools are named {tool.name!r}. Rename one, as in {fix}.")
        settled.append(kept)
    return settled


def distinct_names(names: Iterable[str], legalise: Callable[[str], str]) -> dict[str, str]:
    """A distinct legal form of each name. A legal name keeps itself, and their order makes no difference."""
    forms = {name: legalise(name) for name in names}
    taken = {name for name, form in forms.items() if name == form}
    for name in sorted(forms.keys() - taken):
        stem, number = forms[name], 1
        while forms[name] in taken:
            number += 1
            forms[name] = f"{stem[: _MAX_NAME - 1 - len(str(number))]}_{number}"
        taken.add(forms[name])
    return forms


def _wire_form(name: str) -> str:
    if LEGAL_NAME.fullmatch(name):
        return name
    form = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    form = f"_{form}" if form[0] in "-0123456789" else form
    # Long names tend to share their start, so both ends are kept.
    return form if len(form) <= _MAX_NAME else f"{form[:31]}_{form[-32:]}"


class Toolbox:
    """`tools` holds every tool, and `declarations` those that the model is always told of."""

    def __init__(self, items: Iterable[Any]) -> None:
        items = list(flatten(items))
        self.catalogs = tuple(dict.fromkeys(item for item in items if isinstance(item, Searchable)))
        if self.catalogs:
            items.append(self.catalogs[0].finder(self))
        members = _members(items)
        settled = _settle_names(members)
        by_name = {tool.name: tool for tool in settled}
        self.tools = tuple(by_name.values())
        self._wire_names = distinct_names(by_name, _wire_form)
        self._by_name = by_name | {self._wire_names[name]: tool for name, tool in by_name.items()}
        self._settled = {member: tool for (member, _), tool in zip(members, settled, strict=True)}
        self._declarations: dict[str, Declaration] = {}
        always = (self._settled[member] for member, owner in members if not isinstance(owner, Searchable))
        self.declarations = tuple(map(self.declaration, dict.fromkeys(always)))

    @cached_property
    def digests(self) -> dict[str, str]:
        """A checksum of each of `declarations`, by which a replay notices that one has changed."""
        return {
            each.name: f"{zlib.crc32(msgspec.json.encode(each, order='sorted')):08x}"
            for each in self.declarations
        }

    def find(self, name: str) -> AnyTool | None:
        """The tool with this wire name or declared name, whether or not it was offered."""
        return self._by_name.get(name)

    def declaration(self, tool: AnyTool) -> Declaration:
        declaration = self._declarations.get(tool.name)
        if declaration is None:
            declaration = self._declarations[tool.name] = tool.declare(self._wire_names[tool.name])
        return declaration

    def best_matches(self, prompt: str) -> list[AnyTool]:
        """What the catalogs offer at the start of a run, leaving out what is always declared."""
        return [tool for tool in self.search(prompt) if self.declaration(tool) not in self.declarations]

    def search(self, query: str) -> list[AnyTool]:
        """Each catalog's best matches as this toolbox knows them: renamed, where names clashed."""
        found = (member for catalog in self.catalogs for member in catalog.best_matches(query))
        return list(dict.fromkeys(self._settled[member] for member in found))

    def unknown_tool_message(self, name: str, offered: Iterable[str] = ()) -> str:
        """`offered` names the catalogs' tools that the model has been told of."""
        name = shorten(name)
        known = [each.name for each in self.declarations]
        known += [self._wire_names.get(each, each) for each in offered]
        known = list(dict.fromkeys(get_close_matches(name, known) + known))
        if not known:
            return f"There is no tool named {name!r}, nor any other. Answer without tools."
        search = " Search for others with find_tools." if self.catalogs else ""
        return f"There is no tool named {name!r}. The tools are: {listing(known)}.{search}"
