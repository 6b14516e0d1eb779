"""A private PostgreSQL server on loopback, from the binaries on PATH.

    @pytest.fixture(scope="module")
    def postgres():
        with Postgres() as server:
            yield server

`server.new_database()` gives the URL of an empty database.
"""

import itertools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from support.needs import require


class Postgres:
    def __init__(self):
        pg_ctl = require(
            shutil.which("pg_ctl"),
            "PostgreSQL's pg_ctl is not on PATH. Install the server, such as conda-forge's postgresql.",
        )
        self.password = secrets.token_hex(12)
        self.port = _free_port()
        self._bin = Path(pg_ctl).resolve().parent
        self._numbers = itertools.count()

    def __enter__(self):
        # Not under pytest's folders, which the server's user can't enter when the tests run as root.
        self._home = Path(tempfile.mkdtemp(prefix="treadle-postgres-"))
        try:
            self._create()
            self.start()
        except BaseException:
            shutil.rmtree(self._home)
            raise
        return self

    def __exit__(self, *_):
        if (self._home / "data/postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self._home)

    def url(self, database="postgres"):
        return f"postgresql://treadle:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        name = f"journal_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def sql(self, statement, url=None):
        """Run a statement, and return its rows if it has any."""
        return _execute(statement, url or self.url())

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--pgdata=data", "--log=log")

    def stop(self, mode="fast"):
        """`immediate` is a crash: the next start has to recover."""
        self._run("pg_ctl", "stop", "--wait", "--pgdata=data", f"--mode={mode}")

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def _create(self):
        (self._home / "password").write_text(self.password)
        if user := _server_user():
            for path in (self._home, self._home / "password"):
                os.chown(path, user["user"], user["group"])
        self._run(
            *("initdb", "--pgdata=data", "--username=treadle", "--pwfile=password", "--auth=scram-sha-256"),
            *("--encoding=UTF8", "--locale=C", "--no-sync"),
        )
        with open(self._home / "data/postgresql.conf", "a") as settings:
            settings.write(
                f"listen_addresses = '127.0.0.1'\nport = {self.port}\nunix_socket_directories = ''\n"
                "max_connections = 200\n"
            )

    def _run(self, program, *arguments):
        done = subprocess.run(
            [self._bin / program, *arguments],
            cwd=self._home,
            capture_output=True,
            text=True,
            **_server_user(),
        )
        if done.returncode:
            log = self._home / "log"
            raise RuntimeError(f"{program} failed: {done.stderr}{log.read_text() if log.exists() else ''}")


def expire_leases(where):
    """Spare a test the seconds for which dead owners keep their runs. On SQLite they don't."""
    if where.startswith("postgresql:"):
        _execute("DO $$ BEGIN DELETE FROM treadle_leases; EXCEPTION WHEN undefined_table THEN END $$", where)


def _execute(statement, url):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def _server_user():
    """PostgreSQL refuses to run as root."""
    if os.name != "posix" or os.geteuid():
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
