"""Naming a model, and which key goes where."""

import subprocess
import sys
import traceback

import pytest
from support.server import PROTOCOLS, Fail, Raw, Server

from treadle.core._errors import ConfigError
from treadle.core._exchange import Fault, Request
from treadle.core._messages import User
from treadle.models._model import Model
from treadle.models._vendors import VENDORS

KEY = "sk-test-0123456789"
VARIABLES = {
    "openai-chat": ("OPENAI_API_KEY", "OPENAI_BASE_URL", "Authorization"),
    "openai-responses": ("OPENAI_API_KEY", "OPENAI_BASE_URL", "Authorization"),
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "x-api-key"),
    "gemini": ("GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "x-goog-api-key"),
    "azure": ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT", "api-key"),
}


@pytest.fixture(autouse=True)
def no_vendor_variables(monkeypatch):
    for vendor in VENDORS.values():
        for variable in filter(None, (*vendor.key_variables, vendor.url_variable)):
            monkeypatch.delenv(variable, raising=False)


async def ask(model):
    return await model.send(model.prepare(Request((User(("Hello",)),))))


@pytest.mark.parametrize(
    ("name", "options", "fix"),
    [
        ("gpt-5", {}, "vendor:name"),
        ("opnai:gpt-5", {}, "openai-chat"),
        ("openai:", {}, "openai:NAME"),
        ("openai:gpt-5", {}, "OPENAI_API_KEY"),
        ("gemini:gemini-3-pro", {}, "GEMINI_API_KEY"),
        ("azure:mine", {}, "AZURE_OPENAI_ENDPOINT"),
        ("vllm:m", {"base_url": "localhost:8000"}, "http://"),
        ("vllm:m", {"api_key": "one\ntwo"}, "one line"),
        ("vllm:m", {"headers": {"X": "a\r\nY: b"}}, "one line"),
        ("vllm:m", {"settings": {"messages": []}}, "'messages'"),
        ("vllm:m", {"settings": {"seed": object()}}, "JSON"),
        ("vllm:m", {"settings": {"max_tokens": "9"}}, "whole number"),
        ("vllm:m", {"retries": -1}, "retries"),
        ("vllm:m", {"timeout": 0}, "timeout"),
        ("vllm:m", {"max_output_tokens": True}, "max_output_tokens"),
        ("vllm:m", {"price": (1, 2)}, "Price"),
    ],
)
def test_a_model_that_can_not_work_is_refused_with_the_fix(name, options, fix):
    with pytest.raises(ConfigError, match=fix):
        Model(name, **options)


@pytest.mark.parametrize("prefix", VARIABLES)
async def test_the_vendors_variables_give_the_address_and_the_key(prefix, monkeypatch):
    key_variable, url_variable, header = VARIABLES[prefix]
    with Server(["Hi"]) as server:
        monkeypatch.setenv(key_variable, KEY + "\n")
        monkeypatch.setenv(url_variable, server.base_url(prefix))
        await ask(Model(f"{prefix}:test"))
    assert server.requests[0].headers[header].removeprefix("Bearer ") == KEY


@pytest.mark.parametrize("prefix", sorted(VENDORS.keys() - {"local"}))
async def test_another_host_needs_no_key_and_never_gets_one_from_the_environment(prefix, monkeypatch):
    for vendor in VENDORS.values():
        for variable in vendor.key_variables:
            monkeypatch.setenv(variable, KEY)
    with Server(["Hi"]) as server:
        assert (await ask(server.model(prefix))).message.text == "Hi"
    assert KEY not in str(server.requests[0].headers) + server.requests[0].path


@pytest.mark.parametrize(
    ("name", "base", "path"),
    [
        ("openai-chat:m", "/v1/", "/v1/chat/completions"),
        ("openai:m", "/v1", "/v1/responses"),
        ("ollama:llama3:8b", "", "/v1/chat/completions"),
        ("anthropic:m", "", "/v1/messages"),
        ("anthropic:m", "/gateway/v1", "/gateway/v1/messages"),
        ("gemini:models/m", "/", "/v1beta/models/m:generateContent"),
        ("gemini:m", "/v1beta", "/v1beta/models/m:generateContent"),
        (
            "azure:m",
            "/openai/deployments/m?api-version=1",
            "/openai/deployments/m/chat/completions?api-version=1",
        ),
    ],
)
async def test_base_url_is_spelled_as_in_the_vendors_sdk(name, base, path):
    with Server(["Hi"]) as server:
        await ask(Model(name, base_url=server.url + base))
    assert server.requests[0].path == path


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_redirect_is_not_followed(protocol):
    with (
        Server(["Hi"]) as other,
        Server([Raw("", 307, {"Location": other.url})]) as server,
        pytest.raises(Fault, match="redirects") as caught,
    ):
        await ask(server.model(protocol, api_key=KEY))
    assert (caught.value.kind, other.requests) == ("fatal", [])


@pytest.mark.parametrize(
    "step",
    [
        Fail(401, f"Incorrect key: {KEY}"),
        Fail(401, "x" * 1990 + KEY),
        Raw({"error": {"message": f"Bad {KEY}"}}),
        Raw({"error": {"message": "x" * 1990 + KEY}}),
        Raw(f"<html>{KEY}</html>"),
        Raw("x" * 290 + KEY),
        Raw("", 302, {"Location": f"/{KEY}"}),
    ],
)
@pytest.mark.parametrize("options", [{"api_key": KEY}, {"headers": {"Authorization": f"Token {KEY}"}}])
async def test_a_key_shows_in_no_error_or_repr_even_when_the_server_echoes_it(step, options):
    with Server([step]) as server, pytest.raises(Fault) as caught:
        await ask(model := server.model(**options))
    assert KEY[:9] not in "".join(traceback.format_exception(caught.value)) + repr(model)
    assert caught.value.__context__ is None


async def test_headers_and_settings_go_with_each_request():
    with Server(["Hi"]) as server:
        await ask(server.model(headers={"X-Team": "blue"}, settings={"temperature": 0}))
    assert (server.requests[0].headers["X-Team"], server.requests[0].body["temperature"]) == ("blue", 0)


def test_making_a_model_loads_no_price_list_and_no_other_protocol():
    code = "from treadle.models._model import Model; Model('vllm:m'); import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "treadle.wire._openai_chat" in loaded
    assert "genai_prices" not in loaded
    assert "treadle.wire._gemini" not in loaded
