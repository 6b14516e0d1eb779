"""Functions become tools by their signatures. Every hint here is a string, because of the first import."""

from __future__ import annotations

import asyncio
import copy
import functools
import gc
import subprocess
import sys
import typing
import weakref
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator
from support.calling import attempt

from treadle import Agent, ConfigError, Context, tool
from treadle.testing import ScriptedModel, call

if typing.TYPE_CHECKING:
    from sqlite3 import Connection


@dataclass
class Point:
    x: int
    y: int


@dataclass
class Job:
    db: Connection


class Address(BaseModel):
    city: str
    floor: int = 0

    @field_validator("city")
    @classmethod
    def known(cls, city):
        return {"Oslo": "Oslo"}[city]


class Order(BaseModel):
    title: str
    address: Address


class Open(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)
    day: date


class Tree(typing.TypedDict):
    value: int
    children: list[Tree]


class Colour(Enum):
    RED = "red"


class Sum(BaseModel):
    kind: Literal["sum"]
    of: Sum | Negation | int


class Negation(BaseModel):
    kind: Literal["negation"]
    of: Sum | Negation | int


class Shop:
    def __init__(self, name):
        self.name = name

    @tool(effect="read")
    def stock(self, sku: str) -> str:
        return f"{self.name} has {sku}"

    def price(self, sku: str) -> str:
        return f"{self.name} prices {sku}"


def taking(hint):
    received = []

    def take(value):
        received.append(value)

    take.__annotations__ = {"value": hint}
    return take, received


@pytest.mark.parametrize(
    ("hint", "sent", "expected"),
    [
        (int, "5", 5),
        (int, 5.0, 5),
        (float, 2, 2.0),
        (float, "-2.5e1", -25.0),
        (bool, "false", False),
        (int | str, "5", "5"),
        (float | int, 5, 5),
        (int | None, "5", 5),
        (Literal[1, 2], "2", 2),
        (dict[str, list[int]], {"a": ["1"]}, {"a": [1]}),
        (dict[int, str], {"1": "a"}, {1: "a"}),
        (tuple[int, str], ["1", "2"], (1, "2")),
        (set[int], [1], {1}),
        (Decimal, 10**17 + 1, Decimal(10**17 + 1)),
        (Colour, "red", Colour.RED),
        (date, "2025-01-31", date(2025, 1, 31)),
        (list[Point], [{"x": "1", "y": 2}], [Point(1, 2)]),
        (Open, {"day": "2025-01-31", "more": 1}, Open(day=date(2025, 1, 31), more=1)),
        (Order, {"title": "a", "address": {"city": "Oslo"}}, Order(title="a", address=Address(city="Oslo"))),
        (Tree, {"value": "1", "children": []}, {"value": 1, "children": []}),
    ],
)
def test_a_value_with_one_meaning_arrives_as_the_hinted_type(hint, sent, expected):
    take, received = taking(hint)
    assert attempt(take, "take", value=sent).outcome == "ok"
    assert repr(received) == repr([expected])


@pytest.mark.parametrize(
    ("hint", "sent", "culprit"),
    [
        *[(int, sent, "value") for sent in (True, 1.5, "1.5", "", "1_000", "five", None, [5], 1e30)],
        *[(float, sent, "value") for sent in (False, "nan", "1e999", 10**400)],
        *[(bool, sent, "value") for sent in (1, 0, "yes", "1")],
        (str, 5, "value"),
        (Literal[1, 2], True, "value"),
        (Colour, "blue", "value"),
        (date, "86400", "value"),
        (list[str], "abc", "value"),
        (list[int], [1, True], "value[1]"),
        (tuple[int, int], [1, 2, 3], "value"),
        (Annotated[int, Field(gt=0)], "0", "value"),
        (Point | None, {"x": 1, "y": True}, "value.y"),
        (Point, {"x": 1}, "value.y"),
        (Order, {"title": "a", "address": {"city": "Oslo", "flor": 2}}, "value.address.flor"),
        (Order, {"title": "a", "address": {"city": "Atlantis"}}, "value"),
        (Tree, {"value": 1, "children": [{"value": 1.5, "children": []}]}, "value.children[0].value"),
    ],
)
def test_any_other_value_is_refused_by_name(hint, sent, culprit):
    take, received = taking(hint)
    record = attempt(take, "take", value=sent)
    assert (record.outcome, received) == ("error", [])
    assert f"`{culprit}`" in record.result


def test_a_misspelt_argument_is_refused_and_the_real_names_are_given():
    def search(query: str, limit: int = 10):
        raise AssertionError

    result = attempt(search, "search", limt=3).result
    assert "`limt` is unknown" in result and "query, limit" in result and "`query` is missing" in result


def test_a_deep_tagged_union_is_checked_without_trying_every_path():
    value = "1"
    for _ in range(30):
        value = {"of": value, "kind": "negation"}
    take, _ = taking(Annotated[Sum | Negation, Field(discriminator="kind")])
    assert attempt(take, "take", value={"of": value, "kind": "sum", "stray": 1}).outcome == "error"


def test_a_tool_that_changes_its_arguments_leaves_the_record_alone():
    def wipe(typed: list[list[int]], free):
        typed[0].clear()
        free["a"].clear()

    arguments = {"typed": [[1]], "free": {"a": [2]}}
    assert attempt(wipe, "wipe", **copy.deepcopy(arguments)).arguments == arguments


def test_the_schema_shows_nested_fields_in_place():
    def ship(to: Point, order: Order): ...

    properties = tool(ship).parameters["properties"]
    assert properties["to"]["properties"] == {"x": {"type": "integer"}, "y": {"type": "integer"}}
    assert list(properties["order"]["properties"]) == ["title", "address"]


def test_a_class_defined_beside_the_function_is_resolved():
    @dataclass
    class Local:
        n: int

    @tool
    def use(local: Local):
        return isinstance(local, Local)

    assert attempt(use, "use", local={"n": 1}).result == "true"


def test_a_parameter_that_a_model_cannot_fill_is_an_error_at_definition():
    def unresolved(n: int, db: Connection): ...
    def opaque(n: int, shop: Shop): ...
    def starred(*words: str): ...
    def nested(n: int, job: Job): ...

    for function, name in (
        (unresolved, "'db'"),
        (opaque, "'shop'"),
        (starred, "words"),
        (nested, "'job'.*can't be resolved"),
    ):
        with pytest.raises(ConfigError, match=name):
            tool(function)


@pytest.mark.parametrize(
    "options", [{"effect": "readonly"}, {"timeout": 0}, {"timeout": "5"}, {"name": ""}, {"efect": "read"}]
)
def test_a_bad_option_is_an_error_at_definition(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        tool(**options)


@pytest.mark.parametrize(
    "docstring",
    [
        "Send it.\n\nArgs:\n    to: Who gets\n        it.\n\nCareful:\n    It costs money.",
        "Send it.\n\nParameters\n----------\nto : str\n    Who gets it.\n\nCareful\n-------\nIt costs money.",
        "Send it.\n\nIt costs money.\n\n:param to: Who gets it.",
    ],
)
def test_the_docstring_describes_the_tool_and_its_parameters(docstring):
    def send(to: str): ...

    send.__doc__ = docstring
    described = tool(send)
    assert described.parameters["properties"]["to"]["description"] == "Who gets it."
    assert described.description.startswith("Send it.") and described.description.endswith("It costs money.")
    assert "Who" not in described.description


def test_defaults_apply_in_each_way_of_writing_them():
    def page(start: int = 1, size: int = 2, /, after: str = None, *, tries: int = Field(3, gt=0)):  # noqa: RUF013
        return [start, size, after, tries]

    assert attempt(page, "page", size=5, after=None).result == "[1,5,null,3]"


def test_a_method_reaches_its_own_instance():
    north, south = Shop("north"), Shop("south")
    assert list(north.stock.parameters["properties"]) == ["sku"]
    assert attempt(north.stock, "stock", sku="a").result == north.stock("a") == "north has a"
    assert attempt(south.stock, "stock", sku="a").result == "south has a"
    assert attempt(south.price, "price", sku="a").result == "south prices a"
    with pytest.raises(ConfigError, match="instance"):
        Agent(ScriptedModel([]), tools=[Shop.stock])


def test_a_plain_function_may_have_a_parameter_named_cls():
    def book(cls: str):
        return cls

    assert attempt(book, "book", cls="economy").result == "economy"


@pytest.mark.parametrize("name", ["db", "tenant", "context"])
def test_what_is_bound_is_hidden_and_cannot_be_overridden(name):
    def rows(db: Connection, table: str, tenant: str, context: Context[Connection], **filters: str):
        return [db, table, tenant, filters, bool(context.call_id)]

    bound = tool(functools.partial(rows, "main", tenant="acme"))
    assert list(bound.parameters["properties"]) == ["table"]
    assert attempt(bound, "rows", table="t", city="x").result == '["main","t","acme",{"city":"x"},true]'
    refused = attempt(bound, "rows", table="t", **{name: "other"})
    assert refused.outcome == "error" and f"`{name}`" in refused.result


def test_a_copy_or_partial_of_a_tool_keeps_its_options():
    @tool(effect="destructive", name="erase", timeout=3)
    def delete(tenant: str, key: str): ...

    for derived in (tool(delete, description="Gone."), tool(functools.partial(delete, "acme"))):
        assert (derived.name, derived.effect, derived.timeout) == ("erase", "destructive", 3)
    assert (tool(delete, effect="read").parallel, delete.parallel) == (True, False)


def test_every_kind_of_callable_runs():
    class Doubler:
        async def __call__(self, n: int):
            await asyncio.sleep(0)
            return [n, n]

    def generator(n: int):
        yield from (n, n)

    async def async_generator(n: int):
        yield n
        yield n

    @functools.wraps(Doubler())
    def decorated(*args, **kwargs):
        return Doubler()(*args, **kwargs)

    for function in (Doubler(), generator, async_generator, decorated, lambda n: [n, n]):
        assert attempt(tool(function, name="f"), "f", n=2).result == "[2,2]"


def test_a_stored_final_result_comes_back_as_its_type(tmp_path):
    @tool(final=True)
    def place(x: int) -> Point:
        return Point(x, 2)

    agent = Agent(ScriptedModel([call("place", x=1)]), tools=[place], journal=tmp_path / "runs.db")
    agent.run_sync("Go.", run_id="r")
    assert agent.get_sync("r").output == Point(1, 2)
    assert place.restore('{"z": 1}') == {"z": 1}


def test_an_agent_for_each_request_keeps_no_tool_alive():
    def request():
        shop = Shop("north")

        def locate(to: Point):
            return shop.name

        Agent(ScriptedModel([]), tools=[locate, shop.stock, shop.price])
        return weakref.ref(shop)

    shop = request()
    gc.collect()
    assert shop() is None


def test_plain_tools_load_no_validation_library():
    program = """
import sys
from treadle import Tool, tool
def add(a: int, b: list[float] | None = None): "Add them."
tool(add).validate({"a": "1"})
schema = {"type": "object", "properties": {"a": {"type": "integer", "enum": [1]}}}
Tool.from_schema({"name": "raw", "parameters": schema}, add).validate({"a": "1"})
print(sorted({"pydantic", "docstring_parser", "jsonschema_rs"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


class Filters(typing.TypedDict):
    city: str
    near: typing.NotRequired[Point]


def test_unpacked_keywords_are_parameters():
    def find(limit: int = 1, **filters: typing.Unpack[Filters]):
        return repr(filters)

    assert tool(find).parameters["required"] == ["city"]
    assert attempt(find, "find", city="Oslo").result == "{'city': 'Oslo'}"
    assert "Point(x=1, y=2)" in attempt(find, "find", city="Oslo", near={"x": 1, "y": 2}).result
    assert "`town` is unknown" in attempt(find, "find", city="Oslo", town="Oslo").result
    assert "`city` is unknown" in attempt(functools.partial(find, city="Oslo"), "find", city="Rome").result


def test_a_note_that_fits_no_one_parameter_stays_in_the_description():
    def paint(tenant: str, width: int, height: int, context: Context, **style: str):
        """Paint a wall.

        Args:
            tenant: Whose wall it is.
            width, height: In metres.
            context: The run's.
            **style: Such as colour.
        """

    description = tool(functools.partial(paint, "acme")).description
    assert description == "Paint a wall.\n\nwidth, height: In metres.\n**style: Such as colour."
