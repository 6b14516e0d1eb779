"""Prices that are given, listed or unknown."""

import time

import pytest

from treadle.core._errors import ConfigError
from treadle.core._exchange import Tokens
from treadle.models._model import Model
from treadle.models._prices import Price, listed_cost


def test_cached_tokens_are_charged_at_their_own_rates():
    assert Price(1, 5, 0.10).cost(Tokens(2004, 20, 2000)) == pytest.approx(0.000304)
    assert Price(1, 5, cache_write=2).cost(Tokens(300, 0, 100, 100)) == pytest.approx(0.0004)
    assert Price(1, 5, 0.1, 2).worst_input == 2


@pytest.mark.parametrize("rate", [-1, float("nan"), float("inf"), "1", None, True])
def test_a_rate_must_be_a_number_from_zero_up(rate):
    with pytest.raises(ConfigError, match=r"Price\.output"):
        Price(1, rate)


def test_a_given_price_and_window_win_over_the_listed_ones():
    listed = Model("openai:gpt-4o", api_key="k")
    given = Model("openai:gpt-4o", api_key="k", price=Price(0, 0), context_tokens=99)
    assert (listed.price.input, listed.context_tokens) == (2.5, 128_000)
    assert (given.price, given.context_tokens) == (Price(0, 0), 99)


@pytest.mark.parametrize("name", ["openai:gpt-4o-2024-08-06", "anthropic:claude-sonnet-4-5-20250929"])
def test_a_dated_name_has_its_models_price(name):
    assert Model(name, base_url="http://127.0.0.1:9").price.input > 0


@pytest.mark.parametrize(
    "name", ["openai:unheard-of", "anthropic:claude-sonnet-4-5-ultra", "groq:gpt-4o", "litellm:gpt-4o"]
)
def test_a_name_that_is_not_listed_as_such_has_no_price(name):
    assert Model(name, api_key="k").price is None
    assert listed_cost(name, Tokens(1, 1), time.time()) is None


def test_a_hosted_model_listed_at_nothing_has_no_price():
    from genai_prices.data_snapshot import get_snapshot

    listings = get_snapshot().find_provider(None, "openrouter", None).models
    free = [each.id for each in listings if each.id.endswith(":free")]
    assert free
    assert all(Model(f"openrouter:{name}", api_key="k").price is None for name in free)


def test_only_a_model_on_this_machine_is_free():
    assert Model("local").price == Model("vllm:m", base_url="http://127.0.0.1:9").price == Price(0, 0)
    assert Model("vllm:m", base_url="http://gpu.invalid").price is None
    assert Model("ollama:gpt-oss:120b-cloud", base_url="http://127.0.0.1:9").price is None


@pytest.mark.parametrize(
    "name", ["anthropic:claude-sonnet-4-5", "gemini:gemini-2.5-pro", "deepseek:deepseek-chat"]
)
def test_a_models_price_is_the_worst_case_of_its_tiers_and_hours(name):
    price = Model(name, api_key="k").price
    for tokens in (Tokens(1000, 50), Tokens(900_000, 50, 1000, 1000)):
        for hour in range(24):
            assert 0 < listed_cost(name, tokens, time.time() + hour * 3600) <= price.cost(tokens)


def test_a_short_prompt_costs_the_lowest_tier():
    assert listed_cost("anthropic:claude-sonnet-4-5", Tokens(1000, 1000), 1.76e9) == pytest.approx(0.018)
