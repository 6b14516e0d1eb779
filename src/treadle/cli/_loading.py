"""Importing the user's code, and finding the tools in it."""

import hashlib
import inspect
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
    for folder in (path.parent, _import_root(path)) if path else (Path.cwd(),):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # Last, so that no file in it can stand in for a library.
    if not path:
        _refuse_shadowed(file_or_module)
    try:
        return _load_file(path) if path else import_module(file_or_module)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
        raise ConfigError(
            f"{file_or_module} can't be imported: {type(error).__name__}: {error}{where}"
        ) from error


def _import_root(path: Path) -> Path:
    """The folder that holds a file or, if it is part of a package, that package."""
    return next((folder for folder in path.parents if not (folder / "__init__.py").is_file()), path.parent)


def _leads_to(name: str, file: Path) -> bool:
    """Whether importing the top-level `name` gives `file`."""
    found = find_spec(name) if name.isidentifier() and name != "__main__" else None
    return bool(found and found.origin and Path(found.origin).resolve() == file.resolve())


def _refuse_shadowed(module: str) -> None:
    """Otherwise `--tools calendar` would offer the standard library's functions in place of the user's."""
    name = module.partition(".")[0]
    own = [file for file in (Path(name, "__init__.py"), Path(f"{name}.py")) if file.is_file()]
    if own and not _leads_to(name, own[0]):
        raise ConfigError(
            f"{name} is both in this folder and another module, which Python finds first. "
            "Name yours by the path of its file, or rename it."
        )


def _load_file(path: Path) -> ModuleType:
    """Under its own name where that leads to it, so that its neighbours import the same module."""
    root = _import_root(path)
    parts = (path.parent if path.name == "__init__.py" else path.with_suffix("")).relative_to(root).parts
    top = path if root == path.parent else root / parts[0] / "__init__.py"
    if path.suffix == ".py" and all(map(str.isidentifier, parts)) and _leads_to(parts[0], top):
        return import_module(".".join(parts))
    name = f"treadle_file_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(path))
        spec = spec_from_loader(name, loader)  # type: ignore[arg-type]  # the stubs ask for load_module
        assert spec
        sys.modules[name] = module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]


def load_tools(file_or_module: str) -> list[Any]:
    """The public functions, tools and sets of tools that a module defines."""
    module = load_module(file_or_module)
    found = [each for name, value in _public_definitions(module) for each in _tools_in(name, value, module)]
    # Offered bare as well, the function behind a tool would be a way round that tool's approval.
    behind = {id(part) for tool in found if isinstance(tool, Tool) for part in _parts_of(tool)}
    tools = [tool for tool in found if isinstance(tool, Tool) or id(tool) not in behind]
    if not tools:
        raise ConfigError(
            f"{file_or_module} defines no tools. Define a public function in it; what it imports is left out."
        )
    return tools


def _public_definitions(module: ModuleType) -> list[tuple[str, Any]]:
    get_source = getattr(module.__loader__, "get_source", lambda name: None)
    symbols = symtable.symtable(get_source(module.__name__) or "", module.__name__, "exec").get_symbols()
    assigned = {symbol.get_name() for symbol in symbols if symbol.is_assigned()}
    public = getattr(module, "__all__", [name for name in assigned if not name.startswith("_")])
    return [(name, value) for name, value in vars(module).items() if name in assigned and name in public]


def _tools_in(name: str, value: Any, module: ModuleType) -> list[Any]:
    members = list(value) if isinstance(value, list | tuple) else [value]
    if tools := [member for member in members if isinstance(member, Tool | Toolset)]:
        return tools
    is_function = callable(value) and inspect.isfunction(inspect.unwrap(value))
    if not is_function or value.__module__ != module.__name__:
        return []
    if getattr(value, "__name__", "") == "<lambda>":
        value.__name__ = name
    return [value]


def _parts_of(tool: Tool[..., Any]) -> Iterator[Any]:
    for layer in layers(tool):
        yield layer
        yield from getattr(layer, "args", ())  # A router is bound in a partial.
