"""A process at a real pseudo-terminal, with a person who waits for text and types."""

import os
import re
import select
import struct
import time

import pytest

fcntl = pytest.importorskip("fcntl", reason="pseudo-terminals need a POSIX system")
termios = pytest.importorskip("termios")

CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"


class Terminal:
    def __init__(self, cli, *args, columns=80, env=None):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
        self.process = cli.start(
            *args,
            env={
                "TERM": "xterm",
                "PROMPT_TOOLKIT_NO_CPR": "1",
                "COLUMNS": None,
                "NO_COLOR": None,
                **(env or {}),
            },
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        self.raw = b""
        self._seen = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    @property
    def text(self):
        """All that was written, without colours and cursor moves."""
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]?|\r", "", self.raw.decode(errors="ignore"))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, wanted):
        """Wait for `wanted`, and give what came since the last wait, up to its end."""
        deadline = time.monotonic() + 60
        while (at := self.text.find(wanted, self._seen)) < 0:
            assert self._read(deadline), f"{wanted!r} never came:\n{self.text}"
        start, self._seen = self._seen, at + len(wanted)
        return self.text[start : self._seen]

    def wait(self):
        deadline = time.monotonic() + 60
        while self._read(deadline):
            pass
        return self.process.wait(5)

    def _read(self, deadline):
        if not select.select([self._master], [], [], max(0, deadline - time.monotonic()))[0]:
            return False
        try:
            chunk = os.read(self._master, 65536)
        except OSError:
            return False
        self.raw += chunk
        return bool(chunk) and time.monotonic() < deadline
