"""Errors are judged by what they say, not by their status alone."""

import json

import pytest
from support.server import PROTOCOLS
from support.wire import decode, sse

from treadle.core._exchange import Fault
from treadle.wire._failures import failure


def error(message="No.", **fields):
    return {"error": {"message": message, **fields}}


def quota(quota_id):
    details = [{"violations": [{"quotaId": quota_id}]}, {"retryDelay": "36s"}]
    return error("You exceeded your current quota", code=429, status="RESOURCE_EXHAUSTED", details=details)


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        *((status, "<html>Oops</html>", "passing") for status in (408, 409, 500, 503, 529, 599)),
        *((status, error(), "fatal") for status in (400, 401, 402, 403, 404, 422)),
        (429, "", "rate_limit"),
        (429, error("Too many tokens a minute: reduce the length"), "rate_limit"),
        (429, quota("RequestsPerMinute"), "rate_limit"),
        (429, [quota("RequestsPerDayPerProject")], "fatal"),
        (429, error(type="insufficient_quota"), "fatal"),
        (429, error(code="project_spend_limit_exceeded"), "fatal"),
        (429, error(details={"error_code": "enforced_spend_limit_reached"}), "fatal"),
        (400, error(code="context_length_exceeded"), "overflow"),
        (400, error("prompt is too long: 210000 tokens > 200000 maximum"), "overflow"),
        (
            400,
            error("The input token count (9) exceeds the maximum number of tokens allowed (8)."),
            "overflow",
        ),
        (400, {"object": "error", "message": "This model's maximum context length is 8"}, "overflow"),
        (500, error("the request exceeds the available context size"), "overflow"),
        (413, "Request Entity Too Large", "overflow"),
        (None, error(type="overloaded_error"), "passing"),
        (None, error(code="server_error"), "passing"),
        (None, error(code="rate_limit_exceeded"), "rate_limit"),
        (None, error(code=401), "fatal"),
        (None, error(type="invalid_request_error"), "fatal"),
        (None, error(code="invalid_api_key"), "fatal"),
        (None, error(code="insufficient_quota"), "fatal"),
        (None, {"error": "upstream went away"}, "passing"),
    ],
)
def test_an_error_is_of_the_kind_that_its_body_says(status, body, kind):
    assert failure(body if isinstance(body, str) else json.dumps(body), status).kind == kind


@pytest.mark.parametrize(
    "body",
    [error("Why."), [error("Why.")], {"error": "Why."}, {"message": "Why."}, {"detail": [{"msg": "Why."}]}],
)
def test_the_vendors_message_is_found_in_any_wrapping(body):
    assert "Why." in str(failure(json.dumps(body), 400))


def test_geminis_wait_is_read_from_the_body():
    assert failure(quota("RequestsPerMinute"), 429).retry_after_s == 36


def test_only_a_gateway_timeout_or_a_failure_after_success_may_have_been_billed():
    assert [failure("", status).billed for status in (400, 429, 500, 504, None)] == [False] * 3 + [True] * 2


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, '"auto" tool choice requires --enable-auto-tool-choice'),
        (500, "tools param requires --jinja flag"),
    ],
)
def test_a_server_with_tool_calling_off_is_fatal_and_names_the_fix(status, message):
    fault = failure(error(message), status)
    assert fault.kind == "fatal"
    assert "Switch tool calling on" in str(fault)


def test_a_message_is_short_and_can_not_drive_a_terminal():
    message = str(failure("\x1b[2J" + "x" * 100_000, 500))
    assert "\x1b" not in message
    assert len(message) < 2200


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    "data",
    [
        json.dumps(error("Why.", code=401)).encode(),
        sse(error("Why.", code=401)),
        b'event: error\ndata: {"message": "Why.", "code": 401}\n\n',
        sse({}) + json.dumps(error("Why.", code=401), indent=2).encode(),
    ],
)
def test_an_error_under_status_200_is_judged_like_any_other(protocol, data):
    with pytest.raises(Fault, match="Why") as caught:
        decode(protocol, data)
    assert caught.value.kind == "fatal"


@pytest.mark.parametrize(
    ("protocol", "event"),
    [
        ("openai-chat", {"choices": [{"delta": {}, "finish_reason": "stop", **error("Why.", code=429)}]}),
        ("openai-responses", {"type": "error", "code": "rate_limit_exceeded", "message": "Why."}),
        (
            "openai-responses",
            {"type": "response.failed", "response": error("Why.", code="rate_limit_exceeded")},
        ),
    ],
)
def test_an_error_in_a_protocols_own_place_is_found(protocol, event):
    with pytest.raises(Fault, match="Why") as caught:
        decode(protocol, sse(event))
    assert caught.value.kind == "rate_limit"
