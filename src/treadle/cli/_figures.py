"""Times and counts, for people."""

import math
from datetime import datetime

_UNITS = ((2 * 86400, 86400, "d"), (2 * 3600, 3600, "h"), (120, 60, "min"), (10, 1, "s"))


def duration(seconds: float) -> str:
    for least, size, unit in _UNITS:
        if seconds >= least:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{max(0.0, seconds) * 1000:.0f} ms"


def ticks(seconds: float) -> tuple[float, list[str]]:
    """A round interval that fits two to five times into `seconds`, and a label for each multiple of it."""
    size, unit = next(((size, unit) for _, size, unit in _UNITS if seconds >= 2 * size), (0.001, "ms"))
    total = seconds / size
    power = 10 ** math.floor(math.log10(total / 5))
    interval = next(power * factor for factor in (1, 2, 5, 10) if total / (power * factor) < 6)
    return interval * size, [f"{n * interval:g} {unit}" for n in range(1, int(total / interval) + 1)]


def moment(at: float) -> str:
    return datetime.fromtimestamp(at).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"
