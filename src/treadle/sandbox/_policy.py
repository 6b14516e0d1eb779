"""What a command may do, and what a way of confining it has to offer."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from treadle.sandbox._survey import Survey

MAX_TASKS = 1024
MAX_FILE_BYTES = 2**30

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Policy:
    """`workspace` is a real path, and `read` maps each folder, as it was named, to its real path."""

    workspace: str
    write: bool = False
    network: bool = False
    read: Mapping[str, str] = field(default_factory=dict)
    timeout_s: float = 120
    memory_mb: int = 2048

    @property
    def roots(self) -> list[str]:
        return list(dict.fromkeys([self.workspace, *self.read.values()]))

    def environment(self, temporary: str) -> dict[str, str]:
        return {
            "PATH": ":".join([*(f"{folder}/bin" for folder in self.read.values()), _SYSTEM_PATH]),
            "HOME": temporary,
            "TMPDIR": temporary,
            "LANG": "C.UTF-8",
            "TERM": "dumb",
            "GIT_OPTIONAL_LOCKS": "0",  # or `git status` tries to write the index
        }


class Confined(ABC):
    """One command, running under a policy. Its output and errors both come through `process.stdout`."""

    program: ClassVar[str]
    fix: ClassVar[str]
    """What to do where `program` is missing or doesn't work."""
    process: subprocess.Popen[bytes]

    @abstractmethod
    def __init__(self, program: str, policy: Policy, survey: Survey, argv: list[str]) -> None: ...

    @staticmethod
    @abstractmethod
    def online_test(port: int) -> str:
        """A shell command that succeeds where our own loopback `port` is within reach."""

    @abstractmethod
    def excess(self) -> str | None:
        """The limit that the command's processes have passed between them, if any."""

    @abstractmethod
    def end(self) -> None:
        """Kill whatever is left of the command, and wait until it is gone."""
