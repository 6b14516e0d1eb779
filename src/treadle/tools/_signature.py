"""Reading a function: which parameters the model fills in, what they are, and how to call it."""

import functools
import inspect
import re
from annotationlib import Format, get_annotations
from collections.abc import Iterator
from contextlib import suppress
from inspect import Parameter
from types import FunctionType, MethodType
from typing import (
    Annotated,
    Any,
    NamedTuple,
    NotRequired,
    Optional,
    Required,
    Union,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
)
from weakref import WeakKeyDictionary

lazy import docstring_parser

from treadle.core._errors import ConfigError
from treadle.tools._annotations import resolve_parameter, unresolved_signature
from treadle.tools._context import Context
from treadle.tools._hints import REQUIRED, Field, parameters_from
from treadle.tools._schema import Parameters

_MAX_BINDINGS = 16  # a docstring may be written anew for each request
_DOCUMENTS_PARAMETERS = r"(?m)^(?:[:@](?:param|arg)|(?:Args|Arguments|Parameters|Params):?$)"


class Signature(NamedTuple):
    """`positional` holds the defaults of positional-only parameters. `reserved` names are not the model's."""

    description: str
    parameters: Parameters
    contexts: tuple[str, ...] = ()
    positional: tuple[tuple[str, Any], ...] = ()
    reserved: frozenset[str] = frozenset()
    needs_instance: bool = False


_known: WeakKeyDictionary[Any, dict[Any, Signature]] = WeakKeyDictionary()


def layers(function: Any) -> list[Any]:
    """The callable, then each one inside it: through partials, bound methods and decorators."""
    found = [function]
    while len(found) < 100:  # a proxy may have every attribute
        if isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, MethodType):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif not isinstance(function, type) and isinstance(type(function).__call__, FunctionType):
            function = MethodType(type(function).__call__, function)
        else:
            break
        found.append(function)
    return found


def signature_of(chain: list[Any], name: str) -> Signature:
    """Read the callable whose `layers` these are, once for each function and way of binding it."""
    core = chain[-1]
    if not isinstance(core, FunctionType) or any(hasattr(layer, "__signature__") for layer in chain):
        return _read(chain, name)
    binding = tuple(
        (*(arg is functools.Placeholder for arg in layer.args), *layer.keywords)
        if isinstance(layer, functools.partial)
        else (type(layer) is MethodType, layer.__doc__)
        for layer in chain
    )
    by_binding = _known.setdefault(core, {})
    if (signature := by_binding.get(binding)) is None:
        if len(by_binding) >= _MAX_BINDINGS:
            by_binding.clear()
        signature = by_binding[binding] = _read(chain, name)
    return signature


def declared_signature(description: str, parameters: Parameters, function: Any) -> Signature:
    """For a function whose schema is given: only its context and what is bound are read from it."""
    chain = layers(function)
    bound = _bound_names(chain)
    annotations = get_annotations(chain[-1], format=Format.FORWARDREF) if callable(chain[-1]) else {}
    contexts = []
    for name, hint in annotations.items():
        with suppress(Exception):  # the schema is given, so no other hint needs to resolve
            if name != "return" and name not in bound and resolve_parameter(hint, chain[-1]) is Context:
                contexts.append(name)
    reserved = frozenset([*bound, *contexts])
    if hidden := reserved & parameters.schema.get("properties", {}).keys():
        schema = dict(parameters.schema)
        schema["properties"] = {key: each for key, each in schema["properties"].items() if key not in hidden}
        schema["required"] = [key for key in schema.get("required", ()) if key not in hidden]
        parameters = Parameters(schema, typed=False)
    return Signature(description, parameters, tuple(contexts), reserved=reserved)


def _bound_names(chain: list[Any]) -> set[str]:
    return {key for layer in chain if isinstance(layer, functools.partial) for key in layer.keywords}


def _read(chain: list[Any], name: str) -> Signature:
    try:
        return _read_parameters(chain)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name!r} can't be a tool: {error}.") from None


def _read_parameters(chain: list[Any]) -> Signature:
    bound = _bound_names(chain)
    own = [each for each in unresolved_signature(chain[0]).parameters.values() if each.name not in bound]
    needs_instance = bool(own) and _is_instance(own[0], chain)
    description, notes = _read_docstring(_docstring(chain))
    fields: list[Field] = []
    contexts, positional, extras = [], [], None
    for parameter in own[needs_instance:]:
        if parameter.kind is Parameter.VAR_POSITIONAL:
            raise TypeError(
                f"a model passes arguments by name, so it can't fill *{parameter.name}. "
                "Take a list instead or, in a decorator, use functools.wraps"
            )
        hint = _hint(parameter, chain[-1])
        default = REQUIRED if parameter.default is Parameter.empty else parameter.default
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            positional.append((parameter.name, default))
        if get_origin(hint) is Unpack:
            fields += _unpacked(get_args(hint)[0], notes, bound)
        elif parameter.kind is Parameter.VAR_KEYWORD:
            extras = hint
        elif hint is Context:
            contexts.append(parameter.name)
        else:
            fields.append(Field(parameter.name, hint, default, notes.get(parameter.name, "")))
    shown = {field.name for field in fields}
    hidden = {*bound, *contexts, *unresolved_signature(chain[-1]).parameters} - shown
    hidden -= {each.name for each in own if each.kind is Parameter.VAR_KEYWORD}
    # A note on several parameters at once, or on **kwargs, has no place in the schema.
    if unplaced := [f"{name}: {note}" for name, note in notes.items() if name not in shown | hidden]:
        description = "\n".join([description, "", *unplaced]).strip()
    reserved = () if extras is None else hidden  # **kwargs must not be a way round what was bound
    parameters = parameters_from(fields, extras)
    return Signature(
        description, parameters, tuple(contexts), tuple(positional), frozenset(reserved), needs_instance
    )


def _unpacked(keywords: Any, notes: dict[str, str], bound: set[str]) -> Iterator[Field]:
    """The parameters that `**kwargs: Unpack[keywords]` stands for."""
    try:
        hints = get_type_hints(keywords, include_extras=True)
    except NameError as error:
        raise TypeError(f"a hint in {keywords.__name__} can't be resolved ({error})") from None
    for name, hint in hints.items():
        required = name in keywords.__required_keys__
        if get_origin(hint) in (Required, NotRequired):  # the class itself misses these in a string
            required, hint = get_origin(hint) is Required, get_args(hint)[0]
        if name not in bound:
            yield Field(name, hint, REQUIRED if required else None, notes.get(name, ""))


def _is_instance(first: Parameter, chain: list[Any]) -> bool:
    """Whether this is the `self` of a method that is not bound yet, as while its class is being defined."""
    owner = getattr(chain[-1], "__qualname__", "").rpartition(".")[0]
    in_class = bool(owner) and not owner.endswith("<locals>")
    return in_class and first.name in ("self", "cls") and MethodType not in map(type, chain)


def _hint(parameter: Parameter, function: Any) -> Any:
    hint = parameter.annotation
    if hint is Parameter.empty:
        return Any
    try:
        hint = resolve_parameter(hint, function)
    except Exception as error:
        raise TypeError(
            f"the hint of {parameter.name!r} can't be resolved ({error}). "
            "Define or import that name before the tool, and outside `if TYPE_CHECKING`"
        ) from None
    if isinstance(parameter.default, sentinel) and get_origin(hint) is Union:  # it stands for "left out"
        return Union[*(each for each in get_args(hint) if each is not parameter.default)]
    if parameter.default is not None or hint is Any or hint is Context:
        return hint
    if get_origin(hint) is Annotated:
        return Annotated[Optional[hint.__origin__], *hint.__metadata__]  # noqa: UP045
    return Optional[hint]  # noqa: UP045


def _docstring(chain: list[Any]) -> str:
    for layer in chain:
        inherited = isinstance(layer, functools.partial) and "__doc__" not in vars(layer)
        if not inherited and (text := inspect.getdoc(layer)):
            return text
    return ""


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description of the tool, and those of its parameters."""
    if not re.search(_DOCUMENTS_PARAMETERS, text):
        return text, {}
    parsed = docstring_parser.parse("\n" + text)
    notes = {each.arg_name: " ".join(each.description.split()) for each in parsed.params if each.description}
    if not notes:
        return text, {}
    return _without_parameters(text), notes


def _without_parameters(text: str) -> str:
    """Cut from the text, not rebuilt from its parse, which drops the sections that it doesn't know."""
    google = r"^(?:Args|Arguments|Parameters|Params):\n(?:[ \t].*\n|\n)*"
    numpy = r"^Parameters\n-+\n(?:(?!.*\n-{3,}\n).*\n)*"
    sphinx = r"^[:@](?:param|arg|type)\w* .*\n(?:[ \t].*\n)*"
    return re.sub(f"(?m){google}|{numpy}|{sphinx}", "", text + "\n").strip()
