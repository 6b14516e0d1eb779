import asyncio
import json
import logging
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as conventions
from support.server import PROTOCOLS, Call, Fail, Say, Server

from treadle import Agent, Approve, Limits, ModelError, tool
from treadle.testing import ScriptedModel, call, replay
from treadle.tools import CodeMode

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
SECRET = "s3cret"


@pytest.fixture
def spans(monkeypatch):
    """A function that gives the spans ended so far, in the order of their starts."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # set_tracer_provider can't be undone
    monkeypatch.delenv(CAPTURE, raising=False)
    return lambda: sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)


def paths(spans):
    """Each span's name after those of its ancestors."""
    by_id = {span.context.span_id: span for span in spans}

    def path(span):
        return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

    return sorted(map(path, spans))


def own_span(name):
    return trace.get_tracer("test").start_as_current_span(name)


def on_the_callers_thread() -> str:
    with own_span("sql"):
        return "saved"


@tool(effect="read")
def in_a_worker() -> str:
    with own_span("file"):
        return "read"


@tool(effect="read", timeout=30)
async def on_the_loop() -> str:
    with own_span("http"):
        await asyncio.sleep(0.01)
        return "fetched"


@tool(effect="destructive")
def refund(note: str) -> str:
    raise ValueError(f"No refund for {note}")


async def drain(stream):
    async for _ in stream:
        with own_span("reader"):
            pass


def drain_sync(stream):
    for _ in stream:
        with own_span("reader"):
            pass


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(lambda agent: asyncio.run(agent.run("Go")), id="run"),
        pytest.param(lambda agent: agent.run_sync("Go"), id="run_sync"),
        pytest.param(lambda agent: asyncio.run(drain(agent.stream("Go"))), id="stream"),
        pytest.param(lambda agent: drain_sync(agent.stream_sync("Go")), id="stream_sync"),
        pytest.param(lambda agent: agent.run_many_sync(["Go"]), id="run_many_sync"),
    ],
)
def test_spans_nest_under_the_callers_and_over_those_that_tools_make(spans, run, caplog):
    script = [[call("in_a_worker"), call("on_the_loop"), call("on_the_callers_thread")], "Done."]
    with own_span("app"):
        run(Agent(ScriptedModel(script), tools=[in_a_worker, on_the_loop, on_the_callers_thread]))
    assert [path for path in paths(spans()) if path != "app > reader"] == [
        "app",
        "app > invoke_agent",
        "app > invoke_agent > chat scripted",
        "app > invoke_agent > chat scripted",
        "app > invoke_agent > execute_tool in_a_worker",
        "app > invoke_agent > execute_tool in_a_worker > file",
        "app > invoke_agent > execute_tool on_the_callers_thread",
        "app > invoke_agent > execute_tool on_the_callers_thread > sql",
        "app > invoke_agent > execute_tool on_the_loop",
        "app > invoke_agent > execute_tool on_the_loop > http",
    ]
    assert caplog.records == []  # The SDK logs a context that was left wrongly, or a value of a wrong type.


def test_one_run_is_never_the_parent_of_the_next(spans):
    agent = Agent(ScriptedModel(lambda _: "Hi."))
    with own_span("app"):
        agent.run_sync("One")
    agent.run_sync("Two")
    agent.run_many_sync(["Three", "Four"])
    assert paths(spans()).count("invoke_agent") == 3


@pytest.mark.parametrize(
    ("protocol", "provider", "operation"),
    list(
        zip(
            PROTOCOLS,
            ("openai", "openai", "anthropic", "gcp.gemini"),
            ["chat"] * 3 + ["generate_content"],
            strict=True,
        )
    ),
)
def test_attributes_follow_the_genai_conventions(spans, protocol, provider, operation):
    with Server([Say(calls=[Call("in_a_worker")], usage=(100, 7, 60)), "Done."]) as server:
        result = Agent(server.model(protocol), tools=[in_a_worker]).run_sync("Go")
    run, request, execution, _, _ = spans()
    assert (request.name, request.kind) == (f"{operation} test", trace.SpanKind.CLIENT)
    assert dict(request.attributes) == {
        conventions.GEN_AI_OPERATION_NAME: operation,
        conventions.GEN_AI_PROVIDER_NAME: provider,
        conventions.GEN_AI_CONVERSATION_ID: result.run_id,
        conventions.GEN_AI_REQUEST_MODEL: "test",
        conventions.GEN_AI_RESPONSE_FINISH_REASONS: ("tool_call",),
        conventions.GEN_AI_USAGE_INPUT_TOKENS: 100,
        conventions.GEN_AI_USAGE_OUTPUT_TOKENS: 7,
        conventions.GEN_AI_USAGE_CACHE_READ_INPUT_TOKENS: 60,
        conventions.GEN_AI_USAGE_CACHE_CREATION_INPUT_TOKENS: 0,
        "server.address": "127.0.0.1",
        "server.port": int(server.url.rpartition(":")[2]),
    }
    assert dict(execution.attributes) == {
        conventions.GEN_AI_OPERATION_NAME: "execute_tool",
        conventions.GEN_AI_CONVERSATION_ID: result.run_id,
        conventions.GEN_AI_TOOL_NAME: "in_a_worker",
        conventions.GEN_AI_TOOL_CALL_ID: result.calls[0].id,
        conventions.GEN_AI_TOOL_TYPE: "function",
        "treadle.call.outcome": "ok",
    }
    assert run.attributes[conventions.GEN_AI_USAGE_INPUT_TOKENS] == result.usage.input_tokens == 110
    assert all(span.status.is_unset for span in spans())


def test_a_sub_agent_is_named_and_nested_and_its_pause_is_no_error(spans):
    clerk = Agent(ScriptedModel([call("refund", note="x")]), tools=[refund])
    Agent(ScriptedModel([call("clerk", prompt="Go")]), tools=[clerk.as_tool("clerk", "Refunds.")]).run_sync(
        "Go"
    )
    assert paths(spans())[-1] == "invoke_agent > execute_tool clerk > invoke_agent clerk > chat scripted"
    assert [span.attributes.get(conventions.GEN_AI_AGENT_NAME) for span in spans()].count("clerk") == 1
    assert spans()[0].attributes["treadle.run.reason"] == "approval"
    assert all(span.status.is_unset for span in spans())


def test_a_programs_calls_are_under_its_own(spans):
    model = ScriptedModel([call("run_code", code="in_a_worker()"), "Done."])
    Agent(model, tools=[CodeMode([in_a_worker])]).run_sync("Go")
    assert paths(spans())[-1] == "invoke_agent > execute_tool run_code > execute_tool in_a_worker > file"


def test_a_resumed_run_counts_only_its_new_tokens_and_a_replay_makes_no_span(spans):
    agent = Agent(ScriptedModel([call("refund", note="x"), "Done."]), tools=[refund])
    paused = agent.run_sync("Go")
    result = agent.resume_sync(paused, {paused.pending[0].id: Approve()})
    before = spans()
    runs = [span.attributes for span in before if span.name == "invoke_agent"]
    assert [each["treadle.run.status"] for each in runs] == ["paused", "done"]
    assert sum(each[conventions.GEN_AI_USAGE_INPUT_TOKENS] for each in runs) == result.usage.input_tokens
    replay(agent, result)
    assert spans() == before


def test_a_run_that_a_limit_stopped_does_not_look_successful(spans):
    Agent(ScriptedModel([]), limits=Limits(steps=0)).run_sync("Go")
    (run,) = spans()
    assert (run.status.is_ok, run.attributes["error.type"]) == (False, "limit")


def test_leaving_a_stream_ends_every_span(spans, caplog):
    async def stall() -> str:
        return await asyncio.Future()

    with Agent(ScriptedModel([call("stall")]), tools=[tool(stall, effect="read")]).stream_sync(
        "Go"
    ) as stream:
        next(iter(stream))
    assert [span.name for span in spans()] == ["invoke_agent", "chat scripted", "execute_tool stall"]
    assert spans()[0].attributes["treadle.run.status"] == "cancelled"
    assert caplog.records == []


def run_full_of_secrets():
    """A retry, a fallback, a tool that fails, one that doesn't exist, and a vendor that quotes the prompt."""
    calls = [Call("refund", {"note": SECRET}), Call(SECRET)]
    script = [Fail(500, SECRET), Fail(400, SECRET), Say(SECRET, calls), Fail(400, SECRET), Fail(400, SECRET)]
    with Server(script) as server, pytest.raises(ModelError):
        models = [server.model(name=name, api_key=f"key-{SECRET}") for name in ("first", "second")]
        Agent(models, tools=[refund], instructions=SECRET, approve=lambda *_: Approve()).run_sync(SECRET)


def test_failures_are_marked_and_no_content_is_in_any_span(spans):
    run_full_of_secrets()
    assert [(span.name, span.attributes.get("error.type")) for span in spans()] == [
        ("invoke_agent", "failed"),
        ("chat first", "passing"),
        ("chat first", "fatal"),
        ("chat second", None),
        ("execute_tool refund", "tool_error"),
        ("chat second", "fatal"),
        ("chat first", "fatal"),
    ]
    assert all(span.status.is_ok != ("error.type" in span.attributes) for span in spans())
    assert not any(SECRET in span.to_json() for span in spans())


def test_content_is_there_when_asked_for(spans, monkeypatch):
    monkeypatch.setenv(CAPTURE, "true")
    model = ScriptedModel([call("in_a_worker"), "Done."])
    (made,) = Agent(model, tools=[in_a_worker], instructions="Be brief.").run_sync("Go").calls
    _, _, execution, _, last = (span.attributes for span in spans())
    assert execution[conventions.GEN_AI_TOOL_CALL_ARGUMENTS] == "{}"
    assert execution[conventions.GEN_AI_TOOL_CALL_RESULT] == "read"
    assert json.loads(last[conventions.GEN_AI_SYSTEM_INSTRUCTIONS]) == [
        {"type": "text", "content": "Be brief."}
    ]
    assert json.loads(last[conventions.GEN_AI_INPUT_MESSAGES]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Go"}]},
        {
            "role": "assistant",
            "parts": [{"type": "tool_call", "id": made.id, "name": made.tool, "arguments": {}}],
        },
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": made.id, "response": "read"}]},
    ]
    assert json.loads(last[conventions.GEN_AI_OUTPUT_MESSAGES]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "Done."}], "finish_reason": "stop"}
    ]


def test_the_log_tells_what_happened_with_no_prompt_result_or_key(caplog):
    caplog.set_level(logging.DEBUG, "treadle")
    run_full_of_secrets()
    told = [(record.levelname, record.getMessage()) for record in caplog.records if record.name == "treadle"]
    assert ("WARNING", "openai-chat:first failed (fatal). Falling back to openai-chat:second") in told
    assert any(message.endswith("refund ended as error") for _, message in told)
    assert told[-1][1].endswith(": failed")
    assert SECRET not in caplog.text


def test_by_default_a_run_prints_nothing_and_loads_no_opentelemetry():
    program = """
import sys
from treadle import Agent
from treadle.testing import ScriptedModel
result = Agent([ScriptedModel([]), ScriptedModel(["Fell back."])]).run_sync("Go")
print(result.text, "opentelemetry" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("Fell back. False\n", "")
