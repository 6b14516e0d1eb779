"""Tool schemas, in a form that vendors accept. Arguments are still validated against the original."""

from collections.abc import Callable
from typing import Any

from treadle.wire._json import Json, encode

_COMBINERS = ("allOf", "anyOf", "oneOf")
_REFUSED_AT_ROOT = (*_COMBINERS, "not", "enum", "const")
_HOLD_ONE = (
    *("items", "additionalItems", "contains", "additionalProperties", "unevaluatedProperties"),
    *("propertyNames", "not", "if", "then", "else"),
)
HOLD_LIST = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
HOLD_NAMED = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def map_subschemas(schema: Json, change: Callable[[Json], Json]) -> Json:
    """A copy with `change` applied to each schema directly inside, but not to data such as a default."""

    def visit(child: Any) -> Any:
        return change(child) if isinstance(child, dict) else child

    changed = dict(schema)
    for key, value in schema.items():
        if key in HOLD_NAMED and isinstance(value, dict):
            changed[key] = {name: visit(child) for name, child in value.items()}
        elif key in HOLD_LIST and isinstance(value, list):
            changed[key] = [visit(child) for child in value]
        elif key in _HOLD_ONE:
            changed[key] = visit(value)
    return changed


def portable_schema(schema: Json, *, gemini: bool = False) -> Json:
    """The schema in the 2020 draft's spelling, with a plain object at its root and `items` on every array."""
    return _adapted(_with_plain_root(schema), gemini)


def _with_plain_root(schema: Json) -> Json:
    root = {**_resolved(schema, schema), "type": "object"}
    properties = dict(root.get("properties") or {})
    rules = {key: root.pop(key) for key in _REFUSED_AT_ROOT if key in root}
    offered: dict[str, list[Any]] = {}
    for combiner in _COMBINERS:
        for branch in rules.get(combiner, ()):
            branch = _resolved(branch, schema) if isinstance(branch, dict) else {}
            for name, value in branch.get("properties", {}).items():
                if value not in offered.setdefault(name, []):
                    offered[name].append(value)
            if combiner == "allOf" and branch.get("required"):
                root["required"] = list(dict.fromkeys([*root.get("required", ()), *branch["required"]]))
    for name, forms in offered.items():
        properties.setdefault(name, forms[0] if len(forms) == 1 else {"anyOf": forms})
    if rules:  # what can't stand as schema is still told to the model
        note = f"The arguments must also satisfy: {encode(rules).decode()}"
        root["description"] = f"{root.get('description', '')} {note}".strip()
    return {**root, "properties": properties}


def _resolved(schema: Json, root: Json) -> Json:
    """The schema, with the definition that it refers to written out."""
    section, _, name = str(schema.get("$ref", "")).removeprefix("#/").partition("/")
    target = root.get(section, {}).get(name) if section in ("$defs", "definitions") else None
    if not isinstance(target, dict):
        return schema
    return {**target, **{key: value for key, value in schema.items() if key != "$ref"}}


def _adapted(schema: Json, gemini: bool) -> Json:
    schema = map_subschemas(schema, lambda inner: _adapted(inner, gemini))
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.pop("additionalItems", {})
    if "array" in schema.get("type", ()):  # alone, or in a list of types
        schema.setdefault("items", {})
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    if gemini:
        schema.pop("$schema", None)
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
    return schema
