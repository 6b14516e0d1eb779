"""The SQLite journal.

A hop to another thread costs more than a commit that syncs nothing. So work is done on the caller's thread
whenever it needs no waiting, and otherwise by one worker, in order. The worker opens the file, syncs,
checkpoints and waits for other processes, and it stores the events of all who queue for it in one commit.
"""

import asyncio
import atexit
import os
import random
import sqlite3
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from weakref import WeakSet

from treadle.core._errors import JournalError, TreadleError
from treadle.core._events import Event
from treadle.journal._format import busy, check_run_id, decode, encode, lost
from treadle.journal._sqlite_file import Row, SQLiteFile, explain, is_busy
from treadle.journal._worker import Worker

_PATIENCE_S = 30.0  # for another process's lock
_IDLE_S = 1.0
_INLINE_BYTES = 256 << 10


class _MustWait(Exception):
    """This work is for the worker."""


class SQLiteLog:
    """A run in the hands of its owner. The owner appends to `queued`, and only a commit takes from it."""

    def __init__(self, journal: SQLiteJournal, run_id: str) -> None:
        self.run_id = run_id
        self.events: list[Event] = []
        self.queued: list[bytes] = []
        self.stored = 0
        self.synced = 0
        self._journal = journal

    def append(self, event: Event) -> None:
        self.queued.append(encode(event))

    async def flush(self, *, sync: bool = False) -> None:
        if sync or self.queued:
            await self._journal.flush(self, sync)

    def on_lost(self, callback: Callable[[], None]) -> None:
        """A living owner never loses its lock."""

    async def close(self) -> None:
        await self._journal.close(self)


class SQLiteJournal:
    """Methods that take `may_wait` run under the mutex, on either thread, and may be tried again."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._reset()
        with _forking:
            _journals.add(self)

    def _reset(self) -> None:
        self._worker = Worker(self._rest, _IDLE_S)
        self._joining: deque[tuple[SQLiteLog, bool]] = deque()  # flushes that wait for the worker
        self._mutex = threading.Lock()  # guards all below
        self._file: SQLiteFile | None = None
        self._owners: set[SQLiteLog] = set()
        self._used = False

    async def own(self, run_id: str, *, force: bool = False) -> SQLiteLog:
        check_run_id(run_id)
        log = SQLiteLog(self, run_id)
        try:
            await self._do(partial(self._take, log))
        except asyncio.CancelledError:
            self._worker.submit(self._job(partial(self._free, log)))  # it takes the run all the same
            raise
        return log

    async def read(self, run_id: str) -> tuple[list[Event], bool]:
        check_run_id(run_id)
        return await self._do(partial(self._read, run_id))

    async def run_ids(self) -> list[str]:
        return await self._do(self._run_ids)

    async def delete(self, run_id: str) -> bool:
        check_run_id(run_id)
        found = await self._do(partial(self._delete, run_id))
        await self._do(self._erase_deleted)
        return found

    async def flush(self, log: SQLiteLog, sync: bool) -> None:
        try:
            self._at_once(partial(self._store, log, sync))
        except _MustWait:
            self._joining.append((log, sync))
            await self._worker.do(self._job(partial(self._store, log, sync)))

    async def close(self, log: SQLiteLog) -> None:
        try:
            self._at_once(partial(self._finish, log))
        except _MustWait, TreadleError:
            self._joining.append((log, False))
            await self._worker.do(self._job(partial(self._finish, log), failing=partial(self._free, log)))

    # Which thread does the work

    async def _do[T](self, work: Callable[[bool], T]) -> T:
        try:
            return self._at_once(work)
        except _MustWait:
            return await self._worker.do(self._job(work))

    def _at_once[T](self, work: Callable[[bool], T]) -> T:
        if self._worker.pending or not self._mutex.acquire(blocking=False):
            raise _MustWait
        try:
            return work(False)
        except (sqlite3.Error, OSError) as error:
            raise _MustWait from error  # the worker outwaits it or explains it
        finally:
            self._mutex.release()

    def _job[T](
        self, work: Callable[[bool], T], failing: Callable[[bool], None] | None = None
    ) -> Callable[[], T]:
        """`work` for the worker, which tries it until no other process is in the way."""
        deadline = time.monotonic() + _PATIENCE_S

        def job() -> T:
            try:
                while True:
                    try:
                        with self._mutex:
                            return work(True)
                    except (sqlite3.Error, OSError) as error:
                        if not is_busy(error) or time.monotonic() > deadline:
                            raise explain(error, self._path) from error
                    time.sleep(_jitter.uniform(0.0005, 0.005))
            except Exception:
                if failing:
                    with self._mutex:
                        failing(True)
                raise

        return job

    # The work

    def _find(self, may_wait: bool, *, create: bool = False) -> SQLiteFile | None:
        """The file that is at the path now, opened if need be."""
        self._used = True
        if self._file and self._file.is_in_place():
            self._file.check_version()
        elif not may_wait:
            raise _MustWait
        else:
            self._shut()
            self._file = SQLiteFile.open(self._path, create=create)
        return self._file

    def _take(self, log: SQLiteLog, may_wait: bool) -> None:
        file = self._find(may_wait, create=True)
        assert file
        if not file.locks.take(log.run_id):
            raise busy(log.run_id)
        self._owners.add(log)
        try:
            log.events = decode(file.rows(log.run_id), log.run_id, self._path)
        except BaseException:
            self._free(log, may_wait)
            raise
        log.stored = len(log.events)

    def _free(self, log: SQLiteLog, may_wait: bool) -> None:
        if self._file and log in self._owners:
            self._owners.remove(log)
            self._file.locks.free(log.run_id)

    def _finish(self, log: SQLiteLog, may_wait: bool) -> None:
        self._store(log, False, may_wait)
        self._free(log, may_wait)

    def _store(self, log: SQLiteLog, sync: bool, may_wait: bool) -> None:
        if may_wait:
            self._store_joining()
        elif sync:
            raise _MustWait
        if log.queued or (sync and log.synced < log.stored):
            try:
                self._commit([log], sync, may_wait)
            except sqlite3.IntegrityError as error:  # possible only if someone removed the lock file
                raise lost(log.run_id) from error

    def _store_joining(self) -> None:
        """Serve all who wait with one commit. If it fails, each tries alone and gets an error of its own."""
        joining = [self._joining.popleft() for _ in range(len(self._joining))]
        if len(joining) > 1:
            try:
                self._commit(dict(joining), any(sync for _, sync in joining), True)
            except (sqlite3.Error, OSError, JournalError) as error:
                if is_busy(error):
                    self._joining.extendleft(reversed(joining))
                    raise

    def _commit(self, logs: Collection[SQLiteLog], sync: bool, may_wait: bool) -> None:
        file = self._file
        if not (file and self._owners.issuperset(logs)) or (sync and not file.is_in_place()):
            raise JournalError(
                f"The journal {self._path} was closed, moved or removed while a run was using it. "
                "Put it back if need be, then resume the run."
            )
        rows: list[Row] = []
        counts, size = [], 0
        for log in logs:
            batch = log.queued[:]  # its owner may be appending on another thread
            rows += [(log.run_id, seq, event) for seq, event in enumerate(batch, log.stored)]
            counts.append(len(batch))
            size += sum(map(len, batch))
        if not may_wait and (size > _INLINE_BYTES or not file.log_is_begun):
            raise _MustWait
        (file.insert_synced if sync else file.insert)(rows, size)
        for log, count in zip(logs, counts, strict=True):
            del log.queued[:count]
            log.stored += count
            if sync:
                log.synced = log.stored
        if file.needs_checkpoint:
            self._worker.submit(self._checkpoint)

    def _checkpoint(self) -> None:
        with self._mutex, suppress(sqlite3.Error):  # the events are safe in the log, and a later one will do
            if self._file and self._file.needs_checkpoint:
                self._file.checkpoint()

    def _read(self, run_id: str, may_wait: bool) -> tuple[list[Event], bool]:
        file = self._find(may_wait)
        if not file:
            return [], False
        # Look before and after, or an owner that left or came meanwhile would seem to have died.
        was_owned = file.locks.is_taken(run_id)
        rows = file.rows(run_id)
        owned = was_owned or file.locks.is_taken(run_id)
        return decode(rows, run_id, self._path), owned

    def _run_ids(self, may_wait: bool) -> list[str]:
        file = self._find_slowly(may_wait)
        return file.run_ids() if file else []

    def _delete(self, run_id: str, may_wait: bool) -> bool:
        file = self._find_slowly(may_wait)
        if not file:
            return False
        if not file.locks.take(run_id):
            raise busy(run_id)
        try:
            return file.delete(run_id)
        finally:
            file.locks.free(run_id)

    def _erase_deleted(self, may_wait: bool) -> None:
        if file := self._find_slowly(may_wait):
            file.erase_deleted()

    def _find_slowly(self, may_wait: bool) -> SQLiteFile | None:
        if not may_wait:
            raise _MustWait
        return self._find(may_wait)

    # Letting go of the file

    def _shut(self) -> None:
        for log in list(self._owners):
            self._free(log, True)
        file, self._file = self._file, None
        if file:
            file.close()

    def _rest(self) -> bool:
        with self._mutex:
            used, self._used = self._used, False
            if not (used or self._owners):
                self._shut()
            return self._file is None

    def _exit(self) -> None:
        """Let the worker finish, and leave the journal as one file unless a daemon thread still uses it."""
        deadline = time.monotonic() + 5
        while self._worker.pending and time.monotonic() < deadline:
            time.sleep(0.001)
        self._used = False
        self._rest()

    def _start_over_in_child(self) -> None:
        if self._file:
            self._file.close(inherited=True)
        self._reset()


_jitter = random.Random()  # not the shared one, whose sequence a user may have seeded
_journals: WeakSet[SQLiteJournal] = WeakSet()
_forking = threading.Lock()
_paused: list[SQLiteJournal] = []


def _before_fork() -> None:
    """A child must close the connections that it inherits, which is safe only if none is in use."""
    _forking.acquire()
    _paused.extend(_journals)
    for journal in _paused:
        journal._mutex.acquire()


def _after_fork(carry_on: Callable[[SQLiteJournal], None]) -> None:
    while _paused:
        carry_on(_paused.pop())
    _forking.release()


@atexit.register
def _before_exit() -> None:
    with _forking:
        journals = list(_journals)
    for journal in journals:
        journal._exit()


if sys.platform != "win32":
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=partial(_after_fork, lambda journal: journal._mutex.release()),
        after_in_child=partial(_after_fork, SQLiteJournal._start_over_in_child),
    )
