"""What the model is sent for a tool's value or exception."""

import collections
import datetime
import decimal
import enum
import http.client
import itertools
import json
import sqlite3
import subprocess
import sys
import types
import urllib.error
import uuid
from dataclasses import dataclass
from pathlib import PurePosixPath

import aiohttp
import httpx2
import openai
import pytest
import requests
from pydantic import BaseModel, SecretStr
from support.calling import attempt
from support.server import Server, call

from treadle import Agent, Image, tool
from treadle.tools._outcome import describe_failure, render

Pair = collections.namedtuple("Pair", "left right")
Size = enum.Enum("Size", {"BIG": "big"})


@dataclass
class Invoice:
    total: decimal.Decimal
    due: datetime.date


class Login(BaseModel):
    user: str
    password: SecretStr


class Bare:
    def __init__(self):
        self.shown, self._hidden = 1, 2


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit


class Broken:
    def __repr__(self):
        raise ValueError("no")


def cycle():
    value = {"kept": 1}
    value["self"] = value
    return value


def row():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    return connection.execute("select 1 as n").fetchone()


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: None, None),
        (
            lambda: [Invoice(decimal.Decimal("1.10"), datetime.date(2025, 1, 31))],
            [{"total": "1.10", "due": "2025-01-31"}],
        ),
        (lambda: Login(user="a", password="b"), {"user": "a", "password": "**********"}),
        (lambda: Pair({10, 9}, (Size.BIG,)), {"left": [9, 10], "right": ["big"]}),
        (lambda: [b"caf\xc3\xa9", b"\xff"], ["café", "[1 bytes, in base64] /w=="]),
        (lambda: [float("nan"), float("-inf"), 1.5], ["nan", "-inf", 1.5]),
        (lambda: {"a\ud800": "b\udfff", "n": 10**5000}, {"a�": "b�", "n": "1" + "0" * 5000}),
        (
            lambda: {1: "a", "1": "b", (2, 3): "c", None: "d"},
            {"1'": "a", "1": "b", "[2,3]": "c", "null": "d"},
        ),
        (lambda: [PurePosixPath("/a"), uuid.UUID(int=0)], ["/a", str(uuid.UUID(int=0))]),
        (lambda: {"squares": (n * n for n in range(3))}, {"squares": [0, 1, 4]}),
        (lambda: [Bare(), Broken(), 2], [{"shown": 1}, "[unreadable Broken: ValueError: no]", 2]),
        (lambda: [[1]] * 2, [[1], [1]]),
        (lambda: types.SimpleNamespace(a=collections.UserString("b")), {"a": "b"}),
        (cycle, {"kept": 1, "self": "[circular reference]"}),
        (row, {"n": 1}),
    ],
)
def test_any_value_becomes_strict_json_that_keeps_what_it_says(make, expected):
    record = attempt(tool(make, name="f"), "f")
    assert record.outcome == "ok"
    assert json.loads(record.result.encode(), parse_constant=pytest.fail) == expected


def test_a_string_goes_as_it_is_but_for_lone_surrogates():
    assert attempt(tool(lambda: 'say "é" \ud800', name="f"), "f").result == 'say "é" �'


def test_a_value_without_end_is_cut_and_says_so():
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert "too deep" in render(deep).text
    assert render(itertools.count()).text.endswith('the rest is left out]"]')
    assert "digits" in render(1 << 10_000_000).text


def test_images_are_found_inside_a_value():
    chart = tool(lambda: {"chart": [Image(b"\x89PNG...")]}, name="f")
    with Server([call("f"), "Done."]) as server:
        result = Agent(server.model("anthropic"), tools=[chart]).run_sync("Go.")
    assert result.calls[0].result == '{"chart":["[image 1]"]}'
    assert sum(turn.images for turn in server.requests[1].turns) == 1


def raising(error):
    def f():
        raise error

    return attempt(f, "f")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("401 for url 'https://me:pw@api.test/v1?key=k1&x=2'.", "401 for url 'https://api.test/v1'."),
        ("postgresql://me:p@s/s?x@db.test:5432/app is down", "postgresql://db.test:5432/app is down"),
        ("https://token@a.test/x and http://b.test?secret", "https://a.test/x and http://b.test"),
        (
            "retries exceeded with url: /v1/q?key=k1 (Caused by X)",
            "retries exceeded with url: /v1/q (Caused by X)",
        ),
        ("https://a.test/cb#access_token=t", "https://a.test/cb"),
        ("https://a.test?to=me@b.test&key=k", "https://a.test"),
        ("http://a.test:80/@me: and/or? Ask me@a.test", "http://a.test:80/@me: and/or? Ask me@a.test"),
    ],
)
def test_an_exception_goes_without_the_secrets_in_its_urls(text, shown):
    assert raising(ValueError(text)).result == f"ValueError: {shown}"


@pytest.mark.parametrize("piece", ["://", "://a:", "/", "/?", "a", "://a:1"])
def test_a_long_message_that_holds_no_secret_is_kept(piece):
    assert describe_failure(ValueError(piece * 200_000)).startswith(f"ValueError: {piece}")


def test_however_a_tool_bails_out_it_is_one_failed_call():
    assert raising(Unprintable()).result == "Unprintable"
    assert (
        raising(ExceptionGroup("both", [KeyError("a"), OSError("b")])).result == "KeyError: 'a'; OSError: b"
    )
    assert attempt(tool(lambda: sys.exit(3), name="f"), "f").outcome == "error"


def wrapped(cause):
    try:
        try:
            raise cause
        except Exception:
            raise RuntimeError("payment failed") from None
    except RuntimeError as error:
        return error


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(),
        BrokenPipeError(),
        http.client.IncompleteRead(b""),
        subprocess.TimeoutExpired("pay", 1),
        urllib.error.URLError(TimeoutError()),
        requests.ReadTimeout(),
        requests.exceptions.ChunkedEncodingError(),
        httpx2.ReadError(""),
        httpx2.RemoteProtocolError(""),
        aiohttp.ServerDisconnectedError(),
        aiohttp.ClientPayloadError(),
        openai.APIConnectionError(request=httpx2.Request("POST", "http://a.test")),
        wrapped(ConnectionResetError()),
        ExceptionGroup("", [ValueError(), wrapped(TimeoutError())]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_write_that_lost_its_connection_has_an_unknown_outcome(error):
    assert raising(error).outcome == "unknown"


@pytest.mark.parametrize("error", [ValueError("timeout"), requests.HTTPError(), wrapped(FileNotFoundError())])
def test_a_write_that_plainly_failed_is_an_error(error):
    assert raising(error).outcome == "error"
