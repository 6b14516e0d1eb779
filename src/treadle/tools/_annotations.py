"""Evaluating a function's hints, which may be deferred, strings, or name what only a type checker imports."""

import inspect
import sys
from annotationlib import Format, call_evaluate_function
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin, get_type_hints

from treadle.tools._context import Context


def unresolved_signature(function: Callable[..., Any]) -> inspect.Signature:
    """A name that doesn't exist yet stays a reference, so that only a hint that we use must resolve."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def resolve(hint: Any, function: Callable[..., Any]) -> Any:
    """The hint with its strings and references evaluated, in the scope where the function was defined."""
    if type(hint) is type:
        return hint
    try:
        return _evaluate(hint, function, {}, Format.VALUE)
    except NameError:
        return _evaluate(hint, function, _local_names(function), Format.VALUE)


def resolve_parameter(hint: Any, function: Callable[..., Any]) -> Any:
    """`resolve`, with plain `Context` for any spelling of one. The type of its deps need not exist."""
    try:
        hint = resolve(hint, function)
    except NameError:
        if _is_context(_evaluate(hint, function, _local_names(function), Format.FORWARDREF)):
            return Context
        raise
    return Context if _is_context(hint) else hint


def _is_context(hint: Any) -> bool:
    origin = get_origin(hint) or hint
    if isinstance(origin, TypeAliasType):
        return _is_context(call_evaluate_function(origin.evaluate_value, Format.FORWARDREF))
    if origin is Annotated or origin is Union:
        return any(map(_is_context, get_args(hint)))
    return origin is Context


def _evaluate(hint: Any, function: Callable[..., Any], local: dict[str, Any], format: Format) -> Any:
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = getattr(function, "__globals__", None) or getattr(module, "__dict__", {})
    holder = SimpleNamespace(__annotations__={"hint": hint})
    return get_type_hints(holder, names, local, include_extras=True, format=format)["hint"]


def _local_names(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: value for scope in _enclosing_scopes(function) for name, value in scope.items()}


def _enclosing_scopes(function: Callable[..., Any]) -> Iterator[Mapping[str, Any]]:
    """The variables of the functions and class bodies around a definition that are still running."""
    frames, frame = [], inspect.currentframe()
    while frame is not None:
        around = function.__qualname__.startswith(frame.f_code.co_qualname + ".")
        if around and frame.f_globals.get("__name__") == function.__module__:
            frames.append(frame)
        frame = frame.f_back
    return (frame.f_locals for frame in reversed(frames))
