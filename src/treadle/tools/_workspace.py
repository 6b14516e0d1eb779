"""A folder that no path leads out of, and the only way in which `Files` touches the disk."""

import os
import secrets
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import BinaryIO

from treadle.sandbox._paths import open_exactly, parent_of, within
from treadle.sandbox._survey import SandboxError, Surveyor, is_git, is_secret
from treadle.tools._outcome import ToolError

_MAX_PATH_CHARS = 4096
_BINARY: int = getattr(os, "O_BINARY", 0)
_BULKY = frozenset([".git", ".venv", "node_modules", "__pycache__"])


class TooLarge(ToolError):
    """A file is over the limit of the tool that asked for it."""


class Workspace:
    """A path is checked in its real form, and then opened by that form without following any link."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._surveyor = Surveyor([root])

    @contextmanager
    def visit(self, path: str, *, write: bool = False) -> Iterator[Place]:
        """The place that a model's `path` names. Whatever goes wrong there becomes a ToolError."""
        if len(path) > _MAX_PATH_CHARS or "\0" in path:
            raise ToolError("That is no valid path: it is too long, or holds a NUL character.")
        try:
            yield self._check(path, write)
        except SandboxError as error:
            raise ToolError(str(error)) from None
        except OSError as error:
            raise ToolError(f"{path}: {error.strerror}.") from None

    def _check(self, path: str, write: bool) -> Place:
        real = os.path.realpath(os.path.join(self.root, path))
        if not within(real, [self.root]):
            raise ToolError(
                f"{path} is outside the workspace. Give a path relative to it, such as src/app.py."
            )
        survey = self._surveyor.survey()
        *folders, name = ("", *PurePath(real).relative_to(self.root).parts)
        if within(real, survey.hidden) or (is_secret(name) and not os.path.isdir(real)):
            raise ToolError(f"{path} is off limits: .env files, sockets and unreadable folders are hidden.")
        if write and (within(real, survey.frozen) or any(map(is_git, (*folders, name)))):
            raise ToolError(f"{path} belongs to a .git folder, which is read-only.")
        return Place(real, self.root, survey.hidden | survey.links.keys())


class Place:
    """A file or folder that passed the checks. `name` is its path from the workspace."""

    def __init__(self, real: str, root: str, unlisted: set[str], parent: int | None = None) -> None:
        self._real, self._root, self._unlisted, self._parent = real, root, unlisted, parent
        self.name = real[len(root) + 1 :].replace(os.sep, "/")

    def open(self, max_bytes: int) -> BinaryIO:
        descriptor = open_exactly(self._real, os.O_RDONLY | _BINARY, self._parent)
        try:
            status = self._regular(os.fstat(descriptor))
            if status.st_size > max_bytes:
                raise TooLarge(f"{self.name} is too large for this tool: over {max_bytes >> 20} MB.")
        except ToolError:
            os.close(descriptor)
            raise
        return open(descriptor, "rb")

    def replace(self, data: bytes) -> None:
        """Write the file whole or not at all. Its other names, if it has hard links, keep the old content."""
        with parent_of(self._real, create=True) as (parent, name):
            old = None
            with suppress(FileNotFoundError):
                old = self._regular(os.stat(name, dir_fd=parent, follow_symlinks=False))
            if old and not old.st_mode & 0o222:
                raise ToolError(f"{self.name} is read-only.")
            temporary = os.path.join(os.path.dirname(name), f".treadle-{secrets.token_hex(8)}")
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY
            try:
                with open(os.open(temporary, flags, 0o600 if old else 0o666, dir_fd=parent), "wb") as file:
                    file.write(data)
                    file.flush()
                    if old and os.name == "posix":
                        with suppress(PermissionError):
                            os.fchown(file.fileno(), old.st_uid, old.st_gid)
                        os.fchmod(file.fileno(), old.st_mode & 0o777)
                    os.fsync(file.fileno())
                os.replace(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
            except BaseException:
                with suppress(OSError):
                    os.unlink(temporary, dir_fd=parent)
                raise

    def walk(self) -> Iterator[tuple[Place, bool]]:
        """What lies under this place, nearest first, and whether each is a folder. No link is followed.

        Each can be opened only until the next is asked for.
        """
        if not stat.S_ISDIR(os.lstat(self._real).st_mode):
            yield self, False
            return
        waiting = deque([self._real])
        while waiting:
            folder = waiting.popleft()
            # A folder may have gone since it was listed.
            with suppress(OSError), _opened(folder) as descriptor:
                for name, is_folder in _entries(folder if descriptor is None else descriptor):
                    if (path := folder + os.sep + name) not in self._unlisted:
                        yield Place(path, self._root, self._unlisted, descriptor), is_folder
                        if is_folder and name not in _BULKY:
                            waiting.append(path)

    def _regular(self, status: os.stat_result) -> os.stat_result:
        if stat.S_ISDIR(status.st_mode):
            raise ToolError(f"{self.name or '.'} is a folder. See what is in it with list_files.")
        if not stat.S_ISREG(status.st_mode):
            raise ToolError(f"{self.name} is not a regular file.")
        return status


@contextmanager
def _opened(folder: str) -> Iterator[int | None]:
    if os.scandir not in os.supports_fd:
        yield None
        return
    descriptor = open_exactly(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _entries(folder: int | str) -> list[tuple[str, bool]]:
    with os.scandir(folder) as entries:
        return sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
