"""Ready-made tools. Each goes into `tools=[...]` as it is, and loads on first use."""

lazy from treadle.tools._basics import calculate, now, word_count
lazy from treadle.tools._catalog import Catalog
lazy from treadle.tools._code_mode import CodeMode
lazy from treadle.tools._files import Files
lazy from treadle.tools._mcp import MCP
lazy from treadle.tools._shell import Shell
lazy from treadle.tools._sqlite import SQLite

__all__ = ["MCP", "Catalog", "CodeMode", "Files", "SQLite", "Shell", "calculate", "now", "word_count"]
