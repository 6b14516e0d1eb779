"""Who owns a run in a SQLite journal: whoever holds the operating system's lock on that run's byte.

The bytes lie past the end of one empty file, so nothing is written, nothing is left behind, and a process
that dies loses its locks at once. Looking at a lock never takes it.
"""

import os
import struct
import sys
import threading
from contextlib import suppress
from hashlib import blake2b
from typing import ClassVar

if sys.platform == "linux":
    import fcntl

    # These locks belong to the open file. The classic kind belongs to the process, which would lose them
    # all if a tool so much as read the file.
    _FLOCK = struct.Struct("hhqqi4x")

    def _set(fd: int, kind: int, start: int, length: int = 1) -> None:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))

    def _lock(fd: int, byte: int) -> None:
        _set(fd, fcntl.F_WRLCK, byte)

    def _unlock(fd: int, byte: int) -> None:
        _set(fd, fcntl.F_UNLCK, byte)

    def _is_locked(fd: int, byte: int) -> bool:
        found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
        return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)

else:
    if sys.platform == "win32":
        import msvcrt

        _locking, _TAKE, _FREE = msvcrt.locking, msvcrt.LK_NBLCK, msvcrt.LK_UNLCK

        def _touch(fd: int) -> None:
            os.read(fd, 1)  # Windows refuses to read a byte that another has locked

    else:
        _locking, _TAKE, _FREE = os.lockf, os.F_TLOCK, os.F_ULOCK

        def _touch(fd: int) -> None:
            os.lockf(fd, os.F_TEST, 1)

    def _lock(fd: int, byte: int) -> None:
        os.lseek(fd, byte, os.SEEK_SET)
        _locking(fd, _TAKE, 1)

    def _unlock(fd: int, byte: int) -> None:
        os.lseek(fd, byte, os.SEEK_SET)
        _locking(fd, _FREE, 1)

    def _is_locked(fd: int, byte: int) -> bool:
        os.lseek(fd, byte, os.SEEK_SET)
        try:
            _touch(fd)
        except BlockingIOError, PermissionError:
            return True
        return False


def _byte_of(run_id: str) -> int:
    """43 bits, which is as far as common file systems seek. Two ids that clash only take turns."""
    return int.from_bytes(blake2b(run_id.encode(), digest_size=6).digest()) >> 5


class RunLocks:
    """One lock file. A process opens it once, by whatever path, since a second close could drop its locks."""

    _open: ClassVar[list[RunLocks]] = []
    _mutex = threading.Lock()

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._users = 0
        self._held: set[int] = set()  # the system doesn't keep a process from its own locks

    @classmethod
    def open(cls, path: str, like: os.stat_result) -> RunLocks:
        """Open the file, or make it with the owner and the permissions of `like`."""
        with cls._mutex:
            locks = None
            with suppress(FileNotFoundError):
                found = os.stat(path)
                locks = next((one for one in cls._open if os.path.samestat(os.fstat(one._fd), found)), None)
            if locks is None:
                locks = cls(os.open(path, os.O_RDWR | os.O_CREAT, like.st_mode & 0o666 | 0o600))
                cls._open.append(locks)
                if sys.platform != "win32" and os.geteuid() == 0:
                    with suppress(OSError):  # as SQLite does, so that a look under sudo shuts no one out
                        os.fchown(locks._fd, like.st_uid, like.st_gid)
            locks._users += 1
            return locks

    def close(self) -> None:
        with self._mutex:
            self._users -= 1
            if not self._users:
                self._open.remove(self)
                os.close(self._fd)

    def take(self, run_id: str) -> bool:
        byte = _byte_of(run_id)
        with self._mutex:
            if byte in self._held:
                return False
            try:
                _lock(self._fd, byte)
            except BlockingIOError, PermissionError:
                return False
            self._held.add(byte)
            return True

    def free(self, run_id: str) -> None:
        byte = _byte_of(run_id)
        with self._mutex:
            self._held.remove(byte)
            _unlock(self._fd, byte)

    def is_taken(self, run_id: str) -> bool:
        byte = _byte_of(run_id)
        with self._mutex:
            return byte in self._held or _is_locked(self._fd, byte)


class InUse:
    """On Linux, a second copy of the locks by which SQLite tells other processes that a database is open.

    SQLite's own are of the classic kind. Once a tool had searched or copied the journal's folder, the next
    process to come and go would think itself alone, and remove the write-ahead log from under this one.
    """

    def __init__(self) -> None:
        self._fds: list[int] = []

    def hold(self, path: str) -> None:
        if sys.platform == "linux":
            for suffix, start, length in (("", 0x4000_0002, 510), ("-shm", 128, 1)):
                self._fds.append(os.open(path + suffix, os.O_RDONLY))
                _set(self._fds[-1], fcntl.F_RDLCK, start, length)

    def release(self) -> None:
        if sys.platform == "linux":
            for fd in self._fds:
                _set(fd, fcntl.F_UNLCK, 0, 0)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
