"""The check that all arguments pass, compiled from their JSON Schema.

It settles types, names and choices, and is the only place where a value is converted: that happens only
if the value has one meaning. What else a schema or a hint demands is left to jsonschema-rs or pydantic.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from treadle.tools._outcome import render

Schema = dict[str, Any]
Check = Callable[[Any, bool], Any]
"""From a value, and whether it may be converted, to a copy that fits. Raises `Misfit`."""

_MAX_LISTED = 30
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,400})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_SETTLED = frozenset(
    {"type", "enum", "const", "properties", "required", "additionalProperties", "items"}
    | {"description", "title", "default", "examples", "format", "$schema"}
)


class Misfit(Exception):
    """Each problem is a path into the value, and what is wrong there. `expected` is set for a wrong kind."""

    def __init__(self, problems: Iterable[tuple[Sequence[str | int], str]], expected: str = "") -> None:
        self.problems = list(problems)
        self.expected = expected

    def under(self, key: str | int) -> list[tuple[Sequence[str | int], str]]:
        return [((key, *path), problem) for path, problem in self.problems]

    def __str__(self) -> str:
        lines = [f"{_spell(path)} {shorten(problem, 1000)}" for path, problem in self.problems[:10]]
        return "; ".join(lines) + ("; and more" if len(self.problems) > 10 else "")


def _spell(path: Sequence[str | int]) -> str:
    dotted = "".join(f"[{key}]" if isinstance(key, int) else f".{shorten(key)}" for key in path)
    return f"`{dotted.removeprefix('.')}`" if path else "the set of arguments"


def shorten(text: str, length: int = 80) -> str:
    return text if len(text) <= length else text[:length] + "…"


def listing(names: Sequence[str]) -> str:
    more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")


def _show(value: Any) -> str:
    return shorten(render([value]).text[1:-1])


def _wrong(expected: str, value: Any) -> Misfit:
    return Misfit([((), f"must be {expected}, not {_show(value)}")], expected)


def _anything(value: Any, convert: bool) -> Any:
    if isinstance(value, dict):
        return {key: _anything(item, convert) for key, item in value.items()}
    return [_anything(item, convert) for item in value] if isinstance(value, list) else value


def _nothing(value: Any, convert: bool) -> Any:
    raise Misfit([((), "is not allowed")])


def _null(value: Any, convert: bool) -> None:
    if value is not None:
        raise _wrong("null", value)


def _string(value: Any, convert: bool) -> str:
    if isinstance(value, str):
        return value
    raise _wrong("a string", value)


def _date(value: Any, convert: bool) -> str:
    if isinstance(value, str) and not _NUMBER.fullmatch(value):  # pydantic would read "20250131" as seconds
        return value
    raise _wrong("a string in ISO 8601 form, such as 2025-01-31", value)


def _boolean(value: Any, convert: bool) -> bool:
    if isinstance(value, bool):
        return value
    if convert and value in ("true", "false", "True", "False"):
        return value in ("true", "True")
    raise _wrong("true or false", value)


def unquoted(value: Any) -> Any:
    """The number that a string spells as JSON would. Any other value is returned as it is."""
    if isinstance(value, str) and (match := _NUMBER.fullmatch(value)):
        return float(value) if match.lastindex else int(value)
    return value


def _integer(value: Any, convert: bool) -> int:
    if type(value) is int:
        return value
    number = unquoted(value) if convert else None
    if type(number) is int:
        return number
    if type(number) is float and number.is_integer() and abs(number) < 2**53:  # beyond, digits were lost
        return int(number)
    raise _wrong("an integer", value)


def _number(value: Any, convert: bool) -> float:
    number = unquoted(value) if convert else value
    if type(number) is int or (type(number) is float and math.isfinite(number)):
        return number
    raise _wrong("a number", value)


def _float(value: Any, convert: bool) -> float:
    number = _number(value, convert)
    if type(number) is int and not (convert and number.bit_length() < 1024):
        raise _wrong("a number", value)
    return float(number)


_SCALARS: dict[str, Check] = {
    "null": _null,
    "string": _string,
    "boolean": _boolean,
    "integer": _integer,
    "number": _number,
}
TYPES = (*_SCALARS, "array", "object")


def _choice(choices: list[Any]) -> Check:
    expected = ("one of " if len(choices) > 1 else "") + listing([_show(choice) for choice in choices])

    def check(value: Any, convert: bool) -> Any:
        for reading in (value, unquoted(value)) if convert else (value,):
            for choice in choices:
                if choice == reading and isinstance(choice, bool) == isinstance(reading, bool):
                    return _anything(choice, convert)
        raise _wrong(expected, value)

    return check


def _all_of(checks: list[Check]) -> Check:
    def check(value: Any, convert: bool) -> Any:
        for each in checks:
            value = each(value, convert)
        return value

    return checks[0] if len(checks) == 1 else check


def _any_of(checks: list[Check]) -> Check:
    def check(value: Any, convert: bool) -> Any:
        # What fits one branch as it stands is never converted for another.
        for converting in (False, True) if convert else (False,):
            misfits = []
            for each in checks:
                try:
                    return each(value, converting)
                except Misfit as misfit:
                    misfits.append(misfit)
        if near := [misfit for misfit in misfits if not misfit.expected]:
            raise min(near, key=lambda misfit: (-len(misfit.problems[0][0]), len(misfit.problems)))
        raise _wrong(" or ".join(dict.fromkeys(misfit.expected for misfit in misfits)), value)

    return checks[0] if len(checks) == 1 else check


class Conformer:
    """`check` is the compiled schema, and `complete` says that it leaves no keyword unchecked.

    A `typed` schema came from hints, and its objects take only the names that they list unless they say
    otherwise. In a raw schema only the outermost object is closed in that way. `floats` turns each `number`
    into a float, where nothing comes after this check to build the hinted type.
    """

    def __init__(self, schema: Schema, *, typed: bool, floats: bool) -> None:
        self._root = schema
        self._typed = typed
        self._floats = floats
        self._targets: dict[str, Check] = {}
        self.complete = True
        self.check = self._compile(schema if typed else self._closed(schema))

    def _closed(self, root: Schema) -> Schema:
        parts, names = [root], dict[str, Any]()
        for part in parts:  # grows: a name may be declared by any schema that applies to the same object
            if part.get("additionalProperties") not in (None, False) or "patternProperties" in part:
                return root
            if part.get("unevaluatedProperties", False) is not False:
                return root
            names |= dict.fromkeys([*part.get("properties", ()), *part.get("required", ())], True)
            linked = [part.get(key) for key in ("if", "then", "else")]
            linked += [self._resolve(part["$ref"])] if "$ref" in part else []
            linked += [each for key in ("allOf", "anyOf", "oneOf") for each in part.get(key, ())]
            linked += [
                each for key in ("dependentSchemas", "dependencies") for each in part.get(key, {}).values()
            ]
            parts += [each for each in linked if isinstance(each, dict) and each not in parts]
        if "additionalProperties" in root or not any("properties" in part for part in parts):
            return root
        return {**root, "properties": names | root.get("properties", {}), "additionalProperties": False}

    def _resolve(self, reference: str) -> Any:
        """What a plain pointer names. Any other reference is left to the full validator."""
        target: Any = self._root
        start, *keys = reference.split("/")
        for key in keys:
            target = (
                target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            )
        return target if start == "#" else None

    def _compile(self, schema: Any) -> Check:
        if not isinstance(schema, dict):
            self.complete &= isinstance(schema, bool)
            return _nothing if schema is False else _anything
        self.complete &= schema.keys() <= _SETTLED
        checks = [self._compile(each) for each in schema.get("allOf", ())]
        if "$ref" in schema:
            checks.append(self._reference(schema["$ref"]))
        for key in ("anyOf", "oneOf"):
            if schema.get(key):
                checks.append(_any_of([self._compile(each) for each in schema[key]]))
        if kinds := schema.get("type"):
            kinds = [kinds] if isinstance(kinds, str) else kinds
            checks.append(_any_of([self._of_type(kind, schema) for kind in kinds]))
        elif schema.keys() & {"properties", "required", "additionalProperties", "items", "prefixItems"}:
            checks.append(self._of_any_type(schema))
        if "const" in schema:
            checks.append(_choice([schema["const"]]))
        if "enum" in schema:
            checks.append(_choice(schema["enum"]))
        return _all_of(checks) if checks else _anything

    def _reference(self, reference: str) -> Check:
        targets = self._targets
        if reference not in targets:
            targets[reference] = _anything  # stands in while a recursive schema is compiled
            targets[reference] = self._compile(self._resolve(reference))
        return lambda value, convert: targets[reference](value, convert)

    def _of_type(self, kind: str, schema: Schema) -> Check:
        if kind == "object":
            return self._object(schema)
        if kind == "array":
            return self._array(schema)
        if self._floats and kind == "number":
            return _float
        if self._typed and schema.get("format") in ("date", "date-time"):
            return _date
        return _SCALARS[kind]

    def _of_any_type(self, schema: Schema) -> Check:
        checks: dict[type, Check] = {dict: self._object(schema), list: self._array(schema)}
        return lambda value, convert: checks.get(type(value), _anything)(value, convert)

    def _array(self, schema: Schema) -> Check:
        first, rest = schema.get("prefixItems", ()), schema.get("items", True)
        if isinstance(rest, list):  # a tuple, before the 2020 draft
            first, rest = rest, schema.get("additionalItems", True)
        leading, other = [self._compile(each) for each in first], self._compile(rest)

        def check(value: Any, convert: bool) -> list[Any]:
            if not isinstance(value, list | tuple):
                raise _wrong("an array", value)
            items: list[Any] = []
            try:
                for each, item in zip(leading, value, strict=False):
                    items.append(each(item, convert))
                for item in value[len(leading) :]:
                    items.append(other(item, convert))
            except Misfit as misfit:
                raise Misfit(misfit.under(len(items))) from None
            return items

        return check

    def _object(self, schema: Schema) -> Check:
        properties = schema.get("properties", {})
        checks = {name: self._compile(each) for name, each in properties.items()}
        required = schema.get("required", ())
        needed = frozenset(required)
        tags = [name for name, each in properties.items() if isinstance(each, dict) and "const" in each]
        other = self._other_names(schema)

        def check(value: Any, convert: bool) -> dict[str, Any]:
            if not isinstance(value, dict):
                raise _wrong("an object", value)
            for tag in tags:  # first, or a tree of tagged unions would take exponential time
                if isinstance(value.get(tag), str) and value[tag] != str(properties[tag]["const"]):
                    raise _wrong(f"an object whose {tag} is {_show(properties[tag]['const'])}", value)
            fitted, problems = {}, []
            for name, item in value.items():
                try:
                    fitted[name] = checks.get(name, other)(item, convert)
                except Misfit as misfit:
                    problems += misfit.under(name)
            if problems or not value.keys() >= needed:
                raise Misfit(problems + [((name,), "is missing") for name in required if name not in value])
            return fitted

        return check

    def _other_names(self, schema: Schema) -> Check:
        if patterns := schema.get("patternProperties"):
            rules = [*patterns.values(), schema.get("additionalProperties", not self._typed)]
            return _any_of([self._compile(rule) for rule in rules])
        rule = schema.get("additionalProperties", not (self._typed and "properties" in schema))
        if rule is not False:
            return self._compile(rule)
        names = listing(list(schema.get("properties", ())))
        problem = f"is unknown (the names here are: {names})" if names else "is unknown (none is taken here)"

        def refuse(value: Any, convert: bool) -> Any:
            raise Misfit([((), problem)])

        return refuse
