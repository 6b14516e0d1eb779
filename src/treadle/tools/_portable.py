"""Pickling a function for a new process: by name where that can import it, and otherwise by value."""

import dataclasses
import importlib
import io
import sys
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Iterator
from contextlib import suppress
from functools import WRAPPER_ASSIGNMENTS, lru_cache, reduce
from pathlib import Path
from types import CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from treadle.tools._context import Context
from treadle.tools._tool import Tool


def pack(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tool):
            return _function_of, (value.__wrapped__,)
        if isinstance(value, ForwardRef):  # it holds all of its module's variables
            return ForwardRef, (value.__forward_arg__,)
        if isinstance(value, Context) and value._host is not None:
            return dataclasses.replace(value, _host=None).__reduce_ex__(2)
        if isinstance(value, FunctionType | type) and (module := sys.modules.get(value.__module__)):
            if not _importable(module):
                cloudpickle.register_pickle_by_value(module)
            elif _decorated_in_place(value, module):
                return _import_function, (module.__name__, value.__qualname__)
        return super().reducer_override(value)

    def _dynamic_function_reduce(self, function: FunctionType) -> Any:
        """cloudpickle's way to send a function by value, which knows no lazy import or unresolved hint."""
        _finish_imports(function)
        try:
            return super()._dynamic_function_reduce(function)
        except NameError:
            return super()._dynamic_function_reduce(_with_hints_as_text(function))


def _finish_imports(function: FunctionType) -> None:
    """Carry out the lazy imports that the function uses."""
    scope, names = function.__globals__, set(_names_in(function.__code__))
    for name in names:
        if isinstance(scope.get(name), LazyImportType):
            scope[name] = scope[name].resolve()
    for dotted in list(sys.lazy_modules):  # `lazy import a.b` leaves `b` until it is looked up
        package, *path = dotted.split(".")
        if names.issuperset([package, *path]) and isinstance(scope.get(package), ModuleType):
            with suppress(AttributeError):  # another module may have asked, for another platform
                reduce(getattr, path, scope[package])


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _with_hints_as_text(function: FunctionType) -> FunctionType:
    twin = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in (*WRAPPER_ASSIGNMENTS, "__dict__", "__defaults__", "__kwdefaults__"):
        setattr(twin, name, getattr(function, name))
    twin.__annotations__ = get_annotations(function, format=Format.STRING)
    return twin


def _decorated_in_place(function: Any, module: ModuleType) -> bool:
    """Whether its name holds a tool made of it, or is about to, as while `@tool` runs."""
    if not isinstance(function, FunctionType) or "<" in function.__qualname__:
        return False
    try:
        found = reduce(getattr, function.__qualname__.split("."), module)
    except AttributeError:
        return getattr(module.__spec__, "_initializing", False)
    return isinstance(found, Tool) and found.__wrapped__ is function


def _function_of(found: Any) -> Any:
    return found.__wrapped__ if isinstance(found, Tool) else found


def _import_function(module: str, qualname: str) -> Any:
    return _function_of(reduce(getattr, qualname.split("."), importlib.import_module(module)))


@lru_cache(maxsize=256)
def _importable(module: ModuleType) -> bool:
    """Whether a new process finds this module by its name. A script or a file loaded by path isn't found."""
    package, file = module.__name__.partition(".")[0], getattr(module, "__file__", None)
    if package == "__main__":
        return False
    if package in sys.stdlib_module_names and (file is None or file.startswith(sys.base_prefix)):
        return True
    spec = next(filter(None, (finder.find_spec(package, None) for finder in sys.meta_path)), None)
    if spec is None or file is None:
        return spec is not None
    places = spec.submodule_search_locations or [spec.origin or ""]
    return any(Path(file).resolve().is_relative_to(Path(place).resolve()) for place in places)
