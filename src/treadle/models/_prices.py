"""What tokens cost: at a price that the user gives, or at the one that genai-prices lists."""

import math
import re
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import force_setattr
lazy from genai_prices.data_snapshot import get_snapshot
lazy from genai_prices.types import ModelInfo, ModelPrice

from treadle.core._errors import ConfigError
from treadle.core._exchange import Tokens
from treadle.models._vendors import VENDORS

# What may follow a listed name without making it another model: a date, a revision or a channel.
_SAME_MODEL = r"(?:[-@](?:\d{2,8}|latest|preview|exp|v\d))*"


class Price(Struct, frozen=True):
    """Dollars per million tokens. A cache rate that is left out is the `input` rate."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for field in self.__struct_fields__:
            rate = getattr(self, field)
            if rate is None and field.startswith("cache"):
                continue
            if isinstance(rate, bool) or not hasattr(rate, "__float__") or not 0 <= float(rate) < math.inf:
                raise ConfigError(
                    f"Price.{field} must be dollars per million tokens, 0 or more, not {rate!r}."
                )
            force_setattr(self, field, float(rate))

    @property
    def worst_input(self) -> float:
        """The dearest rate at which an input token can be charged."""
        return max(self.input, self.cache_read or 0.0, self.cache_write or 0.0)

    def cost(self, tokens: Tokens) -> float:
        """In dollars."""
        read = min(tokens.cache_read, tokens.input)
        written = min(tokens.cache_write, tokens.input - read)
        return (
            (tokens.input - read - written) * self.input
            + read * (self.input if self.cache_read is None else self.cache_read)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + tokens.output * self.output
        ) / 1e6


FREE = Price(0, 0)


def listed_cost(model_name: str, tokens: Tokens, at: float) -> float | None:
    """The dollars that one request cost at the Unix time `at`, or None where no price is listed."""
    if model_name.partition(":")[0] == "local":
        return 0.0
    listing = _listing(model_name)
    if listing is None or listed_price(model_name) is None:
        return None
    price = _price(listing.get_prices(datetime.fromtimestamp(at, UTC)), tokens.input)
    return None if price is None else price.cost(tokens)


@lru_cache(maxsize=1024)
def listed_price(model_name: str) -> Price | None:
    """The worst case: each rate at its dearest, over all tiers and times of day, from today on."""
    listing = _listing(model_name)
    if listing is None:
        return None
    prices = [price for period in _periods(listing) for size in (0, 2**62) if (price := _price(period, size))]
    if not prices:
        return None
    return Price(
        max(price.input for price in prices),
        max(price.output for price in prices),
        max(price.input if price.cache_read is None else price.cache_read for price in prices),
        max(price.input if price.cache_write is None else price.cache_write for price in prices),
    )


def listed_context_tokens(model_name: str) -> int | None:
    listing = _listing(model_name)
    return None if listing is None else listing.context_window


def _periods(listing: ModelInfo) -> list[ModelPrice]:
    """The sets of rates that a later one has not yet replaced."""
    if not isinstance(listing.prices, list):
        return [listing.prices]
    periods: list[ModelPrice] = []
    for each in listing.prices:
        if (
            each.constraint
            and hasattr(each.constraint, "start_date")
            and each.constraint.active(datetime.now(UTC))
        ):
            periods.clear()
        periods.append(each.prices)
    return periods


def _price(listed: ModelPrice, input_tokens: int) -> Price | None:
    """The rates for a prompt of this size. A hosted model listed at $0 has no known price."""

    def rate(name: str) -> float | None:
        value: Any = getattr(listed, f"{name}_mtok")
        if hasattr(value, "tiers"):
            value = [value.base, *(tier.price for tier in value.tiers if input_tokens > tier.start)][-1]
        return None if value is None else float(value)

    input_rate, output_rate = rate("input"), rate("output")
    if not input_rate or not output_rate:
        return None
    return Price(input_rate, output_rate, rate("cache_read"), rate("cache_write"))


@lru_cache(maxsize=1024)
def _listing(model_name: str) -> ModelInfo | None:
    prefix, _, name = model_name.lower().partition(":")
    vendor = VENDORS.get(prefix)
    if vendor is None or not vendor.listed_as:
        return None
    name = name.removeprefix("models/")
    try:
        _, listing = get_snapshot().find_provider_model(name, None, vendor.listed_as, None)
    except LookupError:
        return None
    return listing if _is_named(name, listing.id) or _matches_closely(name, listing.match) else None


def _matches_closely(name: str, clause: Any) -> bool:
    """The list also matches by prefix and substring, which would give a new model an old one's price."""
    if hasattr(clause, "or_"):
        return any(_matches_closely(name, each) for each in clause.or_)
    for kind in ("equals", "starts_with", "contains"):
        if hasattr(clause, kind):
            return _is_named(name, getattr(clause, kind))
    return hasattr(clause, "regex") and clause.regex.endswith("$") and clause.is_match(name)


def _is_named(name: str, listed: str) -> bool:
    return re.fullmatch(re.escape(listed.lower().rstrip("-")) + _SAME_MODEL, name) is not None
