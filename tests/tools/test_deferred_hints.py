"""Hints as Python defers them with no `__future__` import: a name in one may not exist yet, or ever."""

import inspect
from dataclasses import dataclass
from functools import Placeholder, partial, wraps
from typing import TYPE_CHECKING, Annotated
lazy from datetime import date

import pytest
from support.calling import attempt

import treadle
from treadle import Agent, ConfigError, Context, Tool, testing, tool, tools
from treadle.testing import ScriptedModel, call

if TYPE_CHECKING:
    from sqlite3 import Connection, Row

type Shop = Context[Connection]
type Scoped[Deps] = Context[Deps]
type Ids = list[int]
UNCHANGED = sentinel("UNCHANGED")


def plain(sku: str, context: Context[Connection]) -> Row:
    return f"{context.deps} has {sku}"


def optional(sku: str, context: Context[Connection] | None = None) -> list[Row]:
    return f"{context.deps} has {sku}"


def annotated(sku: str, context: Annotated[Context[Connection | None], "the run"]) -> Row | None:
    return f"{context.deps} has {sku}"


def aliased(sku: str, context: Shop):
    return f"{context.deps} has {sku}"


def generic(sku: str, context: Scoped[Connection]):
    return f"{context.deps} has {sku}"


def quoted(sku: str, context: "Shop"):  # noqa: UP037
    return f"{context.deps} has {sku}"


@wraps(plain)
def decorated(*args, **kwargs):
    return plain(*args, **kwargs)


@pytest.mark.parametrize("declared", [False, True], ids=["typed", "declared"])
@pytest.mark.parametrize("function", [plain, optional, annotated, aliased, generic, quoted, decorated])
def test_a_context_is_hidden_and_filled_however_it_is_spelt(function, declared):
    declaration = {"name": "stock", "parameters": {"type": "object", "properties": {"sku": {}}}}
    stock = Tool.from_schema(declaration, function) if declared else tool(function, name="stock")
    assert list(stock.parameters["properties"]) == ["sku"]
    agent = Agent(ScriptedModel([call("stock", sku="A1"), "Done."]), tools=[stock])
    assert agent.run_sync("Go", deps="Oslo").calls[0].result == "Oslo has A1"


def test_a_bound_parameter_may_have_a_type_that_only_a_checker_sees():
    def rows(db: Connection, table: str, *, spare: Connection | None) -> list[Row]:
        return f"{db}.{table}"

    assert attempt(partial(rows, "main", spare=None), "rows", table="users").result == "main.users"


def test_a_method_may_name_its_own_class_before_that_exists():
    @dataclass
    class Counter:
        count: int = 0

        @tool(final=True)
        def add(self, amount: int) -> Counter:
            return Counter(self.count + amount)

    result = Agent(ScriptedModel([call("add", amount=2)]), tools=[Counter(1).add]).run_sync("Go")
    assert result.output == Counter(3)


def test_a_type_may_be_defined_after_the_function_or_imported_lazily():
    def book(seats: list[Seat], day: date, ids: Ids):
        return f"{seats[0].row} {day:%A} {ids}"

    @dataclass
    class Seat:
        row: int

    sent = {"seats": [{"row": "4"}], "day": "2025-01-31", "ids": ["1"]}
    assert attempt(book, "book", **sent).result == "4 Friday [1]"


def whole(db: Connection): ...
def inner(db: list[Connection]): ...
def either(db: int | Connection = 0): ...


@pytest.mark.parametrize("function", [whole, inner, either])
def test_a_missing_type_that_the_model_would_fill_is_named_with_the_fix(function):
    with pytest.raises(ConfigError, match=r"'db'.*Connection.*TYPE_CHECKING") as raised:
        tool(function)
    assert "ForwardRef" not in str(raised.value) and "__annotationlib" not in str(raised.value)


def test_partials_that_leave_different_places_open_offer_different_parameters():
    def pay(account: str, payee: str, cents: int):
        return f"{account} pays {payee} {cents}"

    from_acme, to_acme = partial(pay, "acme", Placeholder, 5), partial(pay, Placeholder, "acme", 5)
    assert attempt(from_acme, "pay", payee="bob").result == "acme pays bob 5"
    assert attempt(to_acme, "pay", account="bob").result == "bob pays acme 5"


def test_a_sentinel_default_is_what_arrives_when_the_model_leaves_it_out():
    def update(owner: str | UNCHANGED | None = UNCHANGED):
        return repr(owner)

    sent = [{}, {"owner": None}, {"owner": "UNCHANGED"}]
    assert [attempt(update, "update", **each).result for each in sent] == ["UNCHANGED", "None", "'UNCHANGED'"]


def test_the_hints_of_the_public_interface_resolve():
    members = [getattr(package, name) for package in (treadle, tools, testing) for name in package.__all__]
    methods = [each for member in members for each in vars(member).values() if inspect.isfunction(each)]
    hints = [each.__annotations__ for each in methods]
    assert {"prompt", "history", "return"} <= {name for each in hints for name in each}
