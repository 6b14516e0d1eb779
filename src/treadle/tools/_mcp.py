"""The tools of MCP servers."""

import asyncio
import hashlib
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import wait
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, Self

lazy from mcp import types

from treadle.core._errors import ConfigError, missing_extra
from treadle.core._events import Effect
from treadle.tools._mcp_config import Http, ServerSpec, Stdio, read_config
from treadle.tools._options import several
from treadle.tools._tool import Tool, Toolset, tool
lazy from treadle.tools._mcp_results import read_result
lazy from treadle.tools._mcp_server import Server  # the SDK takes most of a second to import

StrPath = str | os.PathLike[str]


class MCP(Toolset):
    """The tools of one or more MCP servers. Make one with `stdio`, `http` or `from_config`.

    Servers start when their tools are first needed, and serve any number of runs, threads and event
    loops. They stop on `close()`, at the end of a `with` block, or when this process ends.

    Args:
        trust: Take effects from the server's hints. Otherwise every tool is `destructive`.
        only: The names of the tools to offer. By default, all.
        timeout: Seconds for starting, for listing the tools, and for each call.
        name: What errors call the server, and the prefix of its tools where names clash.
    """

    blocking = True

    def __init__(self, specs: list[ServerSpec], only: Iterable[str] | None = None) -> None:
        if find_spec("mcp") is None:
            raise missing_extra("MCP", "mcp")
        self._specs = specs
        self._only = None if only is None else several("only", only)
        self._listing = threading.Lock()
        self._servers: list[Server] = []
        self._tools: dict[Tool[..., Any], Server] | None = None

    @classmethod
    def stdio(
        cls,
        command: StrPath,
        *args: StrPath,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        trust: bool = False,
        only: Iterable[str] | None = None,
        timeout: float = 120,
        name: str | None = None,
    ) -> Self:
        """A server to run as a child process, unconfined. It gets `env`, and little of our environment."""
        if not all(isinstance(word, str | os.PathLike) for word in (command, *args)):
            raise ConfigError(
                'Give a command word by word, each as text: MCP.stdio("uvx", "mcp-server-git").'
            )
        words = [os.fspath(word) for word in (command, *args)]
        address = Stdio(words[0], tuple(words[1:]), dict(env or {}), None if cwd is None else os.fspath(cwd))
        return cls([ServerSpec(address, name, trust, timeout)], only)

    @classmethod
    def http(
        cls,
        url: str,
        headers: Mapping[str, str] | None = None,
        *,
        trust: bool = False,
        only: Iterable[str] | None = None,
        timeout: float = 120,
        name: str | None = None,
    ) -> Self:
        """A server that speaks streamable HTTP."""
        return cls([ServerSpec(Http(url, dict(headers or {})), name, trust, timeout)], only)

    @classmethod
    def from_config(cls, path: StrPath, *, only: Iterable[str] | None = None, timeout: float = 120) -> Self:
        """The servers of an `mcpServers` file."""
        return cls(read_config(path, timeout), only)

    def __iter__(self) -> Iterator[Tool[..., Any]]:
        with self._listing:
            if self._tools is None:
                try:
                    self._tools = self._list()
                except BaseException:
                    self.close()
                    raise
        return iter(self._tools)

    def renamed(self, member: Tool[..., Any]) -> Tool[..., Any]:
        assert self._tools is not None
        server = self._tools[member]
        # Two copies of one server call themselves the same, and differ only in their settings.
        digest = hashlib.sha256(self._settings(server).encode()).hexdigest()[:4]
        return tool(member, name=f"{server.spec.name or f'{server.own_name}_{digest}'}_{member.name}")

    def close(self) -> None:
        """Stop the servers, and wait until they are gone. A later call starts its server again."""
        wait([server.close() for server in self._servers])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _settings(self, server: Server) -> str:
        return repr((server.spec, self._only and sorted(self._only)))

    def _list(self) -> dict[Tool[..., Any], Server]:
        self._servers = [Server(spec) for spec in self._specs]
        listings = [server.list_tools() for server in self._servers]
        found = [
            (declared, server)
            for server, listing in zip(self._servers, listings, strict=True)
            for declared in _picked(listing.result(), server.spec.only)
        ]
        wanted = {declared.name for declared in _picked([each for each, _ in found], self._only)}
        tools = {}
        for declared, server in found:
            try:
                if declared.name in wanted:
                    tools[_tool(declared, server, self._settings(server))] = server
            except ConfigError as error:  # one faulty tool needn't cost the user all the others
                if self._only or server.spec.only:
                    raise
                logging.getLogger("treadle").warning("A tool of the %s is left out. %s", server.spec, error)
        return tools


def _picked(tools: list[types.Tool], only: list[str] | None) -> list[types.Tool]:
    if only is None:
        return tools
    names = dict.fromkeys(each.name for each in tools)
    if missing := [name for name in only if name not in names]:
        raise ConfigError(f"`only` names {missing}, but the MCP tools on offer are {list(names)}.")
    return [each for each in tools if each.name in only]


@dataclass(frozen=True)
class _Remote:
    """Equal where name and settings are, so that an agent offers a server that is given twice only once."""

    name: str
    settings: str = field(repr=False)  # they may hold secrets
    server: Server = field(compare=False)

    async def __call__(self, /, **arguments: Any) -> Any:
        return read_result(await asyncio.wrap_future(self.server.call(self.name, arguments)))


def _tool(declared: types.Tool, server: Server, settings: str) -> Tool[..., Any]:
    effect = _hinted_effect(declared.annotations) if server.spec.trust else "destructive"
    return Tool.from_schema(declared, _Remote(declared.name, settings, server), effect=effect)


def _hinted_effect(hints: types.ToolAnnotations | None) -> Effect:
    """A missing hint means what the specification says: not read-only, destructive, not idempotent."""
    if hints and hints.read_only_hint:
        return "read"
    if hints is None or hints.destructive_hint is not False:
        return "destructive"
    return "idempotent" if hints.idempotent_hint else "write"
