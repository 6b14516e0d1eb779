"""Reaching a PostgreSQL journal: its URL, its tables, and a connection that rides out a restart."""

import os
import re
import time
from typing import Any, LiteralString

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import InsufficientPrivilege, ReadOnlySqlTransaction

from treadle.core._errors import ConfigError, JournalError
from treadle.journal._format import VERSION, check_version

_OUTAGE_S = 20.0
_FIRST_CONTACT_S = 3.0  # shorter, since a server that never answered is most often a mistake in the URL
_DEFAULTS = {
    "fallback_application_name": "treadle",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "10000",
}

# One message, so that a client that freezes can't keep the lock that racing creators wait for.
_SCHEMA = f"""
SELECT pg_advisory_xact_lock({int.from_bytes(b"Treadle")});
CREATE TABLE IF NOT EXISTS treadle_events (
    position bigint GENERATED ALWAYS AS IDENTITY,
    run_id text COLLATE "C" NOT NULL,
    seq integer NOT NULL,
    event text NOT NULL,
    PRIMARY KEY (run_id, seq)
);
CREATE TABLE IF NOT EXISTS treadle_leases (
    run_id text COLLATE "C" PRIMARY KEY,
    epoch bigint NOT NULL,
    renewed timestamptz NOT NULL,
    stored integer NOT NULL
);
CREATE TABLE IF NOT EXISTS treadle_format (version integer PRIMARY KEY);
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM treadle_format) THEN
        CREATE INDEX IF NOT EXISTS treadle_runs ON treadle_events (position) WHERE seq = 0;
        INSERT INTO treadle_format VALUES ({VERSION});
    END IF;
END $$;
"""
# Fencing counts on each statement seeing the latest lease, and a write on its start being on disk.
_SESSION = """
SET default_transaction_isolation = 'read committed';
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
"""


class Server:
    """Where the journal is. `name` leaves out the user and the password."""

    def __init__(self, url: str) -> None:
        self._parameters = _parse(url)
        host, port, database = (self._parameters.get(key, "") for key in ("host", "port", "dbname"))
        self.name = f"postgresql://{host}{port and ':'}{port}/{database}"
        self.answered = False

    def deadline(self) -> float:
        """Until when to keep trying a statement that is asked for now."""
        return time.monotonic() + (_OUTAGE_S if self.answered else _FIRST_CONTACT_S)

    def connect(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(**self._parameters, autocommit=True, prepare_threshold=1)
        self.answered = True
        try:
            self._set_up(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _set_up(self, connection: psycopg.Connection[Any]) -> None:
        encoding = connection.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise JournalError(
                f"The database of the journal {self.name} is in {encoding}, which can't hold all text. "
                "Use one made with ENCODING 'UTF8'."
            )
        connection.execute(_SESSION, prepare=False)
        if connection.execute("SELECT to_regclass('treadle_format')").fetchall() == [(None,)]:
            connection.execute(_SCHEMA, prepare=False)
        [(version,)] = connection.execute("SELECT max(version) FROM treadle_format").fetchall()
        check_version(version, self.name)

    def explain(self, error: psycopg.Error) -> JournalError:
        if isinstance(error, InsufficientPrivilege):
            advice = "Grant this role CREATE on the schema, or all rights to the treadle_ tables."
        elif isinstance(error, ReadOnlySqlTransaction):
            advice = "Name a database that takes writes, not a replica."
        elif error.sqlstate == "53100":
            advice = "The server's disk is full. Free some space, then resume the run."
        else:
            advice = "Check the server and the URL, then try again."
        cause = error.diag.message_primary or str(error).partition("\n")[0]
        return JournalError(f"The journal {self.name} can't be used ({cause}). {advice}")


class Connection:
    """One thread's way to the server, opened when needed."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._cursor: psycopg.RawCursor[Any] | None = None

    def execute(self, query: LiteralString, parameters: tuple[Any, ...], deadline: float) -> list[Any]:
        """Run one statement, which must be safe to repeat: a lost connection hides whether it took effect."""
        delay_s = 0.0
        while True:
            try:
                self._cursor = self._cursor or psycopg.RawCursor(self._server.connect())
                return self._cursor.execute(query, parameters).fetchall()
            except psycopg.Error as error:
                stale = self._cursor is not None and self._cursor.connection.broken
                passing = stale or (self._cursor is None and isinstance(error, psycopg.OperationalError))
                self.close()
                if not passing or (delay_s and time.monotonic() > deadline):
                    # Not chained: the driver's frames and its error both hold the password.
                    raise self._server.explain(error) from None
            time.sleep(delay_s)
            delay_s = min(2 * delay_s + 0.01, 0.5)

    def close(self) -> bool:
        cursor, self._cursor = self._cursor, None
        if cursor:
            cursor.connection.close()
        return True


def _parse(url: str) -> dict[str, Any]:
    """libpq's parameters. A password that is read as a host or a database would end up in error messages."""
    authority, path = re.findall(r"://([^/]*)([^?]*)", url)[0]
    try:
        given = None if authority.count("@") > 1 or "@" in path else conninfo_to_dict(url)
    except psycopg.Error, UnicodeError:
        given = None
    if given is None:
        raise ConfigError(
            "The journal's URL can't be read. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "with any @, /, % or space inside those parts percent-encoded (urllib.parse.quote)."
        )
    timeout = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", "5")}
    return _DEFAULTS | timeout | given | {"client_encoding": "UTF8"}
