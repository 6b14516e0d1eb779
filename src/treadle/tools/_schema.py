"""What a tool takes: its JSON Schema, and the way from a model's arguments to its function's."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
lazy import jsonschema_rs

from treadle.core._errors import ConfigError
from treadle.core._exchange import Declaration
from treadle.tools._conform import TYPES, Conformer, Misfit, Schema, unquoted
from treadle.wire._schemas import HOLD_LIST, HOLD_NAMED, map_subschemas

Finish = Callable[[dict[str, Any]], dict[str, Any]]
"""What follows the common check: further rules, and the building of objects. Raises `Misfit`."""

_SCHEMA_KEYS = (
    *("parameters", "input_schema", "inputSchema"),
    *("parametersJsonSchema", "parameters_json_schema"),
)
# Gemini's dialect writes these counts as strings, and its SDK writes all keywords in snake case.
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Items", "Length", "Properties")}
_CAMEL_CASE = {f"{name[:3]}_{name[3:].lower()}": name for name in _COUNTS} | {
    "any_of": "anyOf",
    "additional_properties": "additionalProperties",
}
_SHAPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(HOLD_NAMED, dict),
    **dict.fromkeys((*HOLD_LIST, "required", "enum"), list),
    "items": (dict, list, bool),
    "type": (str, list),
    "$ref": str,
}


class Parameters:
    """A schema and its checks, compiled on first use. Holds no function, so it can be cached by function."""

    def __init__(self, schema: Schema, *, typed: bool, finish: Finish | None = None) -> None:
        self.schema = schema
        self._typed = typed
        self._finish = finish
        self._conformer: Conformer | None = None
        self._declaration: Declaration | None = None

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A checked copy of the arguments. Raises `Misfit`."""
        if self._conformer is None:
            conformer = Conformer(self.schema, typed=self._typed, floats=self._typed and not self._finish)
            if not (self._typed or conformer.complete):
                self._finish = _full_validator(self.schema)
            self._conformer = conformer
        fitted: dict[str, Any] = self._conformer.check(arguments, True)
        return fitted if self._finish is None else self._finish(fitted)

    def declare(self, name: str, description: str) -> Declaration:
        """The same object for the same words, so that a model reuses its encoded bytes across agents."""
        known = self._declaration
        if known is None or known.name != name or known.description != description:
            known = self._declaration = Declaration(name, description, self.schema)
        return known


def _full_validator(schema: Schema) -> Finish:
    options: dict[str, Any] = {"validate_formats": False, "offline": True, "mask": "the value"}
    try:
        validator = jsonschema_rs.validator_for(schema, **options)
    except ValueError:  # OpenAPI's schemas follow draft 4 without saying so
        validator = jsonschema_rs.Draft4Validator(schema, **options)

    def finish(arguments: dict[str, Any]) -> dict[str, Any]:
        if validator.is_valid(arguments):
            return arguments
        errors = validator.iter_errors(arguments)
        raise Misfit((error.instance_path, f"is invalid: {error.message}") for error in errors)

    return finish


class Declared(NamedTuple):
    name: str
    description: str
    parameters: Parameters


def read_declaration(declaration: Any) -> Declared:
    """Read a declaration in the form of OpenAI, Anthropic, Gemini or MCP, as a dict or an SDK's object."""
    if hasattr(declaration, "model_dump"):
        declaration = declaration.model_dump(mode="json", by_alias=True, exclude_none=True)
    if isinstance(declaration, Mapping):
        declaration = declaration.get("function", declaration)
    if not isinstance(declaration, Mapping) or not isinstance(name := declaration.get("name"), str):
        raise ConfigError(
            "A tool's declaration is a dict with its `name`, `description` and `parameters`, "
            f"not {declaration!r:.200}."
        )
    found = (declaration[key] for key in _SCHEMA_KEYS if declaration.get(key) is not None)
    try:
        # Through JSON: a copy of our own, and proof that it can be sent.
        schema = msgspec.json.decode(msgspec.json.encode(next(found, {"properties": {}})), type=dict)
        schema = _standard(schema)
        if schema.setdefault("type", "object") != "object":
            raise ValueError(f"its type is {schema['type']!r}, but arguments are an 'object'")
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"The schema of tool {name!r} is no usable JSON Schema: {error}.") from None
    return Declared(name, declaration.get("description") or "", Parameters(schema, typed=False))


def _standard(schema: Schema) -> Schema:
    """The schema in JSON Schema's own spelling, where it came in OpenAPI's or Gemini's."""
    schema = {
        _CAMEL_CASE.get(key, key): value
        for key, value in schema.items()
        if value is not None or key in ("default", "const")  # an SDK writes null for what is unset
    }
    for key, value in schema.items():
        if not isinstance(value, _SHAPES.get(key, object)):
            raise ValueError(f"`{key}` can't be {value!r:.80}")
        if key == "properties" and not all(isinstance(each, dict | bool) for each in schema[key].values()):
            raise ValueError("each of `properties` needs a schema, such as {'type': 'string'}")
        if key in _COUNTS:
            schema[key] = int(schema[key])
    if not schema.get("$ref", "#").startswith("#"):
        raise ValueError(f"{schema['$ref']!r} is never fetched, so put that schema under `$defs`")
    nullable = schema.pop("nullable", False)
    if "type" in schema:
        given = schema["type"]
        kinds = [str(kind).lower() for kind in (given if isinstance(given, list) else [given])]
        if not kinds or not set(kinds) <= set(TYPES):
            raise ValueError(f"the type {given!r} is none of {', '.join(TYPES)}")
        kinds += ["null"] if nullable and "null" not in kinds else []
        schema["type"] = kinds if isinstance(given, list) or len(kinds) > 1 else kinds[0]
    if "enum" in schema:
        _place_choices(schema, nullable)
    return map_subschemas(schema, _standard)


def _place_choices(schema: Schema, nullable: bool) -> None:
    """Mend the common ways of writing an `enum` that no value of the stated type could meet."""
    kinds, choices, items = schema.get("type", ()), schema["enum"], schema.get("items", {})
    kinds = {kinds} if isinstance(kinds, str) else set(kinds) - {"null"}
    if kinds == {"array"} and isinstance(items, dict) and not any(isinstance(each, list) for each in choices):
        schema["items"] = {"enum": schema.pop("enum"), **items}
        return
    if kinds and kinds <= {"integer", "number"}:  # Gemini takes only strings there
        choices[:] = map(unquoted, choices)
    if schema.get("type") == "boolean" and all(isinstance(each, str) for each in choices):
        schema["type"] = "string"
    if nullable and None not in choices:
        choices.append(None)
