"""Finding this system's way of confining a command, and seeing that it really holds."""

import functools
import os
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from treadle.core._errors import ConfigError
from treadle.sandbox._bubblewrap import Bubblewrap
from treadle.sandbox._policy import Confined, Policy
from treadle.sandbox._seatbelt import Seatbelt
from treadle.sandbox._supervise import supervise
from treadle.sandbox._survey import SandboxError, Survey, Surveyor

Launcher = Callable[[Policy, Survey, list[str]], Confined]

_BACKENDS: dict[str, type[Confined]] = {"linux": Bubblewrap, "darwin": Seatbelt}
_CHECKS = """
exec 2>/dev/null
cat "$1/outside" >/dev/null && echo "a command can read outside its workspace"
[ -n "$(cat "$1/workspace/.env")" ] && echo "a command can read .env files"
(: > "$1/workspace/new") && echo "a command can write in a read-only workspace"
kill -0 "$2" && [ "$2" != $$ ] && [ "$2" != "$PPID" ] && echo "a command can signal other processes"
{online} && echo "a command can reach the network"
cat "$1/workspace/inside"
"""


def proven_launcher() -> Launcher:
    """A launcher whose confinement was seen to hold, once for each process. Otherwise a ConfigError."""
    backend = _BACKENDS.get(sys.platform)
    if backend is None:
        raise _refusal(f"There is no sandbox for {sys.platform}", "Use Linux (WSL 2 will do) or macOS.")
    program = shutil.which(backend.program)
    if program is None:
        raise _refusal(f"There is no {backend.program} on the PATH", backend.fix)
    return _probe(backend, os.path.abspath(program))


@functools.cache
def _probe(backend: type[Confined], program: str) -> Launcher:
    launcher = functools.partial(backend, program)
    with tempfile.TemporaryDirectory() as temporary, socket.create_server(("127.0.0.1", 0)) as listener:
        folder = Path(temporary).resolve()
        (folder / "workspace").mkdir()
        for name in ("outside", "workspace/inside", "workspace/.env"):
            (folder / name).write_text("seen")
        policy = Policy(str(folder / "workspace"), timeout_s=20)
        checks = _CHECKS.format(online=backend.online_test(listener.getsockname()[1]))
        argv = ["/bin/sh", "-c", checks, "sh", str(folder), str(os.getpid())]
        try:
            start = functools.partial(launcher, policy, Surveyor(policy.roots).survey())
            ending = supervise(start, policy, argv, threading.Event())
        except SandboxError as error:
            raise _refusal(str(error), backend.fix) from None
    if ending.output != "seen":
        faults = ending.stopped or "; ".join(ending.output.removesuffix("seen").splitlines())
        raise _refusal(f"Under {program}, {faults or 'a command cannot read its workspace'}", backend.fix)
    return launcher


def _refusal(cause: str, fix: str) -> ConfigError:
    return ConfigError(f"Shell refuses to run commands unconfined. {cause.rstrip('.')}. {fix}")
