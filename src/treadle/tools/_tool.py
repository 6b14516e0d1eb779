"""A function, with what a model and a run need to know of it."""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from types import AsyncGeneratorType, GeneratorType, MethodType
from typing import Any, Concatenate, Self, TypedDict, Unpack, get_args, overload

import msgspec
lazy from pydantic import TypeAdapter

from treadle.core._errors import ConfigError
from treadle.core._events import Effect
from treadle.core._exchange import Declaration
from treadle.core._messages import clean_text
from treadle.tools._annotations import resolve, unresolved_signature
from treadle.tools._conform import Misfit
from treadle.tools._context import Context
from treadle.tools._outcome import MAX_ITEMS, ToolError, as_json, describe_failure, drain
from treadle.tools._schema import read_declaration
from treadle.tools._signature import Signature, declared_signature, layers, signature_of
lazy from treadle.tools._isolate import check_portable, run_isolated

Validated = dict[str, Any]
"""Arguments as the function takes them."""


class Options(TypedDict, total=False):
    name: str | None
    description: str | None
    effect: Effect
    parallel: bool | None
    timeout: float | None
    isolate: bool
    final: bool


_FLAG = (lambda value: isinstance(value, bool), "True or False")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "name": (lambda value: value is None or (isinstance(value, str) and value != ""), "some text"),
    "description": (lambda value: isinstance(value, str | None), "text"),
    "effect": (lambda value: value in get_args(Effect), "'read', 'idempotent', 'write' or 'destructive'"),
    "parallel": (lambda value: isinstance(value, bool | None), "True, False or None"),
    "timeout": (
        lambda value: value is None or (type(value) in (int, float) and 0 < value < math.inf),
        "a number of seconds above 0, or None",
    ),
    "isolate": _FLAG,
    "final": _FLAG,
}


class Tool[**P, R]:
    """Made by `tool`, `Tool.from_schema` or `Tool.routed`. Calling it calls the function, unchecked."""

    _options: Options
    _declared: Signature | None

    def __init__(
        self,
        function: Callable[P, R],
        options: Options,
        declared: Signature | None = None,
        *,
        binding: bool = False,
    ) -> None:
        if not callable(function):
            raise ConfigError(f"A tool is made from a function, not {function!r:.80}. Name it with name=.")
        _check(options)
        chain = layers(function)
        self.delegates: Any = None  # for a sub-agent, its options
        for inner in chain:
            if isinstance(inner, Tool):  # a partial of a destructive tool is destructive too
                options, self.delegates = inner._options | options, inner.delegates
                if inner is function:
                    function, declared, chain = inner.__wrapped__, inner._declared, chain[1:]
                elif inner._declared and not declared:
                    declared = declared_signature(inner.description, inner._declared.parameters, function)
                break
        self.name: str = options.get("name") or _name(chain)
        self._options, self._declared = options, declared
        self._signature = declared or signature_of(chain, self.name)
        description = options.get("description")
        self.description: str = clean_text(
            self._signature.description if description is None else description
        )
        self.parameters: dict[str, Any] = self._signature.parameters.schema
        self.effect: Effect = options.get("effect", "write")
        parallel = options.get("parallel")
        self.parallel: bool = self.effect == "read" if parallel is None else parallel
        self.timeout: float | None = options.get("timeout")
        self.isolate: bool = options.get("isolate", False)
        self.final: bool = options.get("final", False)
        self.is_async: bool = self.isolate or _is_async(chain)
        self.wants_context: bool = bool(self._signature.contexts)
        self.__wrapped__: Callable[P, R] = function
        self.__name__ = self.name
        self.__doc__ = chain[-1].__doc__
        self.__module__ = getattr(chain[-1], "__module__", None) or __name__
        if self.isolate and not binding:
            check_portable(function, self.name)

    @staticmethod
    def from_schema[**Q](declaration: Any, fn: Callable[Q, R], **options: Unpack[Options]) -> Tool[Q, R]:
        """A tool that calls `fn(**arguments)`, from an OpenAI, Anthropic, Gemini or MCP declaration."""
        name, description, parameters = read_declaration(declaration)
        if isinstance(fn, Tool):
            options, fn = fn._options | {"name": None, "description": None} | options, fn.__wrapped__
        options["name"] = options.get("name") or name
        return Tool(fn, options, declared_signature(description, parameters, fn))

    @staticmethod
    def routed(
        declarations: Iterable[Any], router: Callable[[str, dict[str, Any]], R], **options: Unpack[Options]
    ) -> list[Tool[..., R]]:
        """A tool for each declaration. All call `router(name, arguments)`, with the name as declared."""
        if not callable(router):
            raise ConfigError(f"A router is a function of (name, arguments), not {router!r:.80}.")
        route = _route_async if _is_async(layers(router)) else _route
        tools: list[Tool[..., R]] = []
        for declaration in _ungrouped(declarations):
            name, description, parameters = read_declaration(declaration)
            function: Callable[..., Any] = functools.partial(route, router, name)
            tools.append(Tool(function, {"name": name, **options}, Signature(description, parameters)))
        return tools

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.__wrapped__(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__[**Q](self: Tool[Concatenate[Any, Q], R], instance: object, owner: type) -> Tool[Q, R]: ...
    def __get__(self, instance: object, owner: type) -> Tool[..., R]:
        function: Any = self.__wrapped__
        if instance is None or not self._signature.needs_instance:
            return self
        return Tool(MethodType(function, instance), self._options, binding=True)

    def __repr__(self) -> str:
        return f"Tool({self.name!r}, effect={self.effect!r})"

    def same_as(self, other: Tool[..., Any]) -> bool:
        """Whether both stand for one function with the same options."""
        mine = (self.__wrapped__, self._options, self.parameters)
        return mine == (other.__wrapped__, other._options, other.parameters)

    def declare(self, wire_name: str) -> Declaration:
        if self._signature.needs_instance:
            raise ConfigError(
                f"Tool {self.name!r} is a method. Pass it from an instance, not from its class."
            )
        return self._signature.parameters.declare(wire_name, self.description)

    def validate(self, arguments: dict[str, Any]) -> Validated:
        """Check a model's arguments, and build the function's from a copy. Raises only `ToolError`."""
        signature = self._signature
        try:
            if signature.reserved and (taken := signature.reserved & arguments.keys()):
                raise Misfit(((name,), "is not yours to set") for name in sorted(taken))
            return signature.parameters.validate(arguments)
        except Misfit as misfit:
            problem = str(misfit)
        except RecursionError:
            problem = "they are nested too deeply"
        except Exception as error:
            reason = describe_failure(error).partition("\n")[0]
            raise ToolError(f"{self.name} did not run: its own schema is faulty ({reason}).") from None
        raise ToolError(f"Invalid arguments for {self.name}: {problem}. It did not run; correct the call.")

    def invoke(self, validated: Validated, context: Context[Any] | None = None) -> Any:
        """Call the function. Where `is_async`, await what this returns."""
        signature = self._signature
        args: list[Any] = []
        if signature.contexts or signature.positional:
            validated = validated | dict.fromkeys(signature.contexts, context)
            args = [validated.pop(name, default) for name, default in signature.positional]
        if self.isolate:
            return self._invoke_isolated(args, validated)
        return call_through(self.__wrapped__, args, validated)

    async def _invoke_isolated(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        rendered = await run_isolated(self.__wrapped__, args, kwargs)
        if rendered.images:
            return rendered
        if self.final and rendered.is_json:
            return self.restore(rendered.text)
        return as_json(rendered)

    def return_hint(self) -> Any:
        """Resolved only now, since most tools' is never needed. Raises whatever evaluating it does."""
        hint = unresolved_signature(self.__wrapped__).return_annotation
        return Any if hint is inspect.Signature.empty else resolve(hint, layers(self.__wrapped__)[-1])

    def restore(self, json_text: str) -> Any:
        """A stored result as the type that the function says it returns, or else as plain JSON."""
        plain = msgspec.json.decode(json_text)
        try:
            hint = self.return_hint()
            if hint is Any or hint is type(plain):
                return plain
            return TypeAdapter(hint).validate_json(json_text, strict=False, by_name=True)
        except Exception:  # the code may have changed since the result was stored
            return plain


class Toolset(ABC):
    """Several tools that go into `tools=[...]` as one item. `blocking` says that iterating does I/O."""

    blocking: bool = False

    @abstractmethod
    def __iter__(self) -> Iterator[Tool[..., Any]]: ...

    def renamed(self, tool: Tool[..., Any]) -> Tool[..., Any] | None:
        """One of this set's tools under another name, because its own is taken. None makes that an error."""
        return None


class _Decorator:
    def __init__(self, options: Options) -> None:
        self._options = options

    def __call__[**P, R](self, fn: Callable[P, R]) -> Tool[P, R]:
        return Tool(fn, self._options)


@overload
def tool[**P, R](fn: Callable[P, R], **options: Unpack[Options]) -> Tool[P, R]: ...
@overload
def tool(fn: None = None, **options: Unpack[Options]) -> _Decorator: ...
def tool[**P, R](fn: Callable[P, R] | None = None, **options: Unpack[Options]) -> Tool[P, R] | _Decorator:
    """Make a function a tool, as a call or a decorator. Given a tool, copy it with these options changed.

    Args:
        name: What the model calls it. By default, the function's name.
        description: What the model is told. By default, the docstring.
        effect: `read`, `idempotent`, `write` (the default) or `destructive`.
        parallel: Whether it may overlap with other calls. By default, only a read does.
        timeout: Seconds after which a call is given up.
        isolate: Run each call in a child process, which a timeout kills.
        final: End the run when a call succeeds, with its result as the output.
    """
    _check(options)
    return _Decorator(options) if fn is None else Tool(fn, options)


def call_through(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call it, and run a generator's body too: that is the tool's work, and its failure the tool's."""
    value = function(*args, **kwargs)
    if isinstance(value, GeneratorType):
        return drain(value)
    return _drain_async(value) if isinstance(value, AsyncGeneratorType) else value


async def _drain_async(items: AsyncIterator[Any]) -> list[Any]:
    taken = []
    async for item in items:
        taken.append(item)
        if len(taken) > MAX_ITEMS:
            break
    return drain(taken)


def _check(options: Mapping[str, Any]) -> None:
    for option, value in options.items():
        if option not in _RULES:
            raise ConfigError(f"A tool has no option {option!r}. Its options are {', '.join(_RULES)}.")
        fits, expected = _RULES[option]
        if not fits(value):
            raise ConfigError(f"A tool's {option} is {expected}, not {value!r:.80}.")


def _name(chain: list[Any]) -> str:
    for layer in chain:
        if not isinstance(layer, functools.partial) or hasattr(layer, "__name__"):
            name: str = getattr(layer, "__name__", type(layer).__name__)
            break
    if name == "<lambda>":
        raise ConfigError("A lambda has no name for the model to call. Give it one: tool(fn, name=...).")
    return name


def _is_async(chain: list[Any]) -> bool:
    """The outermost function decides, since a sync wrapper may block on an async one inside."""
    for layer in chain:
        if hasattr(layer, "__code__") and not isinstance(layer, Tool):
            return inspect.iscoroutinefunction(layer) or inspect.isasyncgenfunction(layer)
    return False


def _ungrouped(declarations: Iterable[Any]) -> Iterator[Any]:
    """Gemini groups its declarations."""
    for each in [declarations] if isinstance(declarations, Mapping) else declarations:
        fields = each if isinstance(each, Mapping) else getattr(each, "__dict__", {})
        yield from fields.get("functionDeclarations") or fields.get("function_declarations") or [each]


def _route(router: Callable[..., Any], name: str, /, **arguments: Any) -> Any:
    return router(name, arguments)


async def _route_async(router: Callable[..., Any], name: str, /, **arguments: Any) -> Any:
    return await router(name, arguments)
