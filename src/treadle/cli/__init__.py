"""The `treadle` command. Each command is `main(args)` in the module of its name, imported when it runs."""

from treadle.cli._main import main

__all__ = ["main"]
