"""From type hints to JSON Schema. Hints for JSON's own types need no pydantic, which is slow to load."""

from enum import Enum
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from treadle.tools._conform import Schema
from treadle.tools._outcome import as_json
from treadle.tools._schema import Parameters
lazy from treadle.tools._pydantic import describe

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


class Field(NamedTuple):
    """A parameter that the model fills in. A required one has `REQUIRED` for its default."""

    name: str
    hint: Any
    default: Any
    description: str


REQUIRED = sentinel("REQUIRED")


class _NotPlain(Exception):
    pass


def parameters_from(fields: list[Field], extras: Any | None) -> Parameters:
    """`extras` is the hint of `**kwargs`, if any. Raises `TypeError` for a hint that has no schema."""
    finish = None
    try:
        schema = _plain_object(fields, extras)
    except _NotPlain:
        schema, finish = describe(fields, extras)
    for field in fields:
        if (described := schema["properties"].get(field.name)) is not None:
            _annotate(described, field)
    return Parameters(schema, typed=True, finish=finish)


def has_pydantic_default(field: Field) -> bool:
    return type(field.default).__module__ == "pydantic.fields"


def _annotate(schema: Schema, field: Field) -> None:
    notes = get_args(field.hint)[1:] if get_origin(field.hint) is Annotated else ()
    if description := next((note for note in notes if isinstance(note, str)), field.description):
        schema["description"] = description
    # Any other default may be a sentinel, or an object that the model has no business seeing.
    if isinstance(field.default, str | int | float | Enum):
        schema["default"] = as_json(field.default)


def _plain_object(fields: list[Field], extras: Any | None) -> Schema:
    if any(map(has_pydantic_default, fields)):
        raise _NotPlain
    schema: Schema = {"type": "object", "properties": {field.name: _plain(field.hint) for field in fields}}
    if required := [field.name for field in fields if field.default is REQUIRED]:
        schema["required"] = required
    schema["additionalProperties"] = False if extras is None else _plain(extras) or True
    return schema


def _plain(hint: Any) -> Schema:
    origin, inner = get_origin(hint) or hint, get_args(hint)
    if hint is Any or hint is object:
        return {}
    if isinstance(hint, type) and hint in _JSON_TYPES:
        return {"type": _JSON_TYPES[hint]}
    if origin is list:
        return {"type": "array", "items": _plain(inner[0]) if inner else {}}
    if origin is dict and (not inner or inner[0] is str):
        return {"type": "object", "additionalProperties": (inner and _plain(inner[1])) or True}
    if origin is Union:
        return {"anyOf": [_plain(each) for each in inner]}
    if origin is Literal and len(kinds := set(map(type, inner))) == 1:
        return {**_plain(kinds.pop()), "enum": list(inner)}
    if origin is Annotated and all(isinstance(note, str) for note in inner[1:]):
        return {**_plain(inner[0]), "description": inner[1]}
    raise _NotPlain
