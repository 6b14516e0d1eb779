"""Tool schemas, in a form that vendors accept. Arguments are still validated against the original."""

from __future__ import annotations

from typing import Any

from treadle.wire._json import Json, encode

_COMBINERS = ("allOf", "anyOf", "oneOf")
_REFUSED_AT_ROOT = (*_COMBINERS, "not", "enum", "const")
_HOLD_SCHEMAS = {*_COMBINERS, "items", "prefixItems", "additionalProperties", "not", "if", "then", "else"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


def portable_schema(schema: Json, *, gemini: bool = False) -> Json:
    """The schema with a plain object at its root, and `items` on every array."""
    root: Json = _adapted(_with_plain_root(schema), gemini)
    return root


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


def _adapted(schema: Any, gemini: bool) -> Any:
    if isinstance(schema, list):
        return [_adapted(item, gemini) for item in schema]
    if not isinstance(schema, dict):
        return schema
    adapted = {}
    for key, value in schema.items():
        if key in _HOLD_SCHEMAS:
            adapted[key] = _adapted(value, gemini)
        elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            adapted[key] = {name: _adapted(item, gemini) for name, item in value.items()}
        elif gemini and key == "const":
            adapted["enum"] = [value]
        elif not (gemini and key == "$schema"):
            adapted[key] = value
    if adapted.get("type") == "array":
        adapted.setdefault("items", {})
    return adapted
