"""Fetching, starting and stopping the embedded model, with a tiny untrained one from a hub on loopback."""

import hashlib
import json
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import gguf
import numpy as np
import pytest

from treadle import Agent, Image, Model, ModelError
from treadle.models._local import ensure_server
from treadle.models._local_convert import convert
from treadle.models._local_smollm2 import REVISION

ASK = """
import sys
from treadle import Agent, Model, ModelError
try:
    print(Agent(Model(sys.argv[1], max_output_tokens=3, settings={"temperature": 0})).run_sync("hi").status)
except ModelError as error:
    sys.exit(str(error))
"""


@pytest.fixture(scope="module")
def sources():
    """SmolLM2's files in miniature. All logits are equal, so at temperature 0 it says one token for ever."""
    tokens = ["ab", "<|im_start|>", "<|im_end|>", *gguf.vocab.bytes_to_unicode().values()]
    shapes = {"model.embed_tokens": (len(tokens), 64), "model.norm": (64,)}
    shapes |= {f"model.layers.0.{name}_layernorm": (64,) for name in ("input", "post_attention")}
    shapes |= {f"model.layers.0.self_attn.{name}_proj": (64, 64) for name in "qkvo"}
    shapes |= {f"model.layers.0.mlp.{name}_proj": (64, 64) for name in ("gate", "up", "down")}
    header, size = {}, 0
    for name, shape in shapes.items():
        start, size = size, size + 2 * int(np.prod(shape))
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    encoded = json.dumps(header).encode().ljust(4096)
    config = {
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "hidden_size": 64,
        "intermediate_size": 64,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    tokenizer = {
        "model": {"vocab": {token: number for number, token in enumerate(tokens)}, "merges": ["a b"]},
        "added_tokens": [{"content": token} for token in tokens[1:3]],
    }
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "model.safetensors": len(encoded).to_bytes(8, "little") + encoded + bytes(size),
    }


@pytest.fixture(scope="module")
def tiny(sources, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    for name, data in sources.items():
        (folder / name).write_bytes(data)
    convert(folder, folder / "tiny.gguf", lambda tensors, **_: tensors)
    return folder / "tiny.gguf"


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        files, path = self.server.files, urlsplit(self.path).path
        name = path.rpartition("/")[2]
        if "missing" in path:
            body = b""
        elif "/tree/" in path:
            body = json.dumps(
                [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
            ).encode()
        else:
            body = files.get(name, b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", REVISION)
        self.end_headers()
        return name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        if name in self.server.files:
            self.server.downloads.append(name)
        if name == "model.safetensors":
            self.server.reached_weights.set()
            self.server.flowing.wait()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(sources, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.downloads = dict(sources), []
        server.reached_weights, server.flowing = threading.Event(), threading.Event()
        server.flowing.set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield server
        server.flowing.set()
        server.shutdown()


def start(model="local", script=ASK, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script, model], text=True, **pipes, **options)


def ask(model="local", **options):
    out, err = start(model, **options).communicate()
    return out.strip() or err


def test_the_model_is_fetched_once_and_then_starts_in_silence(hub, tmp_path):
    assert ask() == "truncated"
    hub.files.clear()
    assert start().communicate() == ("truncated\n", "")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_two_first_runs_at_once_share_one_download(hub):
    hub.flowing.clear()
    first = start()
    assert hub.reached_weights.wait(60)
    second = start()
    assert "Waiting for another process" in second.stderr.read(40)
    hub.flowing.set()
    assert [process.communicate()[0] for process in (first, second)] == ["truncated\n"] * 2
    assert hub.downloads.count("model.safetensors") == 1


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_download_ends_at_once_and_leaves_nothing_in_the_way(hub, tmp_path, interruption):
    hub.flowing.clear()
    process = start(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert hub.reached_weights.wait(60)
    process.send_signal(interruption)
    assert process.communicate(timeout=30)[0] == ""
    hub.flowing.set()
    assert ask() == "truncated"
    assert not list(tmp_path.rglob("*.incomplete"))


def test_a_write_that_fails_names_the_folder_and_the_fix(hub, tmp_path):
    error = ask(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
    assert str(tmp_path / "cache") in error
    assert "TREADLE_CACHE" in error
    assert ask() == "truncated"


def test_without_a_network_the_error_says_so(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "Check the connection" in ask()


def test_without_the_extra_the_error_says_how_to_install_it():
    assert "'.[local]'" in ask(script=f"import sys; sys.modules['xllamacpp'] = None\n{ASK}")


@pytest.mark.parametrize(
    ("choice", "file"), [("", "m-Q4_K_M.gguf"), (":f16", "m-F16.gguf"), (":m-BF16.gguf", "m-BF16.gguf")]
)
def test_a_repository_gives_the_chosen_file_alone(hub, tiny, choice, file):
    names = ["mmproj-F16.gguf", "m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf"]
    hub.files = dict.fromkeys(names, tiny.read_bytes())
    assert ask(f"local:owner/m-GGUF{choice}") == "truncated"
    assert hub.downloads == [file]


def test_a_wrong_repository_or_choice_says_what_would_be_right(hub):
    assert "Can't download owner/missing" in ask("local:owner/missing")
    assert "has no GGUF file" in ask("local:owner/m")
    hub.files = {"m-Q8_0-00001-of-00002.gguf": b"x", "m-Q8_0-00002-of-00002.gguf": b"x"}
    assert "one of: m-Q8_0." in ask("local:owner/m:Q2_K")


def test_a_file_that_is_missing_or_no_model_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"no file 'models/absent\.gguf'"):
        Agent("local:models/absent.gguf").run_sync("hi")
    (tmp_path / "page.gguf").write_text("<html>")
    with pytest.raises(ModelError, match=r"can't load .*page\.gguf"):
        Agent(f"local:{tmp_path}/page.gguf").run_sync("hi")


def test_an_image_is_refused_rather_than_ignored(tiny):
    with pytest.raises(ModelError, match="can't see images"):
        Agent(f"local:{tiny}").run_sync(["What is this?", Image(b"\x89PNG")])


def test_a_reply_that_fills_the_window_is_truncated(hub):
    assert ask(script=ASK.replace(", max_output_tokens=3", "")) == "truncated"


def test_one_server_is_shared_and_answers_only_to_its_key(tiny):
    server = ensure_server(str(tiny))
    assert ensure_server(str(tiny)) is server
    assert server.context_tokens == 512
    assert server.api_key not in repr(server)
    address = urlsplit(server.base_url)
    assert address.hostname == "127.0.0.1"
    connection = HTTPConnection(address.netloc)
    connection.request("POST", "/v1/chat/completions", '{"messages": [{"role": "user", "content": "hi"}]}')
    assert connection.getresponse().status == 401
    connection.close()


def test_a_server_that_died_is_replaced(tiny):
    process = ensure_server(str(tiny)).process
    process.kill()
    process.wait()
    model = Model(f"local:{tiny}", max_output_tokens=3, settings={"temperature": 0})
    assert Agent(model).run_sync("hi").status == "truncated"


def test_the_server_ends_with_a_parent_that_is_killed(tiny):
    script = (
        "import sys; from treadle.models._local import ensure_server\n"
        "print(ensure_server(sys.argv[1]).base_url, flush=True); input()"
    )
    with start(str(tiny), script) as parent:
        port = urlsplit(parent.stdout.readline()).port
        parent.kill()
    with pytest.raises(ConnectionError):
        for _ in range(300):
            socket.create_connection(("127.0.0.1", port)).close()
            time.sleep(0.1)
