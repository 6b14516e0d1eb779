"""An MCP server that misbehaves on request: `unruly.py LOG [MODE]`. Each call's name is added to LOG.

It uses no SDK, so that it starts quickly and can break the protocol.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time

HINTS = {
    "echo": {"readOnlyHint": True},
    "append": {"destructiveHint": False},
    "put": {"destructiveHint": False, "idempotentHint": True},
    "delete": {"idempotentHint": True},
}
NAMES = [*HINTS, "docs.find", "docs_find", "pid", "env", "reply", "refuse", "sleep", "die", "freeze", "print"]


def answer(request, log, mode=""):
    method, params = request["method"], request.get("params") or {}
    if method == "server/discover" and mode == "modern":
        body = {"result": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}}
    elif method == "initialize" and mode != "modern":
        info = {"name": "unruly", "version": "1"}
        version = params["protocolVersion"]
        body = {"result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info}}
    elif method == "tools/list":
        body = {"result": page(int(params.get("cursor") or 0), mode)}
    elif method == "tools/call" and params["name"] != "refuse":
        with open(log, "a") as file:
            print(params["name"], file=file)
        body = {"result": call(params["name"], params.get("arguments") or {})}
    else:
        body = {"error": {"code": -32602, "message": "Not today"}}
    if mode == "modern" and "result" in body:
        body["result"] |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    return {"jsonrpc": "2.0", "id": request["id"], **body}


def page(start, mode):
    schema = {"type": "object", "additionalProperties": True}
    tools = [{"name": name, "inputSchema": schema, "annotations": HINTS.get(name)} for name in NAMES]
    if mode == "bad-schema":
        tools[0]["inputSchema"] = {"type": "object", "properties": {"a": {"type": "strnig"}}}
    following = "5" if mode == "endless" else str(start + 5) if start + 5 < len(tools) else None
    return {"tools": tools[start : start + 5], "nextCursor": following}


def call(name, arguments):
    if name == "reply":
        return json.loads(arguments["json"])
    if name == "die":
        print("out of \x1b[31mcheese", file=sys.stderr, flush=True)
        os._exit(3)
    if name == "print":
        for _ in range(arguments["times"]):
            sys.stdout.buffer.write(arguments["text"].encode("latin-1") * arguments.get("repeat", 1))
            sys.stdout.flush()
    time.sleep(600 if name == "freeze" else arguments.get("seconds", 0))
    value = {"pid": os.getpid(), "env": dict(os.environ)}.get(name, [name, arguments])
    return {"content": [{"type": "text", "text": json.dumps(value)}]}


def serve(log, mode=""):
    def reply(request):
        os.write(1, json.dumps(answer(request, log, mode)).encode() + b"\n")

    if mode == "exit":
        sys.exit("no licence key")
    if mode == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sh", "-c", "sleep 600; :", log])
    print("Starting up", file=sys.stderr)
    for line in sys.stdin:
        if "id" not in (request := json.loads(line)) or mode == "mute":
            continue
        if (request.get("params") or {}).get("name") == "sleep":
            threading.Thread(target=reply, args=[request], daemon=True).start()
        else:
            reply(request)
    if mode == "stubborn":
        time.sleep(600)


if __name__ == "__main__":
    serve(*sys.argv[1:])
