import json

import pytest
from support.calling import attempt
from support.needs import data_set
from support.server import Server, call

from treadle import Agent, ConfigError, Tool, tool
from treadle.tools import Catalog, CodeMode
from treadle.tools._tool import Toolset

DECLARATIONS = [
    {"name": "weather.getForecast", "description": "Rain and sun for a city."},
    {"name": "invoices.cancel", "description": "Void a bill."},
    {"name": "GitHub_star", "description": "Mark a repository."},
    {"name": "order", "description": "订购咖啡 at a café."},
    {"name": "convert", "parameters": {"properties": {"to": {"items": {"enum": ["kelvin"]}}}}},
    *({"name": f"filler_{n}", "description": "Does nothing."} for n in range(200)),
]


def routed(declarations=DECLARATIONS, **options):
    return Tool.routed(declarations, lambda name, arguments: f"ran {name}", **options)


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("What are the forecasts?", "weather.getForecast"),
        ("the wether", "weather.getForecast"),
        ("cancelling my invoice", "invoices.cancel"),
        ("github", "GitHub_star"),
        ("我想喝咖啡", "order"),
        ("CAFE", "order"),
        ("in kelvin", "convert"),
        ("filler_17", "filler_17"),
        pytest.param("lorem ipsum " * 100_000 + "Void it.", "invoices.cancel", id="long"),
    ],
)
def test_search_puts_the_best_match_first(query, name):
    assert Catalog(routed()).search(query)[0].name == name


def test_search_returns_at_most_k_tools_and_only_matches():
    catalog = Catalog(routed())
    assert [len(catalog.search("nothing", k)) for k in (0, 3)] == [0, 3]
    assert catalog.search("") == catalog.search("zebra") == Catalog([]).search("rain") == []


def test_the_model_is_offered_matches_for_the_prompt_and_can_find_more():
    script = [call("find_tools", query="void a bill"), call("invoices_cancel"), "Done."]
    with Server(script) as server:
        result = Agent(server.model(), tools=[Catalog(routed())]).run_sync("Will it rain?")
    assert set(server.requests[0].tools) == {"find_tools", "weather_getForecast"}
    assert set(server.requests[1].tools) == {"find_tools", "weather_getForecast", "invoices_cancel"}
    assert "invoices_cancel: Void a bill." in result.calls[0].result
    assert result.calls[1].result == "ran invoices.cancel"


def test_one_run_does_not_see_what_another_found():
    with Server([call("find_tools", query="bill"), "Done.", "Done."]) as server:
        agent = Agent(server.model(), tools=[Catalog(routed())])
        agent.run_sync("Go.")
        agent.run_sync("Go.")
    assert list(server.requests[2].tools) == ["find_tools"]


def test_a_member_that_was_never_offered_can_be_called_and_keeps_its_effect():
    assert attempt(Catalog(routed()), "invoices.cancel").result == "ran invoices.cancel"
    with Server([call("invoices_cancel")]) as server:
        result = Agent(server.model(), tools=[Catalog(routed(effect="destructive"))]).run_sync("Go.")
    assert [each.tool for each in result.pending] == ["invoices.cancel"]


def test_several_catalogs_share_one_search():
    catalogs = [Catalog(routed(DECLARATIONS[:1])), Catalog(routed(DECLARATIONS[1:2]))]
    found = attempt(catalogs, "find_tools", query="rain bill").result
    assert "weather_getForecast" in found and "invoices_cancel" in found


def test_a_tool_that_is_also_always_declared_is_declared_once():
    tools = routed()
    with Server([call("find_tools", query="rain"), "Done."]) as server:
        Agent(server.model(), tools=[tools[0], Catalog(tools)]).run_sync("Rain?")
    assert [len(seen.body["tools"]) for seen in server.requests] == [2, 2]


def test_a_ranking_function_replaces_the_search():
    catalog = Catalog(routed(), rank=lambda query, tools: reversed(tools))
    assert [each.name for each in catalog.search("rain", 2)] == ["filler_199", "filler_198"]
    with pytest.raises(ConfigError, match="returns tools"):
        Catalog(routed(), rank=lambda query, tools: [0.5]).search("rain")


@pytest.mark.parametrize("wrapper", [Catalog, CodeMode])
def test_a_toolset_that_does_io_is_not_listed_until_a_run_needs_it(wrapper):
    class Remote(Toolset):
        blocking = True
        listed = 0

        def __iter__(self):
            self.listed += 1
            yield tool(lambda: 1, name="one", effect="read")

    remote = Remote()
    with Server(["Done."]) as server:
        agent = Agent(server.model(), tools=[wrapper([remote])])
        assert remote.listed == 0
        agent.run_sync("Go.")
    assert remote.listed == 1


def test_real_declarations_load_and_real_questions_find_their_tool():
    folder = data_set("TREADLE_BFCL", "a set of real declarations and questions")
    declarations, questions = (
        [json.loads(line) for line in (folder / name).read_bytes().splitlines()]
        for name in ("tools.jsonl", "questions.jsonl")
    )
    catalog = Catalog(routed(declarations))
    hits = sum(
        each["tool"] in [found.name for found in catalog.search(each["question"])] for each in questions
    )
    assert hits / len(questions) >= 0.89
