"""Options and input that several commands share."""

import os
from argparse import Namespace

lazy from platformdirs import user_data_dir

from treadle.core._errors import ConfigError


def journal_of(args: Namespace) -> str:
    """`--journal`, else the one that is implied. A path is made absolute."""
    place: str = implied_journal() if args.journal is None else args.journal
    is_path = place not in ("", ":memory:") and "://" not in place  # The journal itself judges the rest.
    return absolute(place) if is_path else place


def implied_journal() -> str:
    return os.environ.get("TREADLE_JOURNAL") or default_journal()


def default_journal() -> str:
    return os.path.join(user_data_dir("treadle", appauthor=False), "runs.db")


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def prompt_from(piped: bytes) -> str:
    try:
        return piped.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"The prompt is not UTF-8 text (at byte {error.start}). Save it as UTF-8."
        ) from None


def uses_workers(args: Namespace) -> bool:
    if bool(args.temporal) != bool(args.queue):
        raise ConfigError("--temporal and --queue go together. Give both, or neither.")
    return bool(args.temporal)
