"""Running commands under one policy."""

import asyncio
import functools
import os
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from treadle.sandbox._paths import parent_of, within
from treadle.sandbox._policy import Policy
from treadle.sandbox._probe import proven_launcher
from treadle.sandbox._supervise import Ending, supervise
from treadle.sandbox._survey import Surveyor


class Sandbox:
    """Serves any number of threads and event loops. A ConfigError where confinement doesn't hold."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._launcher = proven_launcher()
        self._surveyor = Surveyor(policy.roots)

    async def run(self, argv: list[str]) -> Ending:
        """Run a program, or raise SandboxError. Cancelling returns only once all its processes are gone."""
        stop = threading.Event()
        # A thread of its own, so that long commands can't use up the event loop's few.
        executor = ThreadPoolExecutor(1, "treadle-sandbox")
        ending = asyncio.wrap_future(executor.submit(self._run, argv, stop))
        executor.shutdown(wait=False)
        try:
            return await asyncio.shield(ending)
        except asyncio.CancelledError:
            stop.set()
            with suppress(Exception):
                await ending
            raise

    def _run(self, argv: list[str], stop: threading.Event) -> Ending:
        survey = self._surveyor.survey()
        if stop.is_set():
            return Ending("", 1, "it was cancelled")
        ending = supervise(functools.partial(self._launcher, self.policy, survey), self.policy, argv, stop)
        for link, target in survey.links.items():
            if self.policy.write and within(link, [self.policy.workspace]):
                ending = ending._replace(output=ending.output + _restore(link, target))
        return ending


def _restore(link: str, target: str) -> str:
    """Put a link back, with a note, if it was changed. Unlike a file, it can't be guarded by a mount."""
    with suppress(OSError):
        if os.readlink(link) == target:
            return ""
    try:
        with parent_of(link) as (parent, name):
            with suppress(FileNotFoundError):
                aside = f"{name}.rejected-{secrets.token_hex(4)}"
                os.rename(name, aside, src_dir_fd=parent, dst_dir_fd=parent)
            os.symlink(target, name, dir_fd=parent)
    except OSError as error:
        return f"\n[{link} may not change, but could not be put back: {error.strerror}]"
    return f"\n[{link} may not change, and was put back]"
