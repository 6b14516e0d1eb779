"""The process that runs llama.cpp's server. It is started as a script, and imports nothing of Treadle.

It reads one line of JSON settings, answers with one line that gives its address and context size, and
exits when its input closes, which is when its parent has gone, however that came about.
"""

import json
import os
import sys
import threading
from http.client import HTTPConnection
from typing import Any


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent).start()
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever llama.cpp prints belongs in the log
    try:
        server = _start(**settings)
        address = server.listening_address
        print(json.dumps([address, _context_tokens(address, settings["api_key"])]), file=answer, flush=True)
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    threading.Event().wait()


def _exit_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


def _start(
    path: str,
    api_key: str,
    context_tokens: int,
    template: str = "",
    temperature: float | None = None,
    output_tokens: int = -1,
) -> Any:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # or idle threads spin
    import xllamacpp  # type: ignore[import-untyped]

    params = xllamacpp.CommonParams()
    params.model.path = path
    params.hostnames = ["127.0.0.1"]
    params.api_keys = [api_key]
    params.ui = params.endpoint_slots = False
    params.verbosity = 1  # errors only
    params.warmup = False
    params.cache_ram_mib = 1024  # for the prompts of conversations that take turns
    params.n_ctx = context_tokens
    params.n_predict = output_tokens
    params.chat_template = template
    if temperature is not None:
        params.sampling.temp = temperature
    return xllamacpp.Server(params)


def _context_tokens(address: str, api_key: str) -> Any:
    """The size that the server settled on, which is no more than the model was trained for."""
    connection = HTTPConnection(address.removeprefix("http://"))
    connection.request("GET", "/props", headers={"Authorization": f"Bearer {api_key}"})
    return json.load(connection.getresponse())["default_generation_settings"]["n_ctx"]


if __name__ == "__main__":
    main()
