"""Tools as the Python functions that a model's program sees."""

import builtins
import keyword
import re
import textwrap
from typing import Any

from treadle.tools._hints import REQUIRED, Field, parameters_from
from treadle.tools._toolbox import AnyTool

_PYTHON_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}


def function_name(name: str) -> str:
    """A name that a program can call. In the sandbox, a builtin would win over a tool of the same name."""
    form = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    return f"{form}_" if keyword.iskeyword(form) or form in vars(builtins) else form


def positional_names(tool: AnyTool) -> list[str]:
    """The parameters that Python can spell, with the required ones first."""
    required = tool.parameters.get("required", ())
    names = tool.parameters.get("properties", ())
    spellable = (name for name in names if name.isidentifier() and not keyword.iskeyword(name))
    return sorted(spellable, key=lambda name: name not in required)


def stub(name: str, tool: AnyTool) -> str:
    schema = tool.parameters
    properties, names = schema.get("properties", {}), positional_names(tool)
    parameters = [_parameter(each, schema) for each in names]
    if unspellable := {key: each for key, each in properties.items() if key not in names}:
        parameters.append("**" + _type({**schema, "properties": unspellable}, schema))
    elif schema.get("additionalProperties", "properties" not in schema):
        parameters.append("**kwargs")
    notes = [
        f"{key}: {each['description']}"
        for key, each in properties.items()
        if isinstance(each, dict) and "description" in each
    ]
    words = "\n".join([tool.description, *notes]).strip()
    body = textwrap.indent(f'"""{words}"""' if words else "...", "    ")
    return f"def {name}({', '.join(parameters)}){_returns(tool)}:\n{body}"


def _parameter(name: str, schema: dict[str, Any]) -> str:
    own = schema["properties"][name]
    text = f"{name}: {_type(own, schema)}"
    if name in schema.get("required", ()):
        return text
    return f"{text} = {own['default']!r}" if isinstance(own, dict) and "default" in own else f"{text} = ..."


def _returns(tool: AnyTool) -> str:
    try:
        schema = parameters_from([Field("value", tool.return_hint(), REQUIRED, "")], None).schema
    except Exception:  # a result needs no schema, so any hint is allowed there
        return ""
    text = _type(schema["properties"]["value"], schema)
    return "" if text == "Any" else f" -> {text}"


def _type(schema: Any, root: dict[str, Any], within: tuple[str, ...] = ()) -> str:
    """An object is shown as the dict that stands for it, such as `{'x': int, 'y'?: int}`."""
    if not isinstance(schema, dict):
        return "Any"
    if reference := schema.get("$ref"):
        if reference in within or len(within) > 3:
            return "dict"
        definitions = root.get("$defs") or root.get("definitions") or {}
        return _type(definitions.get(reference.rpartition("/")[2]), root, (*within, reference))
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return f"Literal{choices!r}"
    kind = schema.get("type")
    branches = [{**schema, "type": each} for each in kind] if isinstance(kind, list) else None
    if branches := branches or schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(dict.fromkeys(_type(each, root, within) for each in branches))
    if kind == "array":
        return f"list[{_type(schema.get('items'), root, within)}]".removesuffix("[Any]")
    if properties := schema.get("properties"):
        required = schema.get("required", ())
        fields = (
            f"{key!r}{'' if key in required else '?'}: {_type(each, root, within)}"
            for key, each in properties.items()
        )
        return "{" + ", ".join(fields) + "}"
    if kind == "object":
        return f"dict[str, {_type(schema.get('additionalProperties'), root, within)}]".removesuffix(
            "[str, Any]"
        )
    return _PYTHON_TYPES.get(str(kind), "Any")
