"""The PostgreSQL journal.

An owner holds a lease, under an epoch drawn afresh each time a run is taken. Every append is one statement
that locks the lease and checks the epoch. So a takeover waits for an append under way, the new owner reads
all that the old one will ever store, and a frozen client holds no lock.

As on SQLite, only a flush with `sync` waits for the disk. A server that crashes may forget the others, so the
owner keeps their events until the next sync, and sends them again if the lease's count of them falls short.

A run's statements all go through one of a few workers, in order, each with a connection of its own.
"""

import asyncio
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, LiteralString
from weakref import WeakSet

from treadle.core._errors import JournalError
from treadle.core._events import Event
from treadle.journal._format import busy, check_run_id, check_version, decode, encode, lost
from treadle.journal._postgres_server import Connection, Server
from treadle.journal._worker import Worker

_CONNECTIONS = 8
_IDLE_S = 30.0
_RENEW_S = 1.0
_MOST_UNSYNCED_EVENTS = 200
_MOST_UNSYNCED_BYTES = 1 << 20

# No one can renew while the server is down, so its start counts as a renewal.
_LIVE = "greatest(lease.renewed, pg_postmaster_start_time()) > clock_timestamp() - interval '4 s'"
_TAKE = f"""
INSERT INTO treadle_leases AS lease VALUES ($1, $2, clock_timestamp(), 0)
ON CONFLICT (run_id) DO UPDATE SET epoch = $2, renewed = clock_timestamp(), stored = 0
WHERE $3 OR lease.epoch = $2 OR NOT {_LIVE}
RETURNING 1
"""
_RENEW = """
UPDATE treadle_leases SET renewed = clock_timestamp()
WHERE (run_id, epoch) IN (SELECT * FROM unnest($1::text[], $2::bigint[]))
RETURNING epoch
"""
_FREE = "DELETE FROM treadle_leases WHERE run_id = $1 AND epoch = $2 RETURNING 1"
# $3 holds events, parted by U+001E, which never occurs in JSON. They go from seq $4 up to $5, provided that
# the server has those up to $6, and $7 asks for a sync. A conflict is this owner's own earlier try.
_APPEND = """
WITH lease AS (
    UPDATE treadle_leases SET stored = $5 WHERE run_id = $1 AND epoch = $2 AND stored >= $6 RETURNING 1
), appended AS (
    INSERT INTO treadle_events (run_id, seq, event)
    SELECT $1, $4::integer + number - 1, event
    FROM lease, unnest(string_to_array(convert_from($3, 'UTF8'), chr(30))) WITH ORDINALITY new (event, number)
    ON CONFLICT DO NOTHING
)
SELECT CASE WHEN NOT $7 THEN set_config('synchronous_commit', 'off', true) END FROM lease
"""
# The first row is the run's standing, seen at the same moment as its events.
_READ = f"""
SELECT -1 AS seq, NULL, EXISTS (SELECT FROM treadle_leases lease WHERE run_id = $1 AND {_LIVE}), max(version)
FROM treadle_format
UNION ALL SELECT seq, event, NULL, NULL FROM treadle_events WHERE run_id = $1
ORDER BY seq
"""
_RUN_IDS = "SELECT run_id FROM treadle_events WHERE seq = 0 ORDER BY position DESC"
_DELETE = """
WITH lease AS (SELECT FROM treadle_leases WHERE run_id = $1 AND epoch = $2 FOR SHARE),
deleted AS (DELETE FROM treadle_events USING lease WHERE run_id = $1 RETURNING 1)
SELECT EXISTS (SELECT FROM deleted) FROM lease
"""


class _Lane:
    """A worker and its connection."""

    def __init__(self, server: Server) -> None:
        self.connection = Connection(server)
        self.worker = Worker(self.connection.close, _IDLE_S)


class PostgresLog:
    """A run in the hands of its owner. The owner appends to the queue, and only the worker takes from it."""

    def __init__(self, journal: PostgresJournal, run_id: str) -> None:
        self.run_id = run_id
        self.epoch = secrets.randbits(63)  # drawn here, so that a take which is tried again knows its own
        self.events: list[Event] = []
        self._journal = journal
        self._lane = journal.lane(run_id)
        self._renewer = journal.renewer
        self._synced = 0
        self._queued: list[bytes] = []  # all that come after the synced events
        self._sent = 0  # how many of those the server has acknowledged
        self._is_lost = False
        self._callbacks: list[Callable[[], None]] = []

    def append(self, event: Event) -> None:
        self._queued.append(encode(event))

    async def flush(self, *, sync: bool = False) -> None:
        if self._queued or self._is_lost:
            await self._do(partial(self._store, sync))

    def on_lost(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if self._is_lost:
            self.lose()

    async def close(self) -> None:
        await self._do(self.finish)

    async def _do(self, work: Callable[[float], None]) -> None:
        if self._renewer is not self._journal.renewer:  # this is a forked child, and the run is its parent's
            raise lost(self.run_id)
        await self._journal.do(self._lane, work)

    def lose(self) -> None:
        self._is_lost = True
        self._renewer.remove(self)
        with suppress(IndexError):  # two threads may find out at once
            while True:
                callback = self._callbacks.pop()
                with suppress(RuntimeError):  # its event loop has closed
                    callback()

    def take(self, force: bool, deadline: float) -> None:
        self._lease(force, deadline)
        try:
            self.events, _ = self._journal.load(self.run_id, deadline)
        except JournalError:
            self.finish(deadline)
            raise
        self._synced = len(self.events)  # the lease's commit has synced all before it

    def finish(self, deadline: float) -> None:
        try:
            if self._queued:
                self._store(True, deadline)
        finally:
            if self._renewer.remove(self):
                with suppress(JournalError):  # the lease then runs out by itself
                    self._execute(_FREE, deadline=deadline)

    def delete(self, deadline: float) -> bool:
        self._lease(False, deadline)
        try:
            rows = self._execute(_DELETE, deadline=deadline)
        finally:
            self.finish(deadline)
        if not rows:
            raise busy(self.run_id)
        return bool(rows[0][0])

    def _lease(self, force: bool, deadline: float) -> None:
        if not self._execute(_TAKE, force, deadline=deadline):
            raise busy(self.run_id)
        self._renewer.add(self)

    def _store(self, sync: bool, deadline: float) -> None:
        batch = self._queued[:]
        if self._is_lost:
            raise lost(self.run_id)
        if len(batch) == (0 if sync else self._sent):
            return
        sync = sync or len(batch) > _MOST_UNSYNCED_EVENTS or sum(map(len, batch)) > _MOST_UNSYNCED_BYTES

        def append(skip: int) -> bool:
            first, end = self._synced + skip, self._synced + len(batch)
            events = b"\x1e".join(batch[skip:])
            return bool(self._execute(_APPEND, events, first, end, skip and first, sync, deadline=deadline))

        if not (append(self._sent) or append(0)):
            self.lose()
            raise lost(self.run_id)
        if sync:
            del self._queued[: len(batch)]
            self._synced += len(batch)
        self._sent = 0 if sync else len(batch)

    def _execute(self, query: LiteralString, *parameters: Any, deadline: float) -> list[Any]:
        return self._lane.connection.execute(query, (self.run_id, self.epoch, *parameters), deadline)


class _Renewer:
    """Keeps leases alive from a thread and a connection of its own, whatever blocks the runs themselves."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._mutex = threading.RLock()
        self._logs: WeakSet[PostgresLog] = WeakSet()  # one that is dropped without `close` runs out
        self._serving = False
        self._last_used = 0.0

    def add(self, log: PostgresLog) -> None:
        with self._mutex:
            self._logs.add(log)
            self._last_used = time.monotonic()
            if not self._serving:
                threading.Thread(target=self._serve, name="treadle-leases", daemon=True).start()
                self._serving = True

    def remove(self, log: PostgresLog) -> bool:
        with self._mutex:
            held = log in self._logs
            self._logs.discard(log)
            return held

    def _serve(self) -> None:
        connection = Connection(self._server)
        while self._is_needed():
            time.sleep(_RENEW_S)
            with suppress(JournalError):  # the next round tries again, and appends are fenced regardless
                self._renew(connection)
        connection.close()

    def _is_needed(self) -> bool:
        with self._mutex:
            self._serving = bool(self._logs) or time.monotonic() - self._last_used < _IDLE_S
            return self._serving

    def _renew(self, connection: Connection) -> None:
        with self._mutex:
            logs = list(self._logs)
        if logs:
            leases = [log.run_id for log in logs], [log.epoch for log in logs]
            kept = {epoch for (epoch,) in connection.execute(_RENEW, leases, self._server.deadline())}
            for log in logs:
                if log.epoch not in kept and self.remove(log):  # one that closed meanwhile is not lost
                    log.lose()


class PostgresJournal:
    def __init__(self, url: str) -> None:
        self._server = Server(url)
        self._reset()
        _journals.add(self)

    def _reset(self) -> None:
        self._lanes = [_Lane(self._server) for _ in range(_CONNECTIONS)]
        self.renewer = _Renewer(self._server)

    async def own(self, run_id: str, *, force: bool = False) -> PostgresLog:
        check_run_id(run_id)
        log, lane = PostgresLog(self, run_id), self.lane(run_id)
        try:
            await self.do(lane, lambda deadline: log.take(force, deadline))
        except asyncio.CancelledError:
            lane.worker.submit(lambda: log.finish(self._server.deadline()))  # it takes the run all the same
            raise
        return log

    async def read(self, run_id: str) -> tuple[list[Event], bool]:
        check_run_id(run_id)
        return await self.do(self.lane(run_id), lambda deadline: self.load(run_id, deadline))

    async def run_ids(self) -> list[str]:
        lane = self._lanes[0]
        rows = await self.do(lane, lambda deadline: lane.connection.execute(_RUN_IDS, (), deadline))
        return [run_id for (run_id,) in rows]

    async def delete(self, run_id: str) -> bool:
        check_run_id(run_id)
        return await self.do(self.lane(run_id), PostgresLog(self, run_id).delete)

    def lane(self, run_id: str) -> _Lane:
        return self._lanes[hash(run_id) % _CONNECTIONS]

    async def do[T](self, lane: _Lane, work: Callable[[float], T]) -> T:
        deadline = self._server.deadline()
        return await lane.worker.do(lambda: work(deadline))

    def load(self, run_id: str, deadline: float) -> tuple[list[Event], bool]:
        (_, _, owned, version), *rows = self.lane(run_id).connection.execute(_READ, (run_id,), deadline)
        check_version(version, self._server.name)
        return decode([row[:2] for row in rows], run_id, self._server.name), owned


_journals: WeakSet[PostgresJournal] = WeakSet()


def _start_over_in_child() -> None:
    """A forked child has none of its parent's threads, and must not speak on its parent's connections."""
    for journal in _journals:
        journal._reset()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_over_in_child)
