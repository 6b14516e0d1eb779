"""What a run may use, and the count of what it has used."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, structs

from treadle.core._errors import ConfigError
from treadle.core._events import Attempted, Delegated, Event, InnerCalled, Replied, Reserved, Stopped

DEFAULT_OUTPUT_TOKENS = 8192
LEAST_OUTPUT_TOKENS = 256


class Limits(Struct, frozen=True, kw_only=True):
    """Caps on a whole run, over resumes. `None` means no limit."""

    steps: int | None = 50
    calls: int | None = 500
    repeats: int | None = 5
    usd: float | None = None
    tokens: int | None = None
    seconds: float | None = None
    tool_seconds: float | None = None
    result_chars: int | None = 40_000

    def __post_init__(self) -> None:
        for name, value in structs.asdict(self).items():
            kinds = (int, float) if name in ("usd", "seconds", "tool_seconds") else (int,)
            if value is not None and (
                isinstance(value, bool) or not isinstance(value, kinds) or not value >= 0
            ):
                wanted = "a number" if float in kinds else "a whole number"
                raise ConfigError(
                    f"Limits({name}={value!r}) must be {wanted} from 0 up, or None for no limit."
                )


class Meter(Struct):
    """What a run and its sub-agents have used.

    `held` is the worst case of requests that are in flight or whose bill never arrived.
    """

    steps: int = 0
    asking: int = 0  # requests in flight, each of which may become a step
    calls: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0.0
    unpriced: list[Attempted] = []
    held_tokens: int = 0
    held_usd: float = 0.0

    def count(self, event: Event) -> None:
        match event:
            case Attempted():
                self._count_attempt(event)
            case Replied():
                self.steps += not event.sent
                self.calls += sum(not plan.is_answer for plan in event.plans)
            case Reserved():
                self.held_tokens += event.tokens
                self.held_usd += event.usd
            case InnerCalled():
                self.calls += 1
            case Delegated():
                self.count(event.event)

    def _count_attempt(self, attempt: Attempted) -> None:
        if attempt.released:
            self.held_tokens -= attempt.released.tokens
            self.held_usd -= attempt.released.usd
        if attempt.error is not None:
            return
        self.steps += 1
        self.input_tokens += attempt.tokens.input
        self.cached_tokens += attempt.tokens.cache_read
        self.output_tokens += attempt.tokens.output
        if attempt.usd is None:
            self.unpriced.append(attempt)
        else:
            self.usd += attempt.usd


class Scope(NamedTuple):
    """Limits, and the meter that they bind. A run's own comes first, then those of its parents or batch."""

    meter: Meter
    limits: Limits


class Allowance(NamedTuple):
    """The output that a request may ask for, and the limit that lowered it, if one did."""

    output_tokens: int
    capped_by: Stopped | None

    @property
    def is_too_small(self) -> bool:
        return self.capped_by is not None and self.output_tokens < LEAST_OUTPUT_TOKENS


def count_reached(scopes: Sequence[Scope], *, steps: int = 0, calls: int = 0) -> Stopped | None:
    """The stop that is due if this many more steps or calls would pass a limit."""
    for depth, (meter, limits) in enumerate(scopes):
        if steps and limits.steps is not None and meter.steps + meter.asking + steps > limits.steps:
            return Stopped("limit", "steps", outer=depth)
        if limits.calls is not None and meter.calls + calls > limits.calls:
            return Stopped("limit", "calls", outer=depth)
    return None


def allowance(
    scopes: Sequence[Scope], input_tokens: int, input_usd: float, wanted: int, usd_per_output_token: float
) -> Allowance:
    """Allow half of what each budget has left after the input, so that one lost reply can't spend it all."""
    best = Allowance(wanted, None)
    for depth, (meter, limits) in enumerate(scopes):
        left: dict[str, float] = {}
        if limits.tokens is not None:
            used = meter.input_tokens + meter.output_tokens + meter.held_tokens
            left["tokens"] = limits.tokens - used - input_tokens
        if limits.usd is not None:
            usd = limits.usd - meter.usd - meter.held_usd - input_usd
            if usd_per_output_token or usd < 0:
                left["usd"] = usd / (usd_per_output_token or 1)
        for name, tokens in left.items():
            if tokens / 2 < best.output_tokens:
                best = Allowance(max(0, int(tokens / 2)), Stopped("limit", name, outer=depth))
    return best
