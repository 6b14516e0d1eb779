"""The scripts in examples/basics. Each scripted answer is built from what the tools really returned."""

from datetime import date

from support.examples import run
from support.server import Server, call


def repeat_results(seen):
    return " | ".join(seen.results)


def test_the_date_and_a_product():
    days = {date.today()}
    with Server([[call("now"), call("calculate", expression="7 * 8")], repeat_results]) as vendor:
        answer = run(vendor, "basics/date_and_product.py")
    assert any(day.isoformat() in answer for day in days | {date.today()}) and answer.endswith("56\n")


def test_dividing_by_zero_is_fed_back_and_answered():
    with Server([call("calculate", expression="5/0"), "That is undefined."]) as vendor:
        assert run(vendor, "basics/tool_error.py") == "calculate: error\nThat is undefined.\n"
    assert "zero" in vendor.requests[1].results[0]


def test_one_step_for_a_job_of_two_is_a_limit():
    with Server([call("calculate", expression="6 * 7"), "It is even."]) as vendor:
        assert run(vendor, "basics/step_limit.py") == "Stopped: limit (steps)\n"


def test_chained_calls():
    script = [
        call("add", a=25, b=15),
        lambda seen: call("multiply", a=int(seen.results[-1]), b=3),
        lambda seen: call("add", a=int(seen.results[-1]), b=-10),
        repeat_results,
    ]
    with Server(script) as vendor:
        assert run(vendor, "basics/chained_calls.py") == "40 | 120 | 110\n"


def test_weather_and_currency_through_a_router():
    calls = [
        call("get_weather", city="Tokyo"),
        call("convert_currency", **{"amount": 100, "from": "USD", "to": "JPY"}),
    ]
    with Server([calls, repeat_results]) as vendor:
        assert run(vendor, "basics/router.py") == "24 C | 15000.00 JPY\n"
