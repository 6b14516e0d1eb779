"""Real exchanges with the vendors, from the folder or file that TREADLE_RECORDINGS names."""

import functools
import json
from pathlib import Path

from support.needs import data_set


@functools.cache
def _load(place):
    path = Path(place, "recordings.jsonl") if Path(place).is_dir() else Path(place)
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def recordings(protocol):
    place = data_set("TREADLE_RECORDINGS", "recorded vendor traffic")
    return [row for row in _load(place) if row["protocol"] == protocol]
