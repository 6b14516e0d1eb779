"""Holding today's agent against a recorded run.

The log is folded as for a resume, and before each event the agent's own parts are asked what they would
do there: `decide`, the planner, the budget, middleware and `approve=`. Only the log moves the state, so
crashes, races and waits come out as they were recorded. Models and tools are replaced by stand-ins.
"""

import copy
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property

from treadle.core._decisions import Decision
from treadle.core._errors import ConfigError, ModelError
from treadle.core._events import (
    Asked,
    Attempted,
    CallFinished,
    CallStarted,
    Compacted,
    Created,
    Decided,
    Delegated,
    Event,
    Offered,
    Opened,
    Queued,
    Replied,
    Reserved,
    Stopped,
    Warned,
)
from treadle.core._exchange import Reply, Request
from treadle.core._loop import decide
from treadle.core._state import Pause, Slot, State
from treadle.runtime._asking import Asker, chain
from treadle.runtime._calling import Invocation
from treadle.runtime._deciding import storable
from treadle.runtime._driver import Driver
from treadle.runtime._result import pending_of
from treadle.runtime._sending import Halt
from treadle.runtime._session import Session
from treadle.runtime._setup import CHOICES, Setup
from treadle.runtime._tracing import Tracing
from treadle.testing import _differences as differences
from treadle.testing._stand_ins import RecordedTool, silenced
from treadle.tools._outcome import describe_failure
from treadle.tools._toolbox import Toolbox

_CLOCK_SLACK_S = 0.1  # between the clock that stopped a run and the one that dated its events


class Parted(BaseException):
    """The agent has left the recorded path, so the rest of the log says nothing about it."""


class Recording:
    """What a run and its sub-agents share: the differences found, and who made which decision."""

    def __init__(self, events: Iterable[Event], ignored: Collection[str]) -> None:
        self.ignored = ignored
        self.found: list[str] = []
        self.by_function: dict[str, Decision] = {}
        # A person's decisions come between owners, or just before `Opened`. The rest are from `approve=`.
        is_owned, latest = False, {}
        for event in events:
            inner = event
            while isinstance(inner, Delegated):
                inner = inner.event
            if isinstance(inner, Decided):
                latest[inner.pause] = inner.decision
                continue
            if is_owned and not isinstance(event, Opened | Queued):
                self.by_function |= latest
            latest = {}
            if isinstance(event, Opened | Queued | Stopped):
                is_owned = isinstance(event, Opened)


class Follower(Driver):
    """A driver that follows a log, and keeps what it would have recorded to compare with that."""

    def __init__(
        self,
        setup: Setup,
        box: Toolbox,
        state: State,
        session: Session,
        parent: tuple[Driver, int] | None,
        recording: Recording,
    ) -> None:
        setup = copy.copy(setup)
        setup.models = tuple(map(silenced, setup.models))
        if "middleware" in recording.ignored:
            setup.around_model = setup.around_tool = ()
        super().__init__(setup, box, state, session, parent)
        self.tracing = Tracing()
        self._recording = recording
        self._children: dict[int, Follower] = {}
        self._would_record: list[Event] = []
        self._attempts: list[Attempted] = []  # for the reply that is to come
        self._is_reserved = False
        self._over_budget: Stopped | None = None
        self._step = 0
        self._ending = ""  # how the latest stop differs, which counts only if the run never went on

    def record(self, event: Event) -> None:
        self._would_record.append(event)

    def finish(self, event: CallFinished) -> None:
        self.record(event)

    @cached_property
    def _questioner(self) -> Asker:
        return Asker(self)

    def _note(self, difference: str) -> None:
        if difference:
            self._recording.found.append(f"At {self._place()}: {difference}")

    def _part(self, difference: str) -> None:
        self._note(difference)
        if difference:
            raise Parted

    def _place(self) -> str:
        place = f"step {self._step}" if self._step else "the start"
        if self.parent and isinstance(outer := self.parent[0], Follower):
            return f"{outer._place()}, in {outer.state.slots[self.parent[1]].plan.tool} at {place}"
        return place

    async def check(self, event: Event) -> None:
        """Compare `event`, which is yet to be applied, with what the agent would do now."""
        self._would_record.clear()
        match event:
            case Opened():
                await self._check_start(event)
            case Offered():
                self._check_offer(event)
            case Reserved() | Attempted():
                await self._check_request(event)
            case Compacted(summary=summary) if summary:
                self._attempts = []
            case Replied():
                await self._check_reply(event)
            case Warned() | CallStarted() | Asked():
                self._check_turn(event)
            case CallFinished():
                await self._check_result(self.state.slots[event.call], event)
            case Decided() if event.pause in self._recording.by_function:
                await self._check_approval(self.state.pauses[event.pause], event.decision)
            case Delegated():
                await self._check_child(self.state.slots[event.call], event.event)
            case Stopped():
                await self._check_stop(event)

    def check_ending(self) -> None:
        for child in self._children.values():
            child.check_ending()
        self._part(self._ending)

    async def _check_start(self, event: Opened) -> None:
        self._attempts, self._ending, self._is_reserved = [], "", False
        if self.state.instructions is not None:
            return  # A resume keeps those of the start.
        setup, ignored = self.setup, self._recording.ignored
        has_hooks = callable(setup.instructions) or self._approve or setup.around_model or setup.around_tool
        if event.has_deps and has_hooks and self.session.deps is None:
            raise ConfigError("This run was given deps, which are never stored. Pass deps= to replay.")
        if "instructions" not in ignored:
            now = await self._instructions()
            self._note(differences.in_text("the instructions differ", event.instructions or "", now))
        if "declarations" not in ignored and event.tools is not None:
            self._note(differences.in_declarations(event.tools, self._box.digests))

    def _check_offer(self, event: Offered) -> None:
        """Only the offer for the prompt is checked. Later ones come from a tool, which doesn't run."""
        if not self.state.slots and "declarations" not in self._recording.ignored:
            found = [tool.name for tool in self._box.best_matches(self.state.created.prompt.text)]
            forced = [] if self.setup.tool_choice in CHOICES else [self.setup.tool_choice]
            was, now = ", ".join(event.tools), ", ".join(found + forced)
            self._note(differences.in_text("the catalog offers other tools", was, now))

    def _check_turn(self, event: Event) -> None:
        """Check that no limit now stands in the way of `event`."""
        action = decide(self.state, self.scopes)
        if isinstance(action, Stopped) and action.status == "limit":
            # Sub-agents race for their parent's limits, so those are checked at the parent's own next event.
            self._part("" if action.outer else differences.stops_early(action))
        elif isinstance(action, Warned) != isinstance(event, Warned):
            when = "now" if isinstance(action, Warned) else "no longer"
            self._part(
                f"by the limit on repeats, the model is {when} warned here that it is repeating itself"
            )

    async def _check_request(self, event: Reserved | Attempted) -> None:
        self._step = self.state.steps + 1
        if isinstance(event, Reserved) or not self._is_reserved:
            self._check_turn(event)
            self._over_budget = await self._budget_stop()
        self._is_reserved = isinstance(event, Reserved)
        if isinstance(event, Attempted):
            self._attempts.append(event)
            # The budget was asked about the whole conversation and the first model. A summary, a request
            # that middleware rewrote or a fallback may have been cheaper.
            fell_back = event.model in [model.name for model in self.setup.models[1:]]
            if (stop := self._over_budget) and event.size and not (stop.outer or fell_back):
                self._part(differences.stops_early(stop))

    async def _budget_stop(self) -> Stopped | None:
        """The limit on tokens or dollars that would now keep the next request from being sent."""
        if all(limits.usd is None and limits.tokens is None for _, limits in self.scopes):
            return None
        asker = self._questioner
        for meter, limits in self.scopes:
            if limits.usd is not None:  # The recording may have had no such limit, and so no prices.
                asker.sender._price_the_past(meter)
        try:
            await asker.sender.send(asker.request(), is_plain=True, streams=False, can_shrink=False)
        except Halt as halt:
            return halt.stop
        return None

    async def _check_reply(self, event: Replied) -> None:
        self._step = self.state.steps + (not event.sent)
        reply = Reply(event.message, event.stop, detail=event.detail, feedback=event.feedback)
        if "middleware" not in self._recording.ignored:
            try:
                reply = await self._through_middleware(reply)
            except Exception as error:
                self._part(f"around_model now raises {describe_failure(error)}")
        self._attempts = []
        now = self.planner.plan(reply)
        self._part(differences.in_reply(event, now))
        for was, plan in zip(event.plans, now.plans, strict=False):
            self._part(differences.in_plan(was, plan))
        self._part(differences.in_answer(event, now))

    async def _through_middleware(self, reply: Reply) -> Reply:
        """What `around_model` now makes of this step. The log has the reply only as middleware left it."""
        answered = [attempt for attempt in self._attempts if attempt.error is None]
        was_plain = len(answered) == 1 and answered[0].size > 0
        if not self.setup.around_model:
            self._part("" if was_plain else "around_model shaped this step, and the agent now has none")
        if not self.setup.around_model or len(answered) > 1:  # Of several replies, only the last was kept.
            return reply
        request, unsent = self._questioner.request(), list(answered)

        async def send(sent: Request) -> Reply:
            if not unsent:
                if self._attempts and not answered:
                    raise ModelError(self._attempts[-1].error or "", self.result())
                self._part("around_model now sends a request that it did not send")
            if sent != request if was_plain else sent is request:
                self._part(f"around_model {'now' if was_plain else 'no longer'} changes the request")
            return reply.replace(tokens=unsent.pop().tokens)

        made: Reply = await chain(self.setup.around_model, send)(request)
        self._part("around_model now answers without asking the model" if unsent else "")
        return made

    async def _check_result(self, slot: Slot, event: CallFinished) -> None:
        if child := self._children.pop(slot.index, None):
            child.check_ending()
        ready = self.planner.ready.pop(slot.index, None)
        if ready is None or slot.phase != "running" or event.outcome not in ("ok", "error"):
            return  # The loop or a person wrote this result, and no tool.
        tool, validated = ready
        await Invocation(self, slot, RecordedTool(tool, event), validated).run()
        now = self._would_record[-1]
        assert isinstance(now, CallFinished)
        self._part(differences.in_result(slot.plan.tool, event, now))

    async def _check_approval(self, pause: Pause, was: Decision | None) -> None:
        """An agent with no `approve=` leaves decisions to people, and the recorded ones stand for theirs."""
        approve, slot = self._approve, pause.slot
        if approve is None:
            return
        question = pending_of(pause), self.context(slot.call.id, self.state.key_for(slot))
        now = await self._call_user(lambda: approve(*question), may_block=True)
        if (now and storable(now, "approve= must return None or")) != was:
            before = f"answered {was!r}" if was else "left it to a person"
            after = f"answers {now!r}" if now else "leaves it to a person"
            self._part(f"asked about {slot.plan.tool}, approve= {before}, and now {after}")

    async def _check_child(self, slot: Slot, event: Event) -> None:
        if isinstance(event, Created):
            tool = self.planner.ready[slot.index][0]
            self._part("" if tool.delegates else f"{tool.name} was a sub-agent, and is now a plain tool")
            return
        if slot.index not in self._children:
            setup, state = self.planner.ready[slot.index][0].delegates, slot.child
            assert state
            box, parent = await setup.toolbox(), (self, slot.index)
            self._children[slot.index] = Follower(setup, box, state, self.session, parent, self._recording)
        await self._children[slot.index].check(event)

    async def _check_stop(self, event: Stopped) -> None:
        """Other endings follow from replies and results that were checked, or came from outside the agent."""
        if event.status == "paused":
            for slot in self.state.unfinished.values():
                pause = slot.pause
                if pause and pause.reason == "approval" and pause.id not in self._recording.by_function:
                    await self._check_approval(pause, None)
        elif event.status == "failed" and not (self._attempts or self.state.verdict or self.state.unfinished):
            self._ending = await self._failure_now(event)
        elif event.status == "limit" and event.outer and self.parent is None:
            self._children.clear()  # They were stopped by a batch's cap too, which is no part of the agent.
        elif event.status == "limit":
            self._ending = differences.goes_on(event, await self._stop_now(event))

    async def _failure_now(self, event: Stopped) -> str:
        """A run that failed before its request was sent was ended by `around_model`."""
        if "middleware" in self._recording.ignored:
            return ""

        async def send(sent: Request) -> Reply:
            raise Halt(event)

        self._step = self.state.steps + 1
        try:
            with suppress(Halt):
                await chain(self.setup.around_model, send)(self._questioner.request())
        except Exception as error:
            return differences.in_text("the run fails otherwise", event.reason or "", describe_failure(error))
        return f"the run failed here, and now goes on. It failed with {event.reason}"

    async def _stop_now(self, event: Stopped) -> Stopped | None:
        state, seconds = self.state, self.limits.seconds
        if event.reason == "seconds":  # It stops a run in mid-step.
            spent = state.seconds + event.at - state.last_at
            return event if seconds is not None and seconds <= spent + _CLOCK_SLACK_S else None
        if state.verdict:  # A budget cut the reply off, and today's was asked before that request.
            return self._over_budget or self._questioner.sender.capped_by
        action = decide(state, self.scopes)
        return action if isinstance(action, Stopped) else await self._budget_stop()
