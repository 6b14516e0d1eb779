"""MCP over HTTP on loopback: the SDK's own server, and one behind a failing gateway."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp_servers import unruly
from support.real_tools import use

from treadle import ConfigError
from treadle.tools import MCP


@contextmanager
def sdk_server(transport, port=0):
    server = MCPServer("sdk", log_level="CRITICAL")

    @server.tool()
    def repeat(text: str, times: int) -> str:
        return text * times

    app = server.sse_app() if transport == "sse" else server.streamable_http_app()
    web = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=0.1))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=web.run, args=[[listener]])
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            web.should_exit = True
            thread.join()


@pytest.mark.parametrize(("transport", "path"), [("http", "mcp"), ("sse", "sse")])
def test_the_sdks_server_works_with_results_over_a_megabyte(tmp_path, transport, path):
    with sdk_server(transport) as port:
        entry = {"type": transport, "url": f"http://127.0.0.1:{port}/{path}"}
        (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"sdk": entry}}))
        with MCP.from_config(tmp_path / "mcp.json") as server:
            assert use(server, "repeat", text="é", times=3).result == "ééé"
            assert use(server, "repeat", text="a", times=2**21).result.startswith("aaaa")


def test_a_server_that_forgot_the_session_is_a_plain_failure_and_then_reconnected():
    with sdk_server("http") as port:
        list(server := MCP.http(f"http://127.0.0.1:{port}/mcp"))
    with sdk_server("http", port), server:
        assert [use(server, "repeat", text="a", times=1).outcome for _ in range(2)] == ["error", "ok"]


class Gateway(BaseHTTPRequestHandler):
    """Passes each request on, and then answers a call as its arguments say."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        fault = (request.get("params") or {}).get("arguments", {})
        if self.headers["Authorization"] != "Bearer key":
            return self.send_error(401)
        body = json.dumps(unruly.answer(request, self.server.log)) if "id" in request else ""
        if not fault.get("drop"):
            self.send_response(fault.get("status", 200 if body else 202))
            self.send_header("Content-Type", fault.get("type", "application/json"))
            self.end_headers()
            self.wfile.write(fault.get("body", body).encode())
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def gateway(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server:
        server.log, server.url = (
            tmp_path / "calls.log",
            f"http://127.0.0.1:{server.server_port}/mcp?key=hunter2",
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ({}, "ok"),
        ({"status": 429, "body": ""}, "error"),
        ({"status": 504, "body": ""}, "unknown"),
        ({"status": 202, "body": ""}, "unknown"),
        ({"body": "{"}, "unknown"),
        ({"type": "text/html"}, "unknown"),
        ({"type": "text/event-stream", "body": ""}, "unknown"),
        ({"drop": True}, "unknown"),
    ],
    ids=str,
)
def test_a_write_is_unknown_unless_it_was_plainly_answered_and_is_sent_once(gateway, fault, outcome):
    with MCP.http(gateway.url, {"Authorization": "Bearer key"}) as server:
        done = use(server, "append", **fault)
        assert (done.outcome, "hunter2" in done.result) == (outcome, False)
        assert use(server, "echo").outcome == "ok"
    assert gateway.log.read_text().split() == ["append", "echo"]


def test_a_write_that_could_not_connect_is_a_plain_failure(gateway):
    with MCP.http(gateway.url, {"Authorization": "Bearer key"}) as server:
        list(server)
        gateway.shutdown()
        gateway.server_close()
        assert [use(server, "append").outcome for _ in range(2)] == ["error", "error"]


def test_spaces_around_a_pasted_key_do_no_harm(gateway):
    with MCP.http(gateway.url, {"Authorization": " Bearer key "}) as server:
        assert use(server, "echo").outcome == "ok"


def test_a_refused_key_is_named_as_the_cause(gateway):
    with pytest.raises(ConfigError, match="HTTP 401; check the `headers`") as caught:
        list(MCP.http(gateway.url))
    assert "hunter2" not in str(caught.value)
