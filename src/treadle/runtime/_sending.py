"""Getting one reply: the budget's reservation, retries, and falling back to the next model."""

import asyncio
import logging
import time

from treadle.core._errors import ModelError
from treadle.core._events import Attempted, Reserved, Stopped
from treadle.core._exchange import Delta, Fault, Reply, Request, Tokens
from treadle.core._limits import DEFAULT_OUTPUT_TOKENS, Meter, allowance, count_reached
from treadle.models._model import Model, Prepared
from treadle.models._prices import listed_cost
from treadle.models._retry import MAX_WAIT_S, retry_delay_s
from treadle.runtime._stream import Retrying
lazy from treadle.runtime._driver import Driver

IMAGE_TOKENS = 8_000  # a budget's allowance for one image

logger = logging.getLogger("treadle")


# These two aren't Exceptions, so that they pass through middleware that catches those.
class Halt(BaseException):
    def __init__(self, stop: Stopped) -> None:
        self.stop = stop


class Overflow(BaseException):
    """The vendor says that the conversation is too long."""


def size_of(prepared: Prepared) -> int:
    return prepared.size + IMAGE_TOKENS * prepared.images


class Sender:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._models = list(driver.setup.models)  # The one that last answered stays first, with its cache.
        self._prepared: dict[int, Prepared] = {}
        self._counts_usd = any(scope.limits.usd is not None for scope in driver.scopes)
        self._has_budget = self._counts_usd or any(scope.limits.tokens is not None for scope in driver.scopes)
        self._has_streamed = False
        self.capped_by: Stopped | None = None
        if self._counts_usd:
            driver.setup.check_prices()
            for meter, limits in driver.scopes:
                if limits.usd is not None:
                    self._price_the_past(meter)

    @property
    def model(self) -> Model:
        return self._models[0]

    def _price_the_past(self, meter: Meter) -> None:
        """Requests made before the run had a limit in dollars count against it too."""
        meter.usd += sum(self._cost(self.model, attempt.model, attempt.tokens) for attempt in meter.unpriced)
        meter.unpriced.clear()

    def prepare(self, request: Request) -> Prepared:
        """Encode the conversation for the current model, reusing what was encoded for the step before."""
        model = self.model
        prepared = self._prepared.get(id(model))
        if prepared is None or prepared.request is not request:
            prepared = self._prepared[id(model)] = model.prepare(request, prepared)
        return prepared

    async def send(self, request: Request, *, is_plain: bool, streams: bool, can_shrink: bool) -> Reply:
        """`is_plain` says that the request is the conversation as it stands."""
        self.void_deltas("Middleware sent another request.")
        reasons = []
        for left in reversed(range(len(self._models))):
            try:
                return await self._send_with_retries(request, is_plain, streams)
            except Fault as fault:
                if fault.kind == "overflow" and can_shrink:
                    raise Overflow from fault
                reasons.append(_explain(self.model, fault))
                last = fault
            self._models.append(self._models.pop(0))
            if left:
                failed = self._models[-1].name
                logger.warning("%s failed (%s). Falling back to %s", failed, last.kind, self.model.name)
                self._announce_retry(reasons[-1], 0.0)
        raise ModelError(" ".join(reasons), self._driver.result()) from last

    async def _send_with_retries(self, request: Request, is_plain: bool, streams: bool) -> Reply:
        model, prepared, failures = self.model, self.prepare(request), 0
        while True:
            outcome = await self._attempt(model, prepared, failures, is_plain, streams)
            if isinstance(outcome, Reply):
                return outcome
            failures += 1
            await self._driver.save()
            await asyncio.sleep(outcome)

    async def _attempt(
        self, model: Model, prepared: Prepared, failures: int, is_plain: bool, streams: bool
    ) -> Reply | float:
        """The reply, or the seconds to wait before another attempt. Raises the `Fault` that ends them."""
        driver, traffic = self._driver, self._driver.session.traffic
        await driver.wait_for_reader()
        if traffic.not_before:
            await traffic.wait_for_turn()
        cap, reserved = await self._reserve(model, prepared, is_plain) if self._has_budget else (None, None)
        self._check_steps()
        self._count_in_flight(+1)
        try:
            await driver.save()
            started = time.monotonic()
            with driver.tracing.request(model, prepared.request) as span:
                reply = await model.send(
                    prepared, max_output_tokens=cap, on_deltas=self._emit if streams else None
                )
                span.replied(reply)
        except Fault as fault:
            delay_s = retry_delay_s(fault, failures + 1) if failures < model.retries else None
            released = None if fault.billed else reserved
            seconds = time.monotonic() - started
            driver.record(
                Attempted(model.name, seconds, released=released, error=str(fault), retry_in_s=delay_s)
            )
            if delay_s is None:
                raise
            if fault.kind == "rate_limit":
                traffic.slow_down(delay_s)
            # Only the kind is logged, because a vendor's message may quote the prompt.
            logger.info("%s failed (%s), and is asked again in %.1f s", model.name, fault.kind, delay_s)
            self._announce_retry(str(fault), delay_s)
            return delay_s
        finally:
            self._count_in_flight(-1)
        tokens, is_at_hand = reply.tokens, self._counts_usd or model.given_price or model.is_free
        is_priced = (is_at_hand or driver.session.hands_on) and model.price
        usd = self._cost(model, model.name, tokens) if is_priced else None
        size = size_of(prepared) if is_plain else 0
        released = reserved if tokens.input or tokens.output else None  # With no bill, the worst case stands.
        driver.record(Attempted(model.name, time.monotonic() - started, tokens, usd, size, released))
        return reply

    def _check_steps(self) -> None:
        if stop := count_reached(self._driver.scopes, steps=1):
            raise Halt(stop)

    def _count_in_flight(self, change: int) -> None:
        self._driver.session.traffic.count(change)
        for scope in self._driver.scopes:
            scope.meter.asking += change

    async def _reserve(self, model: Model, prepared: Prepared, is_plain: bool) -> tuple[int, Reserved]:
        driver, traffic = self._driver, self._driver.session.traffic
        input_tokens, anchor = size_of(prepared), driver.state.anchor
        if is_plain and anchor and anchor.model == model.name and anchor.size <= input_tokens:
            input_tokens += anchor.tokens.input - anchor.size  # Only the new bytes need a bound.
        price = model.price if self._counts_usd else model.given_price
        input_usd = input_tokens * price.worst_input / 1e6 if price else 0.0
        output_usd = price.output / 1e6 if price else 0.0
        wanted = model.max_output_tokens or DEFAULT_OUTPUT_TOKENS
        while True:
            allowed = allowance(driver.scopes, input_tokens, input_usd, wanted, output_usd)
            if not (allowed.capped_by and allowed.capped_by.outer and traffic.in_flight):
                break
            await traffic.wait_for_landing()  # Most of what others have reserved will come back.
        self._check_steps()  # before anything is reserved
        if allowed.capped_by and allowed.is_too_small:
            raise Halt(allowed.capped_by)
        self.capped_by = allowed.capped_by
        reserved = Reserved(
            input_tokens + allowed.output_tokens, input_usd + allowed.output_tokens * output_usd
        )
        driver.record(reserved)
        return allowed.output_tokens, reserved

    @staticmethod
    def _cost(model: Model, name: str, tokens: Tokens) -> float:
        is_settled = name == model.name and (model.given_price or model.is_free)
        listed = None if is_settled else listed_cost(name, tokens, time.time())
        assert model.price
        return model.price.cost(tokens) if listed is None else listed

    def _emit(self, deltas: list[Delta]) -> None:
        if deltas:
            self._has_streamed = True
            self._driver.emit(*deltas)

    def _announce_retry(self, error: str, delay_s: float) -> None:
        self._has_streamed = False
        if self._driver.parent is None:  # A sub-agent's deltas aren't streamed, so there are none to void.
            self._driver.emit(Retrying(error, delay_s))

    def void_deltas(self, why: str) -> None:
        if self._has_streamed:
            self._announce_retry(why, 0.0)

    def keep_deltas(self) -> None:
        self._has_streamed = False


def _explain(model: Model, fault: Fault) -> str:
    text = f"{model.name} failed: {str(fault).rstrip('.')}."
    if fault.retry_after_s is not None and fault.retry_after_s > MAX_WAIT_S:
        return (
            f"{text} The vendor asks for a wait, so resume the run in {fault.retry_after_s:.0f} s or later."
        )
    if fault.kind == "overflow":
        return f"{text} Nothing more can be shortened: use a shorter prompt, fewer tools or a larger context."
    return text
