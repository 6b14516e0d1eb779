"""Spans by OpenTelemetry's GenAI conventions. Prompts, arguments and results are in them only on request."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import msgspec
from opentelemetry import trace

from treadle.core._exchange import Fault, Reply, Request
from treadle.core._messages import Assistant, Message, Outcome, Results
from treadle.core._state import Slot, State
from treadle.models._model import Model
from treadle.runtime._calling import LeftOpen
from treadle.runtime._result import CallRecord
from treadle.runtime._tracing import Span, Tracing

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_PROVIDERS = {
    "openai-chat": "openai",
    "openai-responses": "openai",
    "gemini": "gcp.gemini",
    "google": "gcp.gemini",
    "azure": "azure.ai.openai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_FINISH_REASONS = {"end": "stop", "tool_calls": "tool_call", "refusal": "content_filter", "unusable": "error"}
_calling: ContextVar[Slot | None] = ContextVar("calling", default=None)  # which gives a sub-agent its name


class _Span(Span):
    def __init__(self, span: trace.Span, captures: bool) -> None:
        self.span, self.captures = span, captures and span.is_recording()

    def capture(self, name: str, value: object) -> None:
        if self.captures:
            self.span.set_attribute(
                name, value if isinstance(value, str) else msgspec.json.encode(value).decode()
            )

    def fail(self, kind: str) -> None:
        # No description: an error's text may quote a prompt or a result.
        self.span.set_attribute("error.type", kind)
        self.span.set_status(trace.StatusCode.ERROR)

    def replied(self, reply: Reply) -> None:
        reason = _FINISH_REASONS.get(reply.stop, reply.stop)
        self.span.set_attributes(
            {
                "gen_ai.response.finish_reasons": [reason],
                "gen_ai.usage.input_tokens": reply.tokens.input,
                "gen_ai.usage.output_tokens": reply.tokens.output,
                "gen_ai.usage.cache_read.input_tokens": reply.tokens.cache_read,
                "gen_ai.usage.cache_creation.input_tokens": reply.tokens.cache_write,
            }
        )
        self.capture(
            "gen_ai.output.messages", [{**m, "finish_reason": reason} for m in _messages([reply.message])]
        )

    def finished(self, text: str, outcome: Outcome) -> None:
        self.span.set_attribute("treadle.call.outcome", outcome)
        self.capture("gen_ai.tool.call.result", text)
        if outcome != "ok":
            self.fail("tool_error" if outcome == "error" else outcome)


class OpenTelemetry(Tracing):
    def __init__(self, model: Model, run_id: str) -> None:
        self._tracer = trace.get_tracer("treadle")
        self._model, self._run_id = model, run_id
        self._captures = os.environ.get(_CAPTURE, "").lower() in ("true", "span_only", "span_and_event")

    @contextmanager
    def _span(self, operation: str, subject: str, kind: trace.SpanKind, **attributes: Any) -> Iterator[_Span]:
        attributes |= {"gen_ai.operation.name": operation, "gen_ai.conversation.id": self._run_id}
        with self._tracer.start_as_current_span(
            f"{operation} {subject}".strip(),
            kind=kind,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as started:
            span = _Span(started, self._captures)
            try:
                yield span
            except LeftOpen:
                raise
            except BaseException as error:
                span.fail(error.kind if isinstance(error, Fault) else type(error).__name__)
                raise

    @contextmanager
    def run(self, state: State) -> Iterator[Span]:
        meter = state.meter
        input_before, output_before = meter.input_tokens, meter.output_tokens
        attributes, slot = _model(self._model), _calling.get()
        name = slot.plan.tool if slot and slot.child is state else ""
        if name:
            attributes["gen_ai.agent.name"] = name
        with self._span("invoke_agent", name, trace.SpanKind.INTERNAL, **attributes) as span:
            try:
                yield span
            finally:
                status = state.status(owned=False)
                span.span.set_attribute("treadle.run.status", status)
                span.span.set_attribute("gen_ai.usage.input_tokens", meter.input_tokens - input_before)
                span.span.set_attribute("gen_ai.usage.output_tokens", meter.output_tokens - output_before)
                if state.stopped and status in ("paused", "limit"):  # Other reasons may quote a model.
                    span.span.set_attribute("treadle.run.reason", state.stopped.reason or "")
                if status not in ("done", "paused", "running"):  # A worker that leaves hands it on running.
                    span.fail(status)

    @contextmanager
    def request(self, model: Model, request: Request) -> Iterator[Span]:
        attributes = _model(model)
        operation = "generate_content" if model.name.startswith("gemini:") else "chat"
        name = attributes["gen_ai.request.model"]
        with self._span(operation, name, trace.SpanKind.CLIENT, **attributes, **_server(model)) as span:
            if span.captures:
                span.capture("gen_ai.input.messages", list(_messages(request.messages)))
            if request.instructions:
                span.capture(
                    "gen_ai.system_instructions", [{"type": "text", "content": request.instructions}]
                )
            yield span

    @contextmanager
    def call(self, slot: Slot, inner: CallRecord | None = None) -> Iterator[Span]:
        name, call = (inner.tool, inner) if inner else (slot.plan.tool, slot.call)
        attributes = {
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
        }
        with self._span("execute_tool", name, trace.SpanKind.INTERNAL, **attributes) as span:
            span.capture("gen_ai.tool.call.arguments", call.arguments)
            token = _calling.set(slot)
            try:
                yield span
            finally:
                _calling.reset(token)


def _model(model: Model) -> dict[str, str]:
    vendor, _, name = model.name.partition(":")
    return {"gen_ai.provider.name": _PROVIDERS.get(vendor, vendor), "gen_ai.request.model": name or vendor}


def _server(model: Model) -> dict[str, Any]:
    endpoint = getattr(model, "_endpoint", None)  # The embedded model and scripted ones have none.
    if endpoint is None:
        return {}
    host, _, port = endpoint._authority.rpartition(":")
    return {"server.address": host.strip("[]"), "server.port": int(port)}


def _messages(messages: Iterable[Message]) -> Iterator[dict[str, Any]]:
    for message in messages:
        if isinstance(message, Results):
            answers = [
                {"type": "tool_call_response", "id": r.call_id, "response": r.text} for r in message.results
            ]
            yield {"role": "tool", "parts": answers}
            continue
        parts: list[dict[str, Any]] = [{"type": "text", "content": message.text}] if message.text else []
        if isinstance(message, Assistant):
            parts += [
                {"type": "tool_call", "id": c.id, "name": c.name, "arguments": c.arguments}
                for c in message.calls
            ]
        yield {"role": "assistant" if isinstance(message, Assistant) else "user", "parts": parts}
