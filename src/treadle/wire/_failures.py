"""What a vendor's error means: whether waiting, a shorter conversation or nothing at all can mend it."""

import json
import re
from typing import Any, Literal

from treadle.core._exchange import Fault
from treadle.wire._calls import quote
from treadle.wire._json import Json

TOOL_CALLING_FIX = (
    "Switch tool calling on at the server: start vLLM with `--enable-auto-tool-choice --tool-call-parser "
    "NAME`, or llama.cpp with `--jinja`, and use a model that supports tools."
)

_TOOLS_OFF = r"enable-auto-tool-choice|tool-call-parser|--jinja|does not support tools"
_OVERFLOW = (
    r"context_length_exceeded|exceed_context_size|maximum context length|exceeds? the context window"
    r"|prompt (is )?too long|input token count.{0,40}exceeds the maximum|reduce the length|request_too_large"
    r"|maximum prompt length|longer than the model's context length|exceeds the available context size"
    r"|exceed context limit|input is too long"
)
_STALE_ECHO = r"thinking\W+block|invalid_encrypted_content|(corrupted|invalid) thought.signature"
_SPENT = (
    r"insufficient_quota|credit_balance_exhausted|_(spend|usage)_limit_(exceeded|reached)|billing_error"
    r"|billing_hard_limit|billing_not_active|credit balance is too low|api usage limits"
    r'|insufficient[ _](credit|balance)|"quotaid": "[^"]{0,200}perday'
)
# For an error that came with no status of its own, or under a 200. One that fits no row counts as a 500.
_IMPLIED_STATUS = (
    (r"rate_?limit|resource_exhausted|too_many_requests", 429),
    (r"overloaded|server_error|unavailable|timeout", 500),
    (r"invalid|authentication|unauth|permission|not_?found|bad_?request|precondition|filter|policy", 400),
)
_GATEWAY_TIMEOUTS = (504, 524)


class RejectedCall(Fault):
    """The vendor checked the model's call itself and threw it away. The model can mend that."""

    def __init__(self, message: str, attempt: str) -> None:
        super().__init__(message, "fatal", billed=True)
        self.feedback = f"Your tool call was rejected, and did not run: {message}"
        if attempt:
            self.feedback += f"\nYou sent: {quote(attempt)}"


class FilteredPrompt(Fault):
    """A refusal that came as an error."""


class StaleEcho(Fault):
    """The vendor no longer takes its own signed reasoning, as after an edit to what came before it."""


def failure(body: Any, status: int | None = None) -> Fault:
    """Judge an error: a parsed body, or its text. `status` is None where the response claimed success."""
    error = _innermost(body)
    message = _message(error)
    labels = " ".join(str(error.get(key)) for key in ("code", "type", "status")).lower()
    if "tool_use_failed" in labels:
        return RejectedCall(message, str(error.get("failed_generation") or ""))
    if error.get("code") == "content_filter":
        return FilteredPrompt(message, "fatal")
    details = json.dumps(error.get("details"))
    evidence = f"{labels} {message} {details}".lower()
    kind = _kind(status or _implied_status(error, labels), evidence)
    if re.search(_TOOLS_OFF, evidence):
        kind, message = "fatal", f"{message} {TOOL_CALLING_FIX}"
    if status == 400 and kind == "fatal" and re.search(_STALE_ECHO, evidence):
        return StaleEcho(f"HTTP 400: {message}", kind)
    delay = re.search(r'"retryDelay": "(\d{1,9}(?:\.\d+)?)s"', details)
    return Fault(
        f"HTTP {status}: {message}" if status else message,
        kind,
        retry_after_s=float(delay[1]) if delay else None,
        billed=status is None or status in _GATEWAY_TIMEOUTS,
    )


def _kind(status: int, evidence: str) -> Literal["passing", "rate_limit", "overflow", "fatal"]:
    if status == 402 or re.search(_SPENT, evidence):
        return "fatal"
    if status == 429:  # before overflow: a limit on tokens a minute also says to reduce the length
        return "rate_limit"
    if status == 413 or re.search(_OVERFLOW, evidence):
        return "overflow"
    return "passing" if status >= 500 or status in (408, 409) else "fatal"


def _implied_status(error: Json, labels: str) -> int:
    for key in ("status_code", "code", "status"):
        if re.fullmatch(r"[45]\d\d", str(error.get(key))):
            return int(error[key])
    return next((status for pattern, status in _IMPLIED_STATUS if re.search(pattern, labels)), 500)


def _innermost(body: Any) -> Json:
    """The object that describes the error, out of whatever the vendor wrapped it in."""
    for _ in range(8):
        if isinstance(body, str):
            try:
                body = json.loads(body)
            except ValueError, RecursionError:
                break
        elif isinstance(body, list) and body:
            body = body[0]
        elif isinstance(body, dict):
            inner = body.get("error")
            if not inner or (isinstance(inner, str) and len(body) > 1):
                return body
            body = inner
    return {"message": str(body)}


def _message(error: Json) -> str:
    said = error.get("message") or error.get("detail") or error.get("error")
    if not said:
        said = {key: value for key, value in error.items() if value} or "The server gave no reason."
    message = said if isinstance(said, str) else json.dumps(said, ensure_ascii=False)
    metadata = error.get("metadata")
    if isinstance(metadata, dict) and metadata.get("raw"):  # OpenRouter's upstream error
        message += f": {metadata['raw']}"
    return quote(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", message.strip()))
