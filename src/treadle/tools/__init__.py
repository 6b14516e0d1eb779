"""Ready-made tools. Each goes into `tools=[...]` as it is, and loads on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.tools._basics import calculate, now, word_count
    from treadle.tools._catalog import Catalog
    from treadle.tools._code_mode import CodeMode
    from treadle.tools._files import Files
    from treadle.tools._mcp import MCP
    from treadle.tools._shell import Shell
    from treadle.tools._sqlite import SQLite

__all__ = ["MCP", "Catalog", "CodeMode", "Files", "SQLite", "Shell", "calculate", "now", "word_count"]

_HOMES = {
    "MCP": "_mcp",
    "Catalog": "_catalog",
    "CodeMode": "_code_mode",
    "Files": "_files",
    "SQLite": "_sqlite",
    "Shell": "_shell",
    "calculate": "_basics",
    "now": "_basics",
    "word_count": "_basics",
}

if not TYPE_CHECKING:  # hidden, so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
