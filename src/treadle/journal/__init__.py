"""Where runs are kept: in a SQLite file, in PostgreSQL, or in memory."""

import os
import re
from weakref import WeakValueDictionary

from treadle.core._errors import ConfigError, missing_extra
from treadle.journal._base import Journal, Log
lazy from treadle.journal._sqlite import SQLiteJournal

__all__ = ["Journal", "Log", "open_journal"]

_WHAT_WORKS = "Give the path of a file, such as 'runs.db', or a postgresql:// URL."

_shared: WeakValueDictionary[str, Journal] = WeakValueDictionary()


def open_journal(where: str | os.PathLike[str]) -> Journal:
    """The journal at a path or a `postgresql://` URL. Nothing is opened or made until its first use.

    A process has one object for each place, and a relative path is fixed now.
    """
    place = os.fspath(where) if isinstance(where, os.PathLike) else where
    if not isinstance(place, str):
        raise ConfigError(f"A journal can't be of type {type(place).__name__}. {_WHAT_WORKS}")
    if place.startswith(("postgresql://", "postgres://")):
        return _shared.get(place) or _shared.setdefault(place, _open_postgres(place))
    # A Path turns "://" into ":/". Only the scheme is quoted, since the rest may hold a password.
    if scheme := re.match(r"\s*([\w+]{2,}):/", place):
        raise ConfigError(f"This journal is a {scheme[1]!r} URL in a form that can't be used. {_WHAT_WORKS}")
    if place in ("", ":memory:") or "\0" in place:
        raise ConfigError(f"The journal {place!r} names no file. {_WHAT_WORKS} To keep none, leave it out.")
    path = os.path.realpath(os.path.expanduser(place))
    return _shared.get(path) or _shared.setdefault(path, SQLiteJournal(path))


def _open_postgres(url: str) -> Journal:
    try:
        from treadle.journal._postgres import PostgresJournal
    except ImportError as error:
        raise missing_extra("A PostgreSQL journal", "durable") from error
    return PostgresJournal(url)
