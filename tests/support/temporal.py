"""A private Temporal development server on loopback, and `treadle worker` processes to put on it.

with Temporal() as temporal, Workers(temporal.address, "agents.py:agent", "queue") as workers:
    workers.start()
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.needs import require
from support.postgres import _free_port


def eventually(look, seconds=30):
    """The first value of `look()` that is true."""
    deadline = time.monotonic() + seconds
    while not (value := look()):
        assert time.monotonic() < deadline, f"Still waiting after {seconds} s."
        time.sleep(0.02)
    return value


def without_temporal_settings():
    """This environment, less whatever points Temporal's tools at a developer's own server."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}
    return kept | {"TEMPORAL_CONFIG_FILE": os.devnull}


class Temporal:
    def __init__(self, *namespaces):
        self._program = require(
            shutil.which("temporal"),
            "temporal is not on PATH. Install it, such as conda-forge's temporalio-cli.",
        )
        self._namespaces = [f"--namespace={name}" for name in namespaces]
        self._port = _free_port()
        self.address = f"127.0.0.1:{self._port}"

    def __enter__(self):
        self._home = Path(tempfile.mkdtemp(prefix="treadle-temporal-"))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._home)

    def start(self):
        with open(self._home / "log", "a") as log:
            self.process = subprocess.Popen(
                [
                    *(self._program, "server", "start-dev", "--headless", "--ip=127.0.0.1"),
                    *(f"--port={self._port}", f"--db-filename={self._home / 'state.db'}"),
                    *("--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=OFF"),
                    *self._namespaces,
                ],
                stdout=log,
                stderr=log,
                env=without_temporal_settings(),
            )
        eventually(self._is_up, 60)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def _is_up(self):
        assert self.process.poll() is None, (self._home / "log").read_text()
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", self._port)):
                return False
        return self.command("operator", "namespace", "describe", "--namespace=default").returncode == 0

    def command(self, *arguments):
        """Run Temporal's own command line against this server."""
        return subprocess.run(
            [self._program, *arguments, f"--address={self.address}"],
            capture_output=True,
            text=True,
            env=without_temporal_settings(),
        )


class Workers:
    """Processes that serve `agent`, a FILE:NAME, with `variables` added to their environment."""

    def __init__(self, address, agent, queue, **variables):
        self._command = [
            sys.executable,
            "-m",
            "treadle",
            "worker",
            agent,
            "--temporal",
            address,
            "--queue",
            queue,
        ]
        self._variables = variables
        self._logs = {}

    def __enter__(self):
        self._home = Path(tempfile.mkdtemp(prefix="treadle-workers-"))
        return self

    def __exit__(self, *_):
        for process in self._logs:
            process.kill()
            process.wait()
            if "PYTEST_CURRENT_TEST" in os.environ:
                print(self.log(process), end="", file=sys.stderr)  # shown if the test failed
        shutil.rmtree(self._home)

    def spawn(self, *arguments, **variables):
        path = self._home / f"{len(self._logs)}.log"
        with open(path, "w") as log:
            environment = without_temporal_settings() | self._variables | variables
            process = subprocess.Popen([*self._command, *arguments], stdout=log, stderr=log, env=environment)
        self._logs[process] = path
        return process

    def start(self, *arguments, **variables):
        """Spawn a worker, and wait until it serves."""
        process = self.spawn(*arguments, **variables)
        eventually(lambda: self.is_serving(process), 60)
        return process

    def is_serving(self, process):
        assert process.poll() is None, self.log(process)
        return "Serving" in self.log(process)

    def log(self, process):
        return self._logs[process].read_text()


def freeze(process):
    process.send_signal(signal.SIGSTOP)


def thaw(process):
    process.send_signal(signal.SIGCONT)
