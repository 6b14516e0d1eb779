"""The options that clients and workers must agree on."""

from treadle.core._errors import ConfigError, missing_extra
from treadle.journal._base import Journal


def shared_journal(journal: object, who: str) -> Journal:
    try:
        from treadle.journal._postgres import PostgresJournal
    except ImportError as error:
        raise missing_extra("A PostgreSQL journal", "durable") from error
    if not isinstance(journal, PostgresJournal):
        raise ConfigError(f"{who} needs a journal that every machine can reach: give it a postgresql:// URL.")
    return journal


def check_queue(queue: object) -> None:
    if not isinstance(queue, str) or not queue.strip() or not queue.isprintable() or len(queue) > 100:
        raise ConfigError(f"A queue's name is 1 to 100 printable characters, not {queue!r}.")
