"""One attempt over HTTP: waits, timeouts, and connections across loops, threads and processes."""

import asyncio
import os
import shutil
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest
from support.needs import require
from support.replies import render
from support.server import PROTOCOLS, Drop, Fail, Raw, Say, Server

from treadle.core._exchange import Fault, Request
from treadle.core._messages import User
from treadle.models._model import Model
from treadle.models._retry import retry_delay_s


async def ask(model, on_deltas=None, prompt="Hello"):
    return await model.send(model.prepare(Request((User((prompt,)),))), on_deltas=on_deltas)


async def fault_from(step, on_deltas=None, **options):
    with Server([step]) as server, pytest.raises(Fault) as caught:
        await ask(server.model(**options), on_deltas)
    return caught.value


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


def ignore(deltas):
    pass


def test_delays_grow_from_under_a_second_and_jitter_only_adds():
    delays = [retry_delay_s(Fault("", "passing"), failures) for failures in (1, 2, 3, 4, 10**6)]
    assert delays == sorted(delays)
    assert 0 < delays[0] < 1
    assert delays[-1] <= 10
    assert all(7 <= retry_delay_s(Fault("", "rate_limit", retry_after_s=7), 1) < 8 for _ in range(50))


@pytest.mark.parametrize(
    "fault", [Fault("", "fatal"), Fault("", "overflow"), Fault("", "rate_limit", retry_after_s=61)]
)
def test_what_a_short_wait_can_not_mend_is_not_retried(fault):
    assert retry_delay_s(fault, 1) is None


@pytest.mark.parametrize(
    ("headers", "wait_s"),
    [
        ({"Retry-After": "2.5"}, 2.5),
        ({"Retry-After": "9", "retry-after-ms": "250"}, 0.25),
        *(({"Retry-After": nonsense}, None) for nonsense in ("soon", "-1", "nan", "inf", "")),
    ],
)
async def test_the_vendors_wait_is_read_from_the_headers(headers, wait_s):
    assert (await fault_from(Fail(429, headers=headers))).retry_after_s == wait_s


async def test_the_wait_may_be_a_date():
    fault = await fault_from(Fail(503, headers={"Retry-After": formatdate(time.time() + 300, usegmt=True)}))
    assert 280 < fault.retry_after_s <= 300


async def test_a_date_that_names_no_zone_is_not_read_as_local_time():
    date = time.asctime(time.gmtime(time.time() + 300))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", "JST-9")
            time.tzset()
            fault = await fault_from(Fail(503, headers={"Retry-After": date}))
    finally:
        time.tzset()
    assert 280 < fault.retry_after_s <= 300


@pytest.mark.parametrize(("status", "advice", "kind"), [(500, "false", "fatal"), (400, "true", "passing")])
async def test_the_vendors_advice_on_retrying_is_obeyed(status, advice, kind):
    assert (await fault_from(Fail(status, headers={"x-should-retry": advice}))).kind == kind


async def test_a_refused_connection_was_not_billed_and_a_broken_one_may_have_been():
    with socket.socket() as unheard, pytest.raises(Fault, match="Can't connect") as refused:
        unheard.bind(("127.0.0.1", 0))
        await ask(Model("vllm:m", base_url=f"http://127.0.0.1:{unheard.getsockname()[1]}"))
    assert (refused.value.kind, refused.value.billed) == ("passing", False)
    for step in (Drop(), Say("Hi", cut="reset"), Raw("not gzip", headers={"Content-Encoding": "gzip"})):
        fault = await fault_from(step)
        assert (fault.kind, fault.billed) == ("passing", True)


@pytest.mark.parametrize("step", [Say("Hi", delay=60), Say("Hi", cut="stall")])
@pytest.mark.parametrize("on_deltas", [None, ignore])
async def test_a_stalled_response_times_out(step, on_deltas):
    fault = await fault_from(step, on_deltas, timeout=0.1)
    assert (fault.kind, fault.billed) == ("passing", True)
    assert "timed out" in str(fault)


async def test_a_stream_that_keeps_coming_may_outlast_the_timeout():
    with Server([Say("word " * 25, gap=0.04)]) as server:
        assert (await ask(server.model(timeout=0.8), ignore)).stop == "end"


async def test_signs_of_life_do_not_keep_a_stalled_stream_open():
    fault = await fault_from(Raw([": alive\n\ndata: {}\n\n"] * 10**6), ignore, timeout=0.2)
    assert "timed out" in str(fault)


async def test_a_stream_is_over_at_its_end_marker_though_the_server_keeps_it_open():
    with Server([Raw(render("openai-chat", Say("Hi"), True) + [": alive\n\n"] * 10**7)]) as server:
        assert (await ask(server.model(timeout=5), ignore)).message.text == "Hi"


async def test_cancelling_frees_the_connection_at_once():
    with Server([Say("Hi", cut="stall")] * 200 + ["Done"]) as server:
        model, heard = server.model(), set()
        tasks = [asyncio.create_task(ask(model, lambda _, n=n: heard.add(n))) for n in range(200)]
        await until(lambda: len(heard) == 200)  # so nothing caps them at 100
        for task in tasks:
            task.cancel()
        await until(lambda: server.active == server.connections == 0)
        assert (await ask(model)).message.text == "Done"


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_models_made_for_each_request_share_a_connection(protocol):
    with Server(lambda _: "Hi") as server:
        for on_deltas in (None, ignore, None, ignore):
            await ask(server.model(protocol), on_deltas)
    assert len({seen.peer for seen in server.requests}) == 1


async def test_a_connection_that_the_server_closed_while_the_loop_was_blocked_is_not_used():
    with Server(["One", "Two"]) as server:
        model = server.model()
        await ask(model)
        server.close_connections()
        time.sleep(0.06)
        assert (await ask(model)).message.text == "Two"


@pytest.mark.filterwarnings("error")
async def test_a_large_request_arrives_whole():
    with Server(["Hi"]) as server:
        await ask(server.model(), prompt="x" * 3_000_000)
    assert server.requests[0].prompts == ["x" * 3_000_000]


def test_one_model_serves_many_threads_and_each_loop_closes_its_connections():
    with Server(lambda seen: seen.prompts[0]) as server, ThreadPoolExecutor(8) as threads:
        model = server.model()
        texts = threads.map(lambda n: asyncio.run(ask(model, prompt=str(n))).message.text, range(40))
        assert list(texts) == [str(n) for n in range(40)]
        asyncio.run(until(lambda: server.connections == 0))


PROGRAM = """
import asyncio, gc, os, sys, threading
from treadle.core._exchange import Request
from treadle.core._messages import User
from treadle.models._model import Model

model = Model("vllm:m", base_url=sys.argv[1])
async def ask():
    print((await model.send(model.prepare(Request((User(("Hello",)),))))).message.text, flush=True)
"""
ENDINGS = {
    "two runs": "asyncio.run(ask()); asyncio.run(ask())",
    "a loop on a daemon thread": """
loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()
for _ in range(2):
    asyncio.run_coroutine_threadsafe(ask(), loop).result()
""",
    "loops closed without shutting down": """
import warnings; warnings.simplefilter("ignore", ResourceWarning)
for _ in range(2):
    loop = asyncio.new_event_loop(); loop.run_until_complete(ask()); loop.close(); gc.collect()
""",
}


def run_program(server, ending):
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", PROGRAM + ending, server.url]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_program_exits_in_silence_however_its_loops_end(ending):
    with Server(["One", "Two"]) as server:
        done = run_program(server, ENDINGS[ending])
    assert (done.stdout, done.stderr, done.returncode) == ("One\nTwo\n", "", 0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_neither_uses_nor_closes_its_parents_connection():
    ending = """
with asyncio.Runner() as runner:
    runner.run(ask())
    if os.fork() == 0:
        asyncio.run(ask()); gc.collect(); os._exit(0)
    os.wait()
    runner.run(ask())
"""
    with Server(["One", "Two", "Three"]) as server:
        assert run_program(server, ending).stdout == "One\nTwo\nThree\n"
    before, child, after = (seen.peer for seen in server.requests)
    assert before == after != child


async def test_the_proxy_is_the_one_named_when_the_model_was_made(monkeypatch):
    with Server(["Hi"]) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        model = Model("vllm:m", base_url="http://models.invalid/v1")
        monkeypatch.delenv("http_proxy")
        await ask(model)
    assert proxy.requests[0].headers["Host"] == "models.invalid"


async def test_loopback_is_never_proxied(monkeypatch):
    with Server(["Proxy"]) as proxy, Server(["Direct"]) as server:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert (await ask(server.model())).message.text == "Direct"


async def test_a_certificate_is_trusted_only_through_the_usual_variable(tmp_path, monkeypatch):
    require(shutil.which("openssl"), "the openssl program, from the system's packages")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with Server(["Hi"], ssl=context) as server:
        with pytest.raises(Fault, match="SSL_CERT_FILE") as caught:
            await ask(server.model())
        assert caught.value.kind == "fatal"
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert (await ask(server.model())).message.text == "Hi"
