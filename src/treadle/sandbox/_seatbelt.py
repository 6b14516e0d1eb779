"""Confinement on macOS, by `sandbox-exec`. It has not been run on a Mac; the probe decides if it is used."""

import os
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from treadle.sandbox._group import ProcessGroup
from treadle.sandbox._paths import within
from treadle.sandbox._policy import Confined, Policy
from treadle.sandbox._survey import Survey

_SYSTEM = """
    /bin /sbin /usr /System/Library /System/Cryptexes /System/Volumes/Preboot/Cryptexes /Library/Developer
    /Library/Frameworks /Applications/Xcode.app /opt/homebrew /private/var/select /private/var/db/timezone
    /private/etc/ssl /private/etc/hosts
"""
_BASE = """
(version 1)
(deny default)
(allow process-fork process-exec file-read-metadata)
(allow signal process-info* (target same-sandbox))
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "kern.os") (sysctl-name "kern.hostname"))
(allow sysctl-read (sysctl-name "kern.version") (sysctl-name "kern.argmax") (sysctl-name "kern.usrstack64"))
(allow file-read* (literal "/") (literal "/dev/random") (literal "/dev/urandom") (literal "/dev/zero"))
(allow file-read* file-write-data (literal "/dev/null") (subpath "/dev/fd"))
"""
_NETWORK = """
(allow system-socket)
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip))
(allow mach-lookup (global-name "com.apple.trustd.agent"))
"""


class Seatbelt(Confined):
    program = "sandbox-exec"
    fix = "Run Treadle outside any other sandbox, or on Linux with bubblewrap."

    def __init__(self, program: str, policy: Policy, survey: Survey, argv: list[str]) -> None:
        with ExitStack() as stack:
            scratch = os.path.realpath(stack.enter_context(tempfile.TemporaryDirectory(prefix="treadle-")))
            group = ProcessGroup()
            stack.callback(group.kill)
            self.process = subprocess.Popen(
                [program, *profile_options(policy, survey, scratch), *argv],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=policy.workspace,
                env=policy.environment(scratch),
                process_group=group.id,
            )
            self._cleanup = stack.pop_all()

    @staticmethod
    def online_test(port: int) -> str:
        return f"/usr/bin/nc -z 127.0.0.1 {port} 2>/dev/null"

    def excess(self) -> None:
        return None

    def end(self) -> None:
        self._cleanup.close()
        self.process.wait()


def profile_options(policy: Policy, survey: Survey, scratch: str) -> list[str]:
    """The profile, whose later rules win. Paths go in as parameters, so that no name is read as a rule."""
    paths: list[str] = []

    def rules(action: str, subjects: Iterable[str], match: str = "subpath") -> Iterable[str]:
        for path in subjects:
            paths.append(path)
            yield f'({action} ({match} (param "P{len(paths)}")))'

    frozen = [*survey.frozen, *(path for path in policy.read.values() if within(path, [policy.workspace]))]
    above = {str(folder) for path in (*frozen, *survey.hidden) for folder in Path(path).parents}
    profile = [
        _BASE + (_NETWORK if policy.network else ""),
        *rules("allow file-read* file-map-executable", [*_SYSTEM.split(), *policy.roots, scratch]),
        *rules("allow file-write*", [scratch, policy.workspace] if policy.write else [scratch]),
        *rules("deny file-write*", frozen),
        *rules("deny file-write-unlink", [*above, *survey.links], "literal"),
        *rules("deny file-read-data file-write*", survey.hidden),
    ]
    return [*(f"-DP{number}={path}" for number, path in enumerate(paths, 1)), "-p", "\n".join(profile)]
