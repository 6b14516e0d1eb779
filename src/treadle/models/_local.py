"""The embedded model: llama.cpp's server in a child process, on loopback, behind a random key.

A `spec` is what follows `local:` in a model's name: nothing for the default model, a path to a GGUF file,
or a Hugging Face repository of such files, with `:QUANTISATION` or `:FILE` if wanted.
"""

import asyncio
import atexit
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

import platformdirs

from treadle.core._errors import ConfigError, missing_extra
from treadle.core._exchange import Fault, Reply, Request
from treadle.core._messages import Message, Results, User
from treadle.models import _local_smollm2 as smollm2
lazy from treadle.models._local_fetch import fetch

_EXTRA_MODULES = ("xllamacpp", "gguf", "huggingface_hub")
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)|\w[\w.-]*/\w[\w.-]*:.+")
_MOST_CONTEXT_TOKENS = 16_384  # memory for the whole window is taken at the start


@dataclass(frozen=True)
class LocalServer:
    """A running server. It speaks `openai-chat`, `openai-responses` and `anthropic`."""

    base_url: str
    api_key: str = field(repr=False)
    context_tokens: int
    process: subprocess.Popen[bytes] = field(repr=False)


_servers: dict[str, LocalServer] = {}
_locks: dict[str, threading.Lock] = {}


def ensure_server(spec: str) -> LocalServer:
    """This process's server for `spec`. The first call fetches the model if need be, and starts it."""
    with _locks.setdefault(spec, threading.Lock()):
        if server := _running(spec):
            return server
        if not all(map(find_spec, _EXTRA_MODULES)):
            raise missing_extra("The embedded model", "local")
        options = {"context_tokens": _MOST_CONTEXT_TOKENS} if spec else smollm2.server_options()
        server = _servers[spec] = _launch(_model_file(spec), options)
        return server


async def wait_for_server(spec: str) -> LocalServer:
    """`ensure_server`, in a daemon thread: the loop's own threads would make Ctrl-C wait for a download."""
    if server := _running(spec):
        return server
    started: Future[LocalServer] = Future()
    started.set_running_or_notify_cancel()

    def start() -> None:
        try:
            started.set_result(ensure_server(spec))
        except Exception as error:
            started.set_exception(error)

    threading.Thread(target=start, name="treadle-local", daemon=True).start()
    return await asyncio.wrap_future(started)


async def send_local(spec: str, request: Request, send: Callable[[Request], Awaitable[Reply]]) -> Reply:
    """Make one attempt through `send`, in the form that the server and the model need."""
    if any(map(_has_image, request.messages)):
        raise Fault("The embedded model can't see images. Use a model that can.", "fatal")
    if named := tuple(tool for tool in request.tools if tool.name == request.tool_choice):
        request = request.replace(tools=named, tool_choice="required")  # llama.cpp takes no name there
    if spec:
        return await send(request)
    request = smollm2.adapt(request)
    return smollm2.judge(request, await send(request))


def _has_image(message: Message) -> bool:
    if isinstance(message, Results):
        return any(result.images for result in message.results)
    return isinstance(message, User) and not all(isinstance(part, str) for part in message.parts)


def _running(spec: str) -> LocalServer | None:
    server = _servers.get(spec)
    return server if server and server.process.poll() is None else None


def _model_file(spec: str) -> Path:
    if spec:
        if os.path.isfile(path := os.path.expanduser(spec)):
            return Path(path)
        if not _REPOSITORY.fullmatch(spec):
            raise ConfigError(
                f"There is no file {spec!r}. After `local:`, give the path of a .gguf file, or a Hugging "
                "Face repository as OWNER/NAME or OWNER/NAME:QUANTISATION."
            )
    cache = Path(os.environ.get("TREADLE_CACHE") or platformdirs.user_cache_dir("treadle")).expanduser()
    folder = cache / "models" / (quote(spec, safe="") or smollm2.FOLDER)
    if not (files := sorted(folder.rglob("*.gguf"))):
        fetch(spec, folder)
        files = sorted(folder.rglob("*.gguf"))
    return files[0]  # llama.cpp finds a model's other files from its first


def _launch(model: Path, options: dict[str, Any]) -> LocalServer:
    """Start the server apart, so that its output, its signal handlers and its crashes stay its own."""
    api_key = secrets.token_urlsafe(32)
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("_local_server.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
            start_new_session=True,  # Ctrl-C ends a turn of a chat, not the server
        )
        atexit.register(_stop, process)
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps({"path": str(model), "api_key": api_key, **options}).encode() + b"\n")
        if answer := process.stdout.readline():
            address, context_tokens = json.loads(answer)
            return LocalServer(f"{address}/v1", api_key, context_tokens, process)
        _stop(process)
        log.seek(0)
        complaint = log.read()[-1000:].decode(errors="replace")
        raise ConfigError(
            f"llama.cpp can't load {model}. Check that it is a whole GGUF file and fits in memory; a "
            f"downloaded one is fetched again once deleted.\n{complaint}".strip()
        )


def _stop(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()
