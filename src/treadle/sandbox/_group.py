"""Processes that end when we do, even if we are killed."""

import os
import signal
import subprocess
from contextlib import suppress

_WATCHER = "trap '' HUP INT TERM TSTP TTIN TTOU; read _; kill -KILL 0"


class ProcessGroup:
    """A POSIX process group, to be joined with `Popen(process_group=group.id)`.

    Its leader waits on a pipe that only we hold, and kills the group when the kernel closes our end.
    """

    def __init__(self) -> None:
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHER],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},
            process_group=0,
        )
        self.id = self._leader.pid

    def send(self, number: int) -> None:
        if self._leader.returncode is None:  # until the leader is reaped, the id can't be another's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.id, number)

    def kill(self) -> None:
        if self._leader.returncode is None:
            self.send(signal.SIGKILL)
            self._leader.communicate()
