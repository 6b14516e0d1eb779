"""What the journals on disk have in common: the format's version, run ids, and events as JSON."""

import json
from collections.abc import Sequence

import msgspec

from treadle.core._errors import ConfigError, JournalError, RunBusy
from treadle.core._events import Event
from treadle.core._messages import clean_text

VERSION = 1
MAX_RUN_ID_CHARS = 512  # at four bytes each, it still fits an entry of a PostgreSQL index

_encoder = msgspec.json.Encoder()
_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)


def check_version(version: int, journal: str) -> None:
    if version > VERSION:
        raise JournalError(
            f"The journal {journal} is in format {version}, from a later release, and this one reads up to "
            f"format {VERSION}. Upgrade Treadle to use it. It was left as it is."
        )


def check_run_id(run_id: str) -> None:
    if not isinstance(run_id, str):
        raise ConfigError(f"A run id is text, not {type(run_id).__name__}. Pass str(run_id).")
    if not 0 < len(run_id) <= MAX_RUN_ID_CHARS:
        raise ConfigError(
            f"A run id has 1 to {MAX_RUN_ID_CHARS} characters, and this one has {len(run_id)}. "
            "Use another, such as a hash of it."
        )
    if "\0" in run_id or clean_text(run_id) != run_id:
        raise ConfigError(f"The run id {run_id!r} holds a NUL or a surrogate. Use one that is plain text.")


def busy(run_id: str) -> RunBusy:
    return RunBusy(f"Run {run_id!r} has another owner. Follow it with get(), or try again once it stops.")


def lost(run_id: str) -> RunBusy:
    return RunBusy(f"Run {run_id!r} has passed to another owner, so nothing more is recorded from here.")


def encode(event: Event) -> bytes:
    try:
        return _encoder.encode(event)
    except UnicodeEncodeError:  # a lone surrogate, as from a file name that is not UTF-8
        return clean_text(json.dumps(msgspec.to_builtins(event), ensure_ascii=False)).encode()
    except TypeError as error:
        raise ConfigError(f"A journal holds JSON, so give it values that have that form. {error}.") from error


def decode(rows: Sequence[tuple[int, bytes | str]], run_id: str, journal: str) -> list[Event]:
    """The events of a run, from its `(seq, event)` rows in order."""
    try:
        # With an event missing, a write that was started could look as if it never had been.
        if rows and rows[-1][0] != len(rows) - 1:
            raise ValueError("an event is missing")
        return [_decoder.decode(event) for _, event in rows]
    except (ValueError, msgspec.DecodeError) as error:
        raise JournalError(
            f"Run {run_id!r} is damaged in the journal {journal}: {error}. Restore it from a backup."
        ) from error
