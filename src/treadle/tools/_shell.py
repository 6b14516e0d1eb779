"""The `shell` tool: commands in a sandbox."""

import math
import os
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from treadle.core._errors import ConfigError
from treadle.core._events import Effect
from treadle.sandbox._paths import real_folder
from treadle.sandbox._policy import Policy
from treadle.sandbox._sandbox import Sandbox
from treadle.sandbox._survey import SandboxError
from treadle.tools._options import flag, positive, several
from treadle.tools._outcome import OutcomeUnknown, ToolError
from treadle.tools._tool import Tool, Toolset, tool

MAX_COMMAND_BYTES = 120_000  # Linux takes 128 KiB in one argument


class Shell(Toolset):
    """The tool `shell(command)`, confined to a workspace. A ConfigError where confinement doesn't hold.

    It is a `read` as it stands, and `destructive` with `write` or `network`.

    Args:
        workspace: The folder in which commands run.
        write: Let them change it, apart from `.git` and `.env` files.
        network: Let them use the network, this machine's own ports included.
        read: Other folders that they may read. The `bin` in each is put on the PATH.
        allow: The words with which a command must begin. No shell reads it then.
        timeout: Seconds for each command.
        memory_mb: Memory for all of a command's processes and temporary files.
    """

    def __init__(
        self,
        workspace: str | os.PathLike[str],
        *,
        write: bool = False,
        network: bool = False,
        read: Iterable[str | os.PathLike[str]] = (),
        allow: Iterable[str] | None = None,
        timeout: float = 120,
        memory_mb: int = 2048,
    ) -> None:
        self._allow = None if allow is None else [_beginning(entry) for entry in several("allow", allow)]
        policy = Policy(
            real_folder(workspace, "workspace"),
            write=flag("write", write),
            network=flag("network", network),
            read={
                os.path.abspath(os.path.expanduser(path)): real_folder(path, "`read` entry")
                for path in several("read", read)
            },
            timeout_s=positive("timeout", timeout),
            memory_mb=math.ceil(positive("memory_mb", memory_mb)),
        )
        self._sandbox = Sandbox(policy)
        effect: Effect = "destructive" if write or network else "read"
        self._tool = tool(self._shell, name="shell", description=self._describe(policy), effect=effect)

    def __iter__(self) -> Iterator[Tool[..., Any]]:
        yield self._tool

    def renamed(self, member: Tool[..., Any]) -> Tool[..., Any]:
        policy = self._sandbox.policy
        powers = "_write" * policy.write + "_network" * policy.network
        return tool(member, name=f"{os.path.basename(policy.workspace)}_shell{powers}")

    async def _shell(self, command: str) -> str:
        try:
            output, status, stopped = await self._sandbox.run(self._argv(command))
        except SandboxError as error:
            raise ToolError(f"The command did not run. {error}") from None
        if stopped and self._tool.effect == "read":
            raise ToolError(f"The command was killed: {stopped}.\n{output}")
        if stopped:
            raise OutcomeUnknown(
                f"The command was killed, perhaps with its work half done: {stopped}.\n{output}"
            )
        if status:
            raise ToolError(f"Exit status {status}.\n{output}")
        return output or "(no output)"

    def _argv(self, command: str) -> list[str]:
        if "\0" in command:
            raise ToolError("A command can't hold a NUL character.")
        if len(os.fsencode(command)) > MAX_COMMAND_BYTES:
            raise ToolError(f"The command is over {MAX_COMMAND_BYTES:,} bytes long. Do it in smaller steps.")
        if self._allow is None:
            # Models write bash.
            return ["/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh", "-c", "--", command]
        try:
            words = shlex.split(command)
        except ValueError as error:
            raise ToolError(f"The command can't be split into words: {error}.") from None
        if not any(words[: len(beginning)] == beginning for beginning in self._allow):
            raise ToolError(f"That command is not allowed. {self._allow_rule()}")
        return words

    def _allow_rule(self) -> str:
        beginnings = ", ".join(f"`{shlex.join(words)}`" for words in self._allow or ()) or "(none)"
        return (
            f"A command must begin with one of: {beginnings}. No shell reads it, so pipes, `;`, `&&`, "
            "redirection, `$` and `*` have no meaning."
        )

    def _describe(self, policy: Policy) -> str:
        sentences = [
            f"Run a command in a sandbox, in the folder {policy.workspace}, and return its output.",
            "It may change that folder, except for .git." if policy.write else "That folder is read-only.",
            f"It may also read {', '.join(policy.read)}." if policy.read else "",
            "" if policy.network else "There is no network.",
            ".env files appear empty. Each command starts afresh, with an empty $TMPDIR, and is killed, "
            f"background jobs included, when it ends or after {policy.timeout_s:g} s.",
            "" if self._allow is None else self._allow_rule(),
        ]
        return " ".join(filter(None, sentences))


def _beginning(entry: str) -> list[str]:
    try:
        words = shlex.split(entry) if isinstance(entry, str) else []
    except ValueError:
        words = []
    if not words:
        raise ConfigError(f"An `allow` entry is the start of a command, such as 'git status', not {entry!r}.")
    return words
