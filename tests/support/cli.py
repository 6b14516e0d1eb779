"""The `treadle` command as a real process, in a folder and with a journal of its own."""

import json
import os
import shlex
import subprocess
import sys
import time

COMMAND = [sys.executable, "-P", "-m", "treadle"]


def model_flags(server):
    return ["--model", "openai-chat:test", "--base-url", server.base_url()]


class Cli:
    def __init__(self, folder):
        self.folder = folder
        self.journal = folder / "runs.db"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TREADLE_")}
        self.env = {**inherited, "TREADLE_JOURNAL": str(self.journal)}

    def start(self, *args, cwd=None, env=None, **options):
        """A variable that is None in `env` is unset."""
        variables = {name: value for name, value in {**self.env, **(env or {})}.items() if value is not None}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [*COMMAND, *map(str, args)], cwd=cwd or self.folder, env=variables, **{**pipes, **options}
        )

    def __call__(self, *args, input="", **options):
        with self.start(*args, **options) as process:
            try:
                out, err = process.communicate(input.encode(), timeout=90)
            finally:
                process.kill()
        return subprocess.CompletedProcess(args, process.returncode, out.decode(), err.decode())

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)


def printed_command(stderr):
    """The arguments of the first `treadle ...` line, as a shell reads them."""
    line = next(line for line in stderr.splitlines() if line.startswith("  treadle "))
    return shlex.split(line)[1:]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "It never came about."
        time.sleep(0.01)


SHOP = '''
import os, time
from treadle import tool

def _note(line):
    with open("ledger.txt", "a", encoding="utf-8") as ledger:
        ledger.write(line + "\\n")

@tool(effect="destructive")
def refund(order: str) -> str:
    """Pay money back."""
    _note(f"refund {order}")
    return "refunded"

def send(to: str) -> str:
    """Send a letter, and die the first time."""
    _note(f"send {to}")
    if open("ledger.txt").read().count("send") == 1:
        os._exit(9)
    return "sent"

@tool(effect="read")
def nap() -> str:
    """Take a long time."""
    _note("nap")
    time.sleep(60)

@tool(effect="read")
def echo(text: str) -> str:
    """Print the text, and return it."""
    print(text)
    return text
'''


class Shop:
    """A file of tools, which note what they do in the folder that they run in."""

    def __init__(self, folder):
        (folder / "shop.py").write_text(SHOP)
        self.flags = ["--tools", "shop.py"]
        self._ledger = folder / "ledger.txt"

    @property
    def ledger(self):
        return self._ledger.read_text("utf-8").splitlines() if self._ledger.exists() else []
