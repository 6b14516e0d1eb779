"""The `treadle` command as a real process, in a folder and with a journal of its own."""

import json
import os
import subprocess
import sys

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
