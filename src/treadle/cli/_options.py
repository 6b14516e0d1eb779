"""Options that several commands share."""

from __future__ import annotations

import os
from argparse import Namespace

from treadle.core._errors import ConfigError


def journal_of(args: Namespace) -> str:
    """`--journal`, else TREADLE_JOURNAL, else a file in the user's data folder. A path is made absolute."""
    place: str | None = (
        args.journal if args.journal is not None else os.environ.get("TREADLE_JOURNAL") or None
    )
    if place is None:
        return default_journal()
    is_path = place not in ("", ":memory:") and "://" not in place  # The journal itself judges the rest.
    return absolute(place) if is_path else place


def default_journal() -> str:
    from platformdirs import user_data_dir

    return os.path.join(user_data_dir("treadle", appauthor=False), "runs.db")


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def uses_workers(args: Namespace) -> bool:
    if bool(args.temporal) != bool(args.queue):
        raise ConfigError("--temporal and --queue go together. Give both, or neither.")
    return bool(args.temporal)
