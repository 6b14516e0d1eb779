"""Seeing one confined command through, within its limits."""

import os
import selectors
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from treadle.sandbox._policy import MAX_FILE_BYTES, MAX_TASKS, Confined, Policy
from treadle.sandbox._survey import SandboxError

MAX_OUTPUT_BYTES = 32 * 2**20

# Both ends fit in a result of the default size. A build or a test run has its verdict at the end.
_HEAD_BYTES, _TAIL_BYTES = 20_000, 15_000
_WATCH_S = 0.05

# The limits are set inside, where they count the command's processes alone. A shell calls the last one
# -u or -p. The mark tells a command's failure from the sandbox's, and if we have died it can't be
# written, so nothing starts unwatched. The command comes as "$@", which the shell doesn't interpret.
_MARK = b"\x01"
_LAUNCHER = """
{{ ulimit -c 0; ulimit -d {data_kb}; ulimit -f {blocks}
  ulimit -u {tasks} || ulimit -p {tasks}; }} 2>/dev/null
printf '\\001' && (exec "$@")
exit $?
"""


class Ending(NamedTuple):
    """How a command ended. `stopped` says why we killed it, if we did."""

    output: str
    status: int
    stopped: str | None


def supervise(
    start: Callable[[list[str]], Confined], policy: Policy, argv: list[str], stop: threading.Event
) -> Ending:
    """Run `argv` until it ends, passes a limit or `stop` is set. No process of it is left afterwards."""
    launcher = _LAUNCHER.format(
        data_kb=policy.memory_mb * 1024, blocks=MAX_FILE_BYTES // 512, tasks=4 * MAX_TASKS
    )
    try:
        command = start(["/bin/sh", "-c", launcher, "sh", *argv])
    except OSError as error:
        raise SandboxError(f"The sandbox did not start: {error}") from None
    assert command.process.stdout is not None
    with command.process.stdout as pipe:
        output = _Output(pipe.fileno())
        try:
            stopped = _watch(command, output, policy.timeout_s, stop)
        finally:
            command.end()
        while output.read() and output.size <= MAX_OUTPUT_BYTES:
            pass
    if not output.started and stopped is None:
        raise SandboxError(f"The sandbox did not start: {output.text().strip()}")
    return Ending(output.text(), command.process.returncode, stopped)


def _watch(command: Confined, output: _Output, timeout_s: float, stop: threading.Event) -> str | None:
    began = checked = time.monotonic()
    with selectors.PollSelector() as selector:
        selector.register(output.pipe, selectors.EVENT_READ)
        while not stop.is_set():
            if selector.select(_WATCH_S) and not output.read():
                command.process.wait()  # the launcher holds the pipe to its last moment
                return None
            if output.size > MAX_OUTPUT_BYTES:
                return f"it printed over {MAX_OUTPUT_BYTES >> 20} MB"
            if (now := time.monotonic()) - checked < _WATCH_S:
                continue
            if command.process.poll() is not None:
                return None
            if now - began > timeout_s:
                return f"it timed out after {timeout_s:g} s"
            if output.started and (excess := command.excess()):
                return excess
            checked = now
    return "it was cancelled"


class _Output:
    """The two ends of what comes through a pipe."""

    def __init__(self, pipe: int) -> None:
        os.set_blocking(pipe, False)
        self.pipe = pipe
        self.size = 0
        self.started = False
        self._head = self._tail = b""

    def read(self) -> bool:
        """Take what is waiting. False if there was nothing."""
        try:
            chunk = os.read(self.pipe, 2**16)
        except BlockingIOError:
            return False
        if not chunk:
            return False
        if not self.started and _MARK in chunk:
            self.started, chunk = True, chunk.replace(_MARK, b"", 1)
        self.size += len(chunk)
        room = _HEAD_BYTES - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[room:])[-_TAIL_BYTES:]
        return True

    def text(self) -> str:
        missing = self.size - len(self._head) - len(self._tail)
        gap = f"\n[{missing:,} bytes left out]\n".encode() if missing else b""
        return (self._head + gap + self._tail).decode(errors="replace")
