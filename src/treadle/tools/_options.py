"""Checks on the options of the ready-made tools, where a slip could loosen a guard."""

import math
import os
from collections.abc import Iterable

from treadle.core._errors import ConfigError


def flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):  # "false" would count as true
        raise ConfigError(f"`{name}` is true or false, not {value!r}.")
    return value


def positive[Number: (int, float)](name: str, value: Number) -> Number:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ConfigError(f"`{name}` is a number above 0, not {value!r}.")
    return value


def several[T](name: str, values: Iterable[T]) -> list[T]:
    if isinstance(values, str | os.PathLike) or not isinstance(values, Iterable):
        raise ConfigError(f"`{name}` is a list. For one item, write [{values!r}].")
    return list(values)
