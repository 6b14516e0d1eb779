"""Tools from raw declarations, and the names that tools get on the wire."""

import functools
import json
import random

import jsonschema_rs
import pytest
from support.calling import attempt
from support.server import Server, call

from treadle import Agent, ConfigError, Context, Tool, tool
from treadle.testing import ScriptedModel
from treadle.tools._outcome import ToolError

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1}},
    "required": ["city"],
}
GEMINI = {
    "type": "OBJECT",
    "properties": {
        "city": {"type": "STRING", "minLength": "1"},
        "days": {"type": "INTEGER", "nullable": True},
    },
}


def echo(**arguments):
    return arguments


def raw(schema):
    return Tool.from_schema({"name": "f", "parameters": schema}, echo)


def one(schema, **more):
    return raw({"type": "object", "properties": {"v": schema}, **more})


@pytest.mark.parametrize(
    "declaration",
    [
        {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
        {"type": "function", "name": "weather", "parameters": SCHEMA},
        {"name": "weather", "input_schema": SCHEMA},
        {"name": "weather", "inputSchema": SCHEMA},
        {"name": "weather", "parametersJsonSchema": SCHEMA},
        {"name": "weather", "parameters": GEMINI},
    ],
)
def test_each_vendors_declaration_is_read(declaration):
    weather = Tool.from_schema(declaration, echo)
    assert attempt(weather, "weather", city="Oslo", days="2").result == '{"city":"Oslo","days":2}'
    assert "`days`" in attempt(weather, "weather", city="Oslo", days=True).result


def test_an_sdk_object_is_a_declaration():
    from google.genai import types

    group = types.Tool(function_declarations=[types.FunctionDeclaration(name="weather", parameters=GEMINI)])
    tools = Tool.routed([group], lambda name, arguments: [name, arguments])
    assert attempt(tools, "weather", days=None).result == '["weather",{"days":null}]'


@pytest.mark.parametrize(
    ("f", "arguments", "culprit"),
    [
        (raw(SCHEMA), {"city": "Oslo", "dais": 2}, "dais"),
        (raw(SCHEMA), {"city": "Oslo", "days": "0"}, "days"),
        (raw(SCHEMA), {}, "city"),
        (raw(None), {"any": 1}, "any"),
        (raw({"$ref": "#/$defs/A", "$defs": {"A": SCHEMA}}), {"city": "Oslo", "dais": 2}, "dais"),
        (raw({"allOf": [SCHEMA]}), {"city": "Oslo", "dais": 2}, "dais"),
        (one({**SCHEMA, "additionalProperties": False}), {"v": {"city": "Oslo", "x": 1}}, "v.x"),
        (one({"type": "array", "items": {"type": "string", "pattern": "^a"}}), {"v": ["a", "b"]}, "v[1]"),
        (one({"type": ["integer", "null"]}), {"v": 1.5}, "v"),
        (one({"type": "array", "enum": ["a", "b"]}), {"v": ["c"]}, "v[0]"),
        (one({"type": "number", "minimum": 0, "exclusiveMinimum": True, "enum": None}), {"v": 0}, "v"),
    ],
)
def test_what_does_not_fit_a_raw_schema_is_refused_by_name(f, arguments, culprit):
    record = attempt(f, "f", **arguments)
    assert record.outcome == "error" and f"`{culprit}`" in record.result


@pytest.mark.parametrize(
    ("f", "arguments", "expected"),
    [
        (raw({"type": "object"}), {"any": "1"}, {"any": "1"}),
        (raw({**SCHEMA, "additionalProperties": True}), {"city": "a", "x": 1}, {"city": "a", "x": 1}),
        (raw({"properties": {}, "patternProperties": {"^n": {"type": "integer"}}}), {"n1": 1}, {"n1": 1}),
        (raw({"properties": {}, "anyOf": [SCHEMA]}), {"city": "a", "days": "2"}, {"city": "a", "days": 2}),
        (one({"type": "array", "enum": ["a", "b"]}), {"v": ["b"]}, {"v": ["b"]}),
        (one({"type": "INTEGER", "enum": ["101", "201"]}), {"v": 201}, {"v": 201}),
        (one({"type": "boolean", "enum": ["True", "either"]}), {"v": "either"}, {"v": "either"}),
        (one(SCHEMA), {"v": {"city": "a", "x": 1}}, {"v": {"city": "a", "x": 1}}),
        (one({"$ref": "#/definitions/N"}, definitions={"N": {"type": "number"}}), {"v": "2"}, {"v": 2}),
    ],
)
def test_what_a_raw_schema_allows_gets_through(f, arguments, expected):
    assert json.loads(attempt(f, "f", **arguments).result) == expected


def random_schema(rng, depth=3):
    def inner():
        return random_schema(rng, depth - 1)

    leaves = [
        {"type": kind} for kind in ("string", "integer", "number", "boolean", "null", ["string", "null"])
    ]
    if depth == 0 or rng.random() < 0.3:
        return rng.choice([*leaves, {}, {"enum": [1, "a", None]}, {"const": "a"}, {"const": True}])
    return rng.choice(
        [
            {"type": "array", "items": inner()},
            {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]},
            {"properties": {"a": inner()}, "required": rng.choice([[], ["a"], ["b"]])},
            {"type": "object", "properties": {"a": inner()}, "additionalProperties": inner()},
        ]
    )


def random_value(rng, depth=2):
    if depth == 0 or rng.random() < 0.5:
        return rng.choice([0, 1, 1.0, 1.5, True, False, None, "a", "1", "true"])
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return rng.choice([items, dict(zip("ab", items, strict=False))])


def test_a_valid_value_passes_unchanged_and_whatever_passes_is_valid():
    rng = random.Random(1)
    for _ in range(400):
        f = one(random_schema(rng))
        judge = jsonschema_rs.validator_for(f.parameters)
        for _ in range(20):
            arguments = {"v": random_value(rng)}
            try:
                passed = f.validate(arguments)
            except ToolError:
                assert not judge.is_valid(arguments), (f.parameters, arguments)
            else:
                assert judge.is_valid(passed), (f.parameters, arguments)
                assert passed == arguments or not judge.is_valid(arguments), (f.parameters, arguments)


@pytest.mark.parametrize(
    "schema",
    [
        "{}",
        {"type": "array"},
        {"properties": ["a"]},
        {"properties": {"a": "string"}},
        {"properties": {"a": {"type": "str"}}},
        {"properties": {"a": {"$ref": "other.json"}}},
    ],
)
def test_an_unusable_schema_is_an_error_at_definition(schema):
    with pytest.raises(ConfigError, match="schema of tool 'f'"):
        raw(schema)


@pytest.mark.parametrize("function", [None, "weather"])
def test_a_declaration_with_no_function_is_an_error_at_definition(function):
    with pytest.raises(ConfigError, match="A tool is made from a function"):
        Tool.from_schema({"name": "f", "parameters": SCHEMA}, function)


def test_a_declared_function_keeps_its_context_and_what_is_bound():
    def weather(city, days, context: Context):
        return [city, days, bool(context.call_id)]

    f = Tool.from_schema({"name": "f", "parameters": SCHEMA}, functools.partial(weather, city="Oslo"))
    assert attempt(f, "f", days=1).result == '["Oslo",1,true]'
    assert "`city`" in attempt(f, "f", days=1, city="Rome").result


def test_an_optional_property_can_be_left_out_and_is_not_sent_as_strict():
    with Server([call("f", city="Oslo"), "Done."]) as server:
        result = Agent(server.model(), tools=[raw(SCHEMA)]).run_sync("Go.")
    assert result.calls[0].result == '{"city":"Oslo"}'
    assert not server.requests[0].body["tools"][0]["function"].get("strict")


def test_names_that_vendors_refuse_get_distinct_legal_ones_that_reach_their_own_tools():
    names = ["docs.find", "docs_find", "docs/find", "web.get", "3d", "天气", "新闻", "a" * 70, "a" * 71]

    async def router(name, arguments):
        return name

    def wire_names(names):
        tools = Tool.routed([{"name": name} for name in names], router)
        with Server([lambda seen: [call(name) for name in seen.tools], "Done."]) as server:
            result = Agent(server.model(), tools=tools).run_sync("Go.")
        assert [each.result for each in result.calls] == names
        return dict(zip(names, server.requests[0].tools, strict=True))

    wire = wire_names(names)
    assert (wire["docs_find"], wire["web.get"]) == ("docs_find", "web_get")
    assert wire == wire_names(names[::-1])


def test_two_tools_with_one_name_are_an_error_but_one_given_twice_is_not():
    assert attempt([echo, echo], "echo").outcome == "ok"
    for other in (tool(lambda: 1, name="echo"), tool(echo, effect="destructive")):
        with pytest.raises(ConfigError, match="Two tools are named 'echo'"):
            Agent(ScriptedModel([]), tools=[echo, other])


def test_an_unknown_tool_gets_a_short_list_of_real_ones_with_the_likeliest_first():
    tools = Tool.routed([{"name": f"tool_{n}"} for n in range(100)] + [{"name": "get_weather"}], print)
    record = attempt(tools, "get_wether")
    assert record.outcome == "error" and "are: get_weather, tool_0" in record.result
    assert len(record.result) < 600
