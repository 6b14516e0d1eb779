"""One step: build the request, pass it through middleware, and record the reply with a plan for its calls."""

import functools
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from treadle.core._errors import ConfigError, ModelError
from treadle.core._events import Replied
from treadle.core._exchange import Reply, Request, TextDelta
from treadle.runtime._fitting import Fitter
from treadle.runtime._sending import Halt, Overflow, Sender
from treadle.runtime._setup import CHOICES
lazy from treadle.runtime._driver import Driver


def chain(
    middleware: Sequence[Any], last: Callable[[Any], Awaitable[Any]]
) -> Callable[[Any], Awaitable[Any]]:
    """`last` inside the middleware, the first of which is outermost."""
    return functools.reduce(
        lambda inner, layer: lambda request: layer(request, inner), reversed(middleware), last
    )


def ungrouped(error: BaseException, signals: tuple[type[BaseException], ...]) -> BaseException:
    """The signal of ours that a middleware's task group has wrapped, if it has."""
    found = error.subgroup(signals) if isinstance(error, BaseExceptionGroup) else None
    return ungrouped(found.exceptions[0], signals) if found else error


class Asker:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.sender = Sender(driver)
        self._fitter = Fitter(driver, weakref.proxy(self))  # A cycle would keep the run in memory.
        setup, state = driver.setup, driver.state
        output = setup.output.instructions(may_call=setup.tool_choice != "none") if setup.output else ""
        self._instructions = "\n\n".join(
            dict.fromkeys(filter(None, (state.instructions, *state.created.history.system, output)))
        )

    def request(self) -> Request:
        driver = self._driver
        choice = driver.setup.tool_choice
        if choice != "none" and driver.state.context[-1] is not driver.state.created.prompt:
            choice = "auto"
        elif choice not in CHOICES:
            choice = driver.planner.wire_name(choice)
        return Request(tuple(driver.state.context), self._instructions, driver.planner.declarations(), choice)

    async def step(self) -> None:
        driver, sender, state = self._driver, self.sender, self._driver.state
        if state.slots:  # Results are stored now, since middleware or a rate limit may take its time.
            await driver.save()
        streams = driver.session.feed is not None and driver.parent is None
        request, can_shrink = self.request(), True
        if self._fitter.is_nearly_full(request):
            await self._fitter.make_room()
            request = self.request()
        while True:
            steps, sender.capped_by = state.steps, None
            try:
                reply = await self.ask(request, streams=streams, can_shrink=can_shrink)
                break
            except Overflow:
                sender.void_deltas("The conversation is too long.")
                can_shrink = await self._fitter.make_room(overflowed=True)
                request = self.request()
        event = driver.planner.plan(reply)
        event.sent = state.steps > steps
        event.capped_by = sender.capped_by if reply.stop == "length" else None
        self._record(event, streams)

    def _record(self, event: Replied, streams: bool) -> None:
        driver, misses = self._driver, self._driver.state.misses
        if streams and not event.sent:
            self.sender.void_deltas("Middleware gave a reply of its own.")
            if event.message.text:
                driver.emit(TextDelta(event.message.text))
        driver.record(event)
        if driver.state.misses > misses and not driver.state.verdict:
            self.sender.void_deltas(event.detail or "The reply was empty.")
        self.sender.keep_deltas()

    async def ask(self, request: Request, *, streams: bool, can_shrink: bool, is_plain: bool = True) -> Reply:
        def send(sent: Request) -> Awaitable[Reply]:
            if not isinstance(sent, Request):
                raise ConfigError("around_model must pass a Request to next: its own, or request.replace(…).")
            plain = is_plain and sent is request
            return self.sender.send(sent, is_plain=plain, streams=streams, can_shrink=can_shrink)

        try:
            reply = await chain(self._driver.setup.around_model, send)(request)
        except BaseExceptionGroup as group:
            raise ungrouped(group, (Halt, Overflow, ModelError)) from None
        if not isinstance(reply, Reply):
            raise ConfigError(
                f"around_model must return a Reply, as `await next(request)` does, not {reply!r}."
            )
        return reply
