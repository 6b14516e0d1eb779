"""Confinement on Linux: namespaces set up by bubblewrap, and a watch on what the command uses."""

import functools
import glob
import json
import os
import re
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from treadle.sandbox._paths import HANDLE_ONLY, open_exactly, within
from treadle.sandbox._policy import MAX_TASKS, Confined, Policy
from treadle.sandbox._seccomp import compile_filter
from treadle.sandbox._survey import SandboxError, Survey

MAX_GUARDS = 800  # each costs a mount and a file descriptor

# Not all of /usr, since images keep their application in /usr/src; nor of /etc, which holds credentials.
_SYSTEM = """
    /bin /sbin /lib /lib32 /lib64 /nix/store
    /usr/bin /usr/sbin /usr/lib /usr/lib32 /usr/lib64 /usr/libexec /usr/include /usr/share /usr/local
    /etc/alternatives /etc/ld.so.cache /etc/passwd /etc/group /etc/hosts /etc/localtime /etc/java*
"""
_NETWORK = """
    /etc/resolv.conf /etc/nsswitch.conf /etc/services /etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf
    /etc/ca-certificates /etc/pki/ca-trust /etc/pki/tls/certs /etc/pki/tls/cert.pem /etc/crypto-policies
"""
_SCRATCH = ("/tmp", "/dev/shm")
_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--new-session"),
    # As the first process of its namespace, the launcher takes all the others with it.
    *("--as-pid-1", "--die-with-parent"),
)


class Bubblewrap(Confined):
    """The thread that starts a command must outlive it: the kernel kills it when that thread ends."""

    program = "bwrap"
    fix = (
        "Install an up-to-date bubblewrap, 0.8 or later (`apt install bubblewrap`), and let it create user "
        "namespaces: on Ubuntu, give bwrap an AppArmor profile with `userns,`; in Docker, run with "
        "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
        "--security-opt systempaths=unconfined`."
    )

    def __init__(self, program: str, policy: Policy, survey: Survey, argv: list[str]) -> None:
        self._policy = policy
        self._scratch = [path for path in _SCRATCH if not within(path, policy.roots)]
        report, reporter = os.pipe()
        with open(report, "rb") as info:
            with _Descriptors() as passed:
                options = ["--info-fd", passed.add(reporter), *self._options(survey, passed)]
                self.process = subprocess.Popen(
                    [program, *options, "--", *argv],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=passed.numbers,
                    env={},  # --clearenv would leave ours in /proc/1/environ
                    start_new_session=True,
                )
            self._first_pid: int | None = json.loads(info.read() or "{}").get("child-pid")

    @staticmethod
    def online_test(port: int) -> str:
        return f"[ \"$(readlink /proc/self/ns/net)\" = '{os.readlink('/proc/self/ns/net')}' ]"

    def excess(self) -> str | None:
        root, allowed = f"/proc/{self._first_pid}/root", self._policy.memory_mb * 2**20
        try:
            processes = [f"{root}/proc/{name}" for name in os.listdir(f"{root}/proc") if name.isdigit()]
            scratch = [os.statvfs(root + path) for path in self._scratch]
        except OSError:  # it has just ended
            return None
        statuses = [_read(f"{process}/status") for process in processes[: MAX_TASKS + 1]]
        if sum(_total("Threads", status) for status in statuses) > MAX_TASKS:
            return f"it started over {MAX_TASKS} processes and threads"
        room_kb = (allowed - sum((fs.f_blocks - fs.f_bfree) * fs.f_frsize for fs in scratch)) // 1024
        used_kb = [_total("RssAnon|RssShmem|VmSwap", status) for status in statuses]
        if sum(used_kb) >= room_kb:
            # That counted a page once for each fork that shares it. The true figure is slower to get.
            used_kb = [
                _total("Pss_Anon|Pss_Shmem|SwapPss", _read(f"{process}/smaps_rollup")) or rough
                for process, rough in zip(processes, used_kb, strict=False)
            ]
        if sum(used_kb) >= room_kb:
            return f"it used over {self._policy.memory_mb} MB of memory, files in /tmp included"
        return None

    def end(self) -> None:
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._first_pid or self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _options(self, survey: Survey, passed: _Descriptors) -> Iterator[str]:
        policy = self._policy
        yield from _ISOLATION
        if rules := compile_filter():
            yield from ("--seccomp", passed.holding(rules))
        for name, value in policy.environment("/tmp").items():
            yield from ("--setenv", name, value)
        yield from _system_mounts(_SYSTEM, passed)
        if policy.network:
            yield from ("--share-net", *_system_mounts(_NETWORK, passed))
        yield from ("--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev")
        yield from ("--ro-bind-try", "/dev/null", "/proc/keys")
        for path in self._scratch:
            yield from ("--size", str(policy.memory_mb * 2**20), "--tmpfs", path)
        for named, real in policy.read.items():
            if not within(named, [*policy.roots, *_system_paths(_SYSTEM), *(policy.read.keys() - {named})]):
                yield from ("--symlink", real, named)
        yield from _user_mounts(policy, survey, passed)
        # These two are in memory as well, and have no size limit.
        yield from ("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", policy.workspace)


class _Descriptors(ExitStack):
    """File descriptors for bubblewrap, which closes each before the command starts."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: list[int] = []

    def add(self, number: int) -> str:
        self.callback(os.close, number)
        self.numbers.append(number)
        return str(number)

    def holding(self, data: bytes) -> str:
        reader, writer = os.pipe()
        with open(writer, "wb") as file:
            file.write(data)
        return self.add(reader)


@functools.cache
def _system_paths(patterns: str) -> list[str]:
    return [path for pattern in patterns.split() for path in glob.glob(pattern) if os.path.exists(path)]


def _system_mounts(patterns: str, passed: _Descriptors) -> Iterator[str]:
    """Mounts are most of what a start costs, so a link or a copy stands in wherever one can."""
    for path in _system_paths(patterns):
        if not os.path.isdir(path):
            with suppress(FileNotFoundError, PermissionError):
                yield from ("--perms", "0644", "--file", passed.add(os.open(path, os.O_RDONLY)), path)
        elif os.path.islink(path):  # such as /bin
            yield from ("--symlink", os.readlink(path), path)
        else:
            yield from ("--ro-bind-try", path, path)


def _user_mounts(policy: Policy, survey: Survey, passed: _Descriptors) -> Iterator[str]:
    hidden = set(filter(os.path.lexists, survey.hidden))
    frozen: set[str] = set()
    pinned: set[str] = set()
    if policy.write:
        frozen = set(filter(os.path.exists, survey.frozen)) | set(policy.read.values())
        # A mount point can't be renamed, so no guarded file can be moved aside with its folder.
        above = {str(folder) for path in (*frozen, *hidden, *survey.links) for folder in Path(path).parents}
        frozen = {path for path in frozen if within(path, [policy.workspace])}
        pinned = {path for path in (policy.workspace, *above) if within(path, [policy.workspace])}
    if len(hidden) + len(frozen) + len(pinned) > MAX_GUARDS:
        raise SandboxError(
            f"There are too many .env files, .git folders and sockets in {', '.join(policy.roots)}: "
            f"guarding them takes over {MAX_GUARDS} mounts. Use a smaller folder."
        )
    writable = dict.fromkeys([*policy.roots, *frozen], False)
    writable |= {path: True for path in pinned if not within(path, frozen)}
    for path in sorted(writable.keys() | hidden):  # a folder comes before what is in it
        if path not in hidden:
            # By descriptor: a path could be swapped for a link before bubblewrap gets to it.
            handle = passed.add(open_exactly(path, HANDLE_ONLY))
            yield from ("--bind-fd" if writable[path] else "--ro-bind-fd", handle, path)
        elif os.path.isdir(path):
            yield from ("--tmpfs", path, "--remount-ro", path)
        else:
            yield from ("--ro-bind-data", passed.holding(b""), path)


def _read(path: str) -> str:
    try:
        return Path(path).read_text("latin-1")
    except OSError:  # the process has ended
        return ""


def _total(fields: str, text: str) -> int:
    return sum(map(int, re.findall(rf"^(?:{fields}):\s+(\d+)", text, re.M)))
