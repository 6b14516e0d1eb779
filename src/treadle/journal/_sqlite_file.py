"""A journal's SQLite file: its tables, its write-ahead log, and what its errors mean.

Nothing here waits for another process, unless it says so: a busy file raises, and the caller tries again.
"""

import errno
import os
import sqlite3
import stat
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from treadle.core._errors import JournalError
from treadle.journal._format import VERSION, check_version
from treadle.journal._locks import InUse, RunLocks

Row = tuple[str, int, bytes]  # run id, seq, event

APPLICATION_ID = int.from_bytes(b"Trdl")
_CHECKPOINT_BYTES = 8 << 20
_COMMIT_BYTES = 2 * 4096  # even the smallest commit logs a page of the table and one of its index

_SCHEMA = (
    """CREATE TABLE events (
    position INTEGER PRIMARY KEY,
    run_id TEXT,
    seq INTEGER,
    event TEXT,
    UNIQUE (run_id, seq)
)""",
    "CREATE INDEX runs ON events (position) WHERE seq = 0",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_SETTINGS = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA fullfsync = ON;
    PRAGMA secure_delete = ON;
    PRAGMA wal_autocheckpoint = 0;
    PRAGMA journal_size_limit = {2 * _CHECKPOINT_BYTES};
"""
_INSERT = "INSERT INTO events (run_id, seq, event) VALUES (?, ?, CAST(? AS TEXT))"
_WORTH_REBUILDING = """
    SELECT count(*) > 0 AND (
        (SELECT * FROM pragma_page_count) < 256 OR 2 * count(*) > (SELECT count(*) FROM events)
    ) FROM events WHERE run_id IS NULL
"""
_TOUCH = f"PRAGMA application_id = {APPLICATION_ID}"  # a commit that changes nothing


class SQLiteFile:
    """An open journal file, for one thread at a time."""

    def __init__(self, path: str, connection: sqlite3.Connection, in_use: InUse) -> None:
        self._path = path
        self._connection = connection
        self._in_use = in_use
        self._identity = os.stat(path)
        self._logged_bytes = os.stat(f"{path}-wal").st_size
        self._must_vacuum = False
        self.locks = RunLocks.open(f"{path}-lock", like=self._identity)
        # The commit that begins a write-ahead log syncs its header, without which a power cut could
        # corrupt the file. Later ones sync nothing unless asked to.
        self.log_is_begun = False

    @classmethod
    def open(cls, path: str, *, create: bool) -> SQLiteFile | None:
        """Open a journal. Where there is none yet, make it, or without `create` return None."""
        if not os.path.exists(path):
            if not create:
                return None
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            with suppress(FileExistsError):
                os.close(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
        _check_file(path)
        with ExitStack() as undo:
            in_use = InUse()
            undo.callback(in_use.close)
            uri = f"{Path(path).as_uri()}?mode=rw"
            connection = sqlite3.connect(
                uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False
            )
            undo.callback(connection.close)
            blank = _is_blank(connection, path)
            if blank and not create:
                return None
            if blank and (mode := os.stat(path).st_mode) & 0o077:
                os.chmod(path, mode & 0o700)
            connection.executescript(_SETTINGS)
            if blank:
                _make_tables(connection, path)
            in_use.hold(path)
            file = cls(path, connection, in_use)
            undo.pop_all()
            return file

    def close(self, *, inherited: bool = False) -> None:
        """The last process to close folds the write-ahead log in. A forked child leaves all as it is."""
        if not inherited:
            self._in_use.release()
        self._connection.close()
        self._in_use.close()
        self.locks.close()

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.stat(self._path), self._identity)
        except FileNotFoundError:
            return False

    def check_version(self) -> None:
        check_version(self._connection.execute("PRAGMA user_version").fetchone()[0], self._path)

    def rows(self, run_id: str) -> list[tuple[int, bytes]]:
        query = "SELECT seq, CAST(event AS BLOB) FROM events WHERE run_id = ? ORDER BY seq"
        return self._connection.execute(query, (run_id,)).fetchall()

    def run_ids(self) -> list[str]:
        query = "SELECT run_id FROM events WHERE seq = 0 ORDER BY position DESC"
        return [run_id for (run_id,) in self._connection.execute(query)]

    def insert(self, rows: Sequence[Row], size: int) -> None:
        """Commit all of `rows`, whose events take `size` bytes, or none."""
        connection = self._connection
        if len(rows) == 1:
            connection.execute(_INSERT, rows[0])
        else:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                connection.executemany(_INSERT, rows)
        self._logged_bytes += size + _COMMIT_BYTES
        self.log_is_begun = True

    def insert_synced(self, rows: Sequence[Row], size: int) -> None:
        """Commit, and wait until the disk has this commit and all before it."""
        self._connection.execute("PRAGMA synchronous = FULL")
        try:
            if rows:
                self.insert(rows, size)
            else:
                self._connection.execute(_TOUCH)
        finally:
            self._connection.execute("PRAGMA synchronous = NORMAL")

    def delete(self, run_id: str) -> bool:
        """Blank a run's rows in place.

        Removing them would shift other runs' rows between pages, and that leaves stray copies which not
        even `secure_delete` would find when those runs' turn came.
        """
        blank = "UPDATE events SET run_id = NULL, seq = NULL, event = NULL WHERE run_id = ?"
        return self._connection.execute(blank, (run_id,)).rowcount > 0

    def erase_deleted(self) -> None:
        """Rebuild the file if it is small or half blank, and empty the log of its pages as they were."""
        if self._connection.execute(_WORTH_REBUILDING).fetchone()[0]:
            self._connection.execute("DELETE FROM events WHERE run_id IS NULL")
            self._must_vacuum = True
        if self._must_vacuum:
            self._connection.execute("VACUUM")
            self._must_vacuum = False
        if not self._checkpoint("TRUNCATE"):
            raise BlockingIOError("its write-ahead log is in use")

    @property
    def needs_checkpoint(self) -> bool:
        return self._logged_bytes > _CHECKPOINT_BYTES

    def checkpoint(self) -> None:
        self._checkpoint("RESTART")

    def _checkpoint(self, mode: str) -> bool:
        """Fold the write-ahead log into the file and begin it anew, waiting briefly for other processes."""
        self._logged_bytes = 0
        self.log_is_begun = False
        self._connection.execute("PRAGMA busy_timeout = 250")
        try:
            blocked = self._connection.execute(f"PRAGMA wal_checkpoint({mode})").fetchone()[0]
            self._connection.execute(_TOUCH)  # or the header's sync would fall to some process's event loop
        finally:
            self._connection.execute("PRAGMA busy_timeout = 0")
        self.log_is_begun = True
        return not blocked


def _check_file(path: str) -> None:
    found = os.stat(path)
    if not stat.S_ISREG(found.st_mode) or found.st_size == 1:  # SQLite would take one byte for none
        raise _no_journal(path)
    if found.st_nlink > 1:
        raise JournalError(
            f"The journal {path} has hard links, and SQLite corrupts a file that is used under two names. "
            "Replace them with symbolic links or copies."
        )


def _is_blank(connection: sqlite3.Connection, path: str) -> bool:
    """Whether the database is yet to be made a journal. Raises if it is anything but that or a journal."""
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application == APPLICATION_ID:
        check_version(version, path)
        return False
    if application or version or tables:
        raise _no_journal(path)
    return True


def _make_tables(connection: sqlite3.Connection, path: str) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if _is_blank(connection, path):  # another process may have come first
            for statement in _SCHEMA:
                connection.execute(statement)


def _no_journal(path: str) -> JournalError:
    return JournalError(f"{path} is not a Treadle journal, and was left as it is. Name another file.")


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_busy(error: Exception) -> bool:
    """Whether another process is in the way, so that trying again will do."""
    return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL) or type(error) is BlockingIOError


def explain(error: sqlite3.Error | OSError, path: str) -> JournalError:
    code, number = _code(error), getattr(error, "errno", None)
    if code == sqlite3.SQLITE_NOTADB:
        return _no_journal(path)
    if is_busy(error):
        advice = "Another process has kept it locked for too long. End that process or its transaction."
    elif code == sqlite3.SQLITE_FULL or number in (errno.ENOSPC, errno.EDQUOT):
        advice = "The disk is full. Free some space, then resume the run."
    elif code == sqlite3.SQLITE_IOERR:
        advice = "The disk is full or failing, or a limit on file size was reached. Mend that, then resume."
    elif code == sqlite3.SQLITE_CORRUPT:
        advice = "The file is damaged. Restore it from a backup, or salvage it with sqlite3's .recover."
    elif code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN) or number in (errno.EROFS, errno.EACCES):
        advice = "The file or its folder is read-only or closed to this user. Allow writing, or name another."
    else:
        advice = "Mend that, or name another file."
    return JournalError(f"The journal {path} can't be used ({error}). {advice}")
