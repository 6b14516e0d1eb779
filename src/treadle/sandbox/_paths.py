"""Reaching a path in a tree that someone else may be changing."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from treadle.core._errors import ConfigError

# Windows has none of these flags. It has no sandboxed command to race against either.
NO_FOLLOW: int = getattr(os, "O_NOFOLLOW", 0)
NO_WAIT: int = getattr(os, "O_NONBLOCK", 0)  # opening a FIFO would wait for a writer
HANDLE_ONLY: int = getattr(os, "O_PATH", os.O_RDONLY) | NO_FOLLOW | NO_WAIT


def real_folder(path: str | os.PathLike[str], role: str) -> str:
    """The real path of a folder that the user named. `role` is what an error calls it."""
    real = os.path.realpath(os.path.expanduser(path))
    if not os.path.isdir(real):
        raise ConfigError(f"The {role} {os.fspath(path)!r} is not a folder. Create it, or name another.")
    if real == os.path.dirname(real):
        raise ConfigError(f"The {role} can't be {real!r}, which holds everything. Name a folder in it.")
    return real


def within(path: str, folders: Iterable[str]) -> bool:
    """Whether `path` is one of `folders` or lies under one. All are real paths."""
    return any(path == folder or path.startswith(folder + os.sep) for folder in folders)


@contextmanager
def parent_of(path: str, *, create: bool = False) -> Iterator[tuple[int | None, str]]:
    """Give the `dir_fd` and the name by which to reach the real path `path`.

    No link is followed on the way, so a folder that became one since `path` was checked is an OSError
    and never a way out. `create` makes the folders that are missing.
    """
    if os.open not in os.supports_dir_fd:
        if create:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        yield None, path
        return
    *folders, name = path.split("/")[1:]
    parent = os.open("/", HANDLE_ONLY)
    try:
        for folder in folders:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(folder, dir_fd=parent)
            above, parent = parent, os.open(folder, HANDLE_ONLY | os.O_DIRECTORY, dir_fd=parent)
            os.close(above)
        yield parent, name
    finally:
        os.close(parent)


def open_exactly(path: str, flags: int, parent: int | None = None) -> int:
    """Open the real path `path` without following a link or waiting for a FIFO.

    `parent` is its folder, if that is open already.
    """
    flags |= NO_FOLLOW | NO_WAIT
    if parent is not None:
        return os.open(os.path.basename(path), flags, dir_fd=parent)
    with parent_of(path) as (parent, name):
        return os.open(name, flags, dir_fd=parent)
