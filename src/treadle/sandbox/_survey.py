"""What in a tree must be hidden or kept from changing, under whichever name it is reached."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.core._errors import TreadleError
from treadle.sandbox._paths import open_exactly, within

MAX_ENTRIES = 1_000_000

# A folder's timestamp is coarse, so one that changed just now may change again without showing it.
_SETTLED_NS = 2_000_000_000

_SECRET = re.compile(r".*\.env|\.env\..*|\.envrc", re.S)
_TEMPLATE = re.compile(r"\.env\.(.*\.)?(example|sample|template|dist)|\.?(example|sample|template)\.env")


class SandboxError(TreadleError):
    """The guards could not be put in place, so nothing was done."""


def is_secret(name: str) -> bool:
    name = name.lower()
    return ".env" in name and bool(_SECRET.fullmatch(name)) and not _TEMPLATE.fullmatch(name)


def is_git(name: str) -> bool:
    return name.lower() == ".git"


@dataclass
class Survey:
    """Real paths, some of which may not exist: a link can lead to a file that is still to be made."""

    hidden: set[str] = field(default_factory=set)
    """`.env` files; sockets and FIFOs, which lead to outside processes; folders that can't be listed."""
    frozen: set[str] = field(default_factory=set)
    """Each `.git`, and whatever it points to."""
    links: dict[str, str] = field(default_factory=dict)
    """The links named `.env` or `.git`, and what each says."""


class _Listing(NamedTuple):
    stamp: tuple[int, int, int] | None
    size: int
    folders: list[str]
    links: list[str]
    secrets: list[str]
    gits: list[str]
    channels: list[str]


class Surveyor:
    """Surveys the same trees again and again, listing only the folders that changed. Safe in threads."""

    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = roots
        self._listings: dict[str, _Listing] = {}

    def survey(self) -> Survey:
        survey = Survey()
        listings = self._listings = self._list_all(survey.hidden)
        notable = [each for each in listings.values() if each.secrets or each.gits or each.channels]
        secrets = [path for listing in notable for path in listing.secrets]
        gits = [path for listing in notable for path in listing.gits]
        survey.links = {path: os.readlink(path) for path in secrets + gits if os.path.islink(path)}

        # A folder named .env is a virtual environment.
        files = {os.path.realpath(path) for path in secrets if not os.path.isdir(path)}
        survey.hidden.update(self._inside(files | _hard_links(files, listings)))
        survey.hidden.update(path for listing in notable for path in listing.channels)

        repositories = self._inside({part for path in gits for part in _repository(path)})
        prefixes = tuple(path + os.sep for path in repositories)
        linked = {  # such as hooks that are kept in the working tree
            os.path.realpath(link)
            for listing in listings.values()
            for link in listing.links
            if link.startswith(prefixes)
        }
        survey.frozen = repositories | self._inside(linked)
        return survey

    def _inside(self, paths: set[str]) -> set[str]:
        return {path for path in paths if within(path, self._roots)}

    def _list_all(self, unlisted: set[str]) -> dict[str, _Listing]:
        listings: dict[str, _Listing] = {}
        waiting, room = list(self._roots), MAX_ENTRIES
        while waiting:
            folder = waiting.pop()
            try:
                status, listing = os.lstat(folder), self._listings.get(folder)
                # ctime can't be set back; Windows has only mtime.
                stamp = (status.st_ino, status.st_ctime_ns, status.st_mtime_ns)
                if listing is None or listing.stamp != stamp:
                    listing = _list(folder, stamp, room)
            except FileNotFoundError, NotADirectoryError:
                continue
            except OSError:  # a command could make it readable again, and find a .env in it
                unlisted.add(folder)
                continue
            listings[folder] = listing
            waiting += listing.folders
            room -= listing.size
            if room < 0:
                raise SandboxError(
                    f"There are over {MAX_ENTRIES:,} files in {', '.join(self._roots)}: too many to check "
                    "for .env and .git. Use a smaller folder."
                )
        return listings


def _list(folder: str, stamp: tuple[int, int, int], room: int) -> _Listing:
    settled = time.time_ns() - max(stamp[1:]) > _SETTLED_NS
    listing, size = _Listing(stamp if settled else None, 0, [], [], [], [], []), 0
    with os.scandir(folder) as entries:
        for entry in entries:
            if (size := size + 1) > room:
                break
            if entry.is_dir(follow_symlinks=False):
                listing.folders.append(entry.path)
            elif entry.is_symlink():
                listing.links.append(entry.path)
            elif not entry.is_file():
                listing.channels.append(entry.path)
            if is_secret(entry.name):
                listing.secrets.append(entry.path)
            elif is_git(entry.name):
                listing.gits.append(entry.path)
    return listing._replace(size=size)


def _hard_links(files: set[str], listings: dict[str, _Listing]) -> set[str]:
    """Every other name of `files`. It takes a second walk, which is made only if one has another name."""
    shared = set()
    for path in files:
        with suppress(OSError):
            if (status := os.stat(path)).st_nlink > 1:
                shared.add((status.st_dev, status.st_ino))
    names = set()
    for folder in listings if shared else ():
        with suppress(OSError):
            for name in os.listdir(folder):
                with suppress(OSError):
                    status = os.lstat(path := os.path.join(folder, name))
                    if (status.st_dev, status.st_ino) in shared:
                        names.add(path)
    return names


def _repository(git: str) -> list[str]:
    """Where a `.git` keeps its data: in itself or, for a submodule or a worktree, where it points."""
    parts = [os.path.realpath(git)]
    with suppress(OSError, ValueError):
        parts.append(_pointer(parts[0], os.path.dirname(git)))
        parts.append(_pointer(os.path.join(parts[1], "commondir"), parts[1]))
    return parts


def _pointer(path: str, base: str) -> str:
    file = open_exactly(path, os.O_RDONLY)
    try:
        target = os.fsdecode(os.read(file, 4096)).removeprefix("gitdir:").strip()
    finally:
        os.close(file)
    if not target:
        raise ValueError("an empty file points nowhere")
    return os.path.realpath(os.path.join(base, target))
