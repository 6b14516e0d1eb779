"""Importing the user's code, and finding the tools in it."""

from __future__ import annotations

import hashlib
import inspect
import os
import symtable
import sys
import traceback
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.cli._options import absolute
from treadle.core._errors import ConfigError
from treadle.tools._signature import layers
from treadle.tools._tool import Tool, Toolset


def is_file_name(file_or_module: str) -> bool:
    return file_or_module.endswith(".py") or not all(map(str.isidentifier, file_or_module.split(".")))


def load_module(file_or_module: str) -> ModuleType:
    """Import a Python file, or a module that is installed or in the current folder."""
    path = Path(absolute(file_or_module)) if is_file_name(file_or_module) else None
    if path and not path.is_file():
        raise ConfigError(f"There is no file {path}. Name a Python file, or a module such as shop.tools.")
    folder = str(path.parent) if path else os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)  # Last, so that no file in it can stand in for a library that loads later.
    try:
        return _load_file(path) if path else import_module(file_or_module)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
        raise ConfigError(
            f"{file_or_module} can't be imported: {type(error).__name__}: {error}{where}"
        ) from error


def _load_file(path: Path) -> ModuleType:
    """Under its own name where that leads to it, so that its neighbours import the same module."""
    found = find_spec(path.stem) if path.stem.isidentifier() and path.stem != "__main__" else None
    if found and found.origin == str(path):
        return import_module(path.stem)
    name = f"treadle_file_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(path))
        spec = spec_from_loader(name, loader)
        assert spec
        sys.modules[name] = module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]


def load_tools(file_or_module: str) -> list[Any]:
    """The public functions, tools and sets of tools that a module defines."""
    module = load_module(file_or_module)
    found = [tool for value in _public_definitions(module) for tool in _tools_in(value, module)]
    # Offered bare as well, the function behind a tool would be a way round that tool's approval.
    behind = {id(part) for tool in found if isinstance(tool, Tool) for part in _parts_of(tool)}
    tools = [tool for tool in found if isinstance(tool, Tool) or id(tool) not in behind]
    if not tools:
        raise ConfigError(
            f"{file_or_module} defines no tools. Define a public function in it; what it imports is left out."
        )
    return tools


def _public_definitions(module: ModuleType) -> list[Any]:
    get_source = getattr(module.__loader__, "get_source", lambda name: None)
    symbols = symtable.symtable(get_source(module.__name__) or "", module.__name__, "exec").get_symbols()
    assigned = {symbol.get_name() for symbol in symbols if symbol.is_assigned()}
    public = getattr(module, "__all__", [name for name in assigned if not name.startswith("_")])
    return [value for name, value in vars(module).items() if name in assigned and name in public]


def _tools_in(value: Any, module: ModuleType) -> list[Any]:
    members = list(value) if isinstance(value, list | tuple) else [value]
    if all(isinstance(member, Tool | Toolset) for member in members):
        return members
    is_function = callable(value) and inspect.isfunction(inspect.unwrap(value))
    return [value] if is_function and value.__module__ == module.__name__ else []


def _parts_of(tool: Tool[..., Any]) -> Iterator[Any]:
    for layer in layers(tool):
        yield layer
        yield from getattr(layer, "args", ())  # A router is bound in a partial.
