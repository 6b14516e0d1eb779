"""Real exchanges with the vendors, from the folder or file that TREADLE_RECORDINGS names."""

import functools
import json
import os
from pathlib import Path

from support.needs import require


@functools.cache
def _load(place):
    path = Path(place, "recordings.jsonl") if Path(place).is_dir() else Path(place)
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def recordings(protocol):
    place = os.environ.get("TREADLE_RECORDINGS", "")
    require(place and Path(place).exists(), "recorded vendor traffic: set TREADLE_RECORDINGS to its folder")
    return [row for row in _load(place) if row["protocol"] == protocol]
