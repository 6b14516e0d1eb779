"""`apply` and `decide`, driven by arbitrary replies, tool outcomes, decisions and crashes."""

import random
from collections import Counter

import msgspec
import pytest

from treadle import Approve, Deny, JournalError, Limits, Settle
from treadle.core import _events as ev
from treadle.core._history import export
from treadle.core._limits import Scope
from treadle.core._loop import AskModel, AwaitCalls, StartCalls, apply, begin, decide, replay
from treadle.core._messages import Assistant, Call, User

EFFECTS = ("read", "idempotent", "write", "destructive")
LIMITS = Limits(steps=12, calls=25, repeats=3)


class World:
    """Plays the driver's part at random, and keeps its own account of what really ran."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.log = [ev.Created(User(("go",)), "nonce")]
        self.state = begin(self.log[0])
        self.plans, self.running, self.last_reply = [], set(), None
        self.starts, self.results, self.allowed_again = Counter(), Counter(), Counter()
        self.approved, self.in_doubt = set(), Counter()
        self.record(ev.Opened(""))

    def record(self, event):
        self.log.append(event)
        apply(self.state, event)

    def play(self):
        for _ in range(2000):
            if self.random.random() < 0.04:
                self.restart()
            action = decide(self.state, [Scope(self.state.meter, LIMITS)])
            match action:
                case AskModel():
                    self.reply()
                case StartCalls():
                    self.start(action.slots)
                case AwaitCalls():
                    self.finish()
                case ev.Stopped(status="paused"):
                    self.record(action)
                    self.answer(self.random.choice(list(self.state.open_pauses())))
                    self.restart()
                case ev.Stopped():
                    self.record(action)
                    return action
                case _:
                    if isinstance(action, ev.CallFinished):
                        self.results[action.call] += 1
                    self.record(action)
        pytest.fail("the run made no progress")

    def restart(self):
        stored = msgspec.json.encode(self.log)
        self.state = replay(msgspec.json.decode(stored, type=list[ev.Event]))
        self.running.clear()
        self.record(ev.Opened())

    def reply(self):
        assert not self.running and len(self.results) == len(self.plans)
        pick = self.random.choice
        stop = pick(["tool_calls"] * 12 + ["end"] * 4 + ["length", "refusal", "pause", "unusable"])
        plans = [self.plan() for _ in range(pick([0, 1, 1, 2, 4]))]
        calls = [Call(f"{len(self.log)}-{n}", p.tool, {"x": pick([1, 2])}) for n, p in enumerate(plans)]
        if stop in ("length", "refusal", "unusable"):
            plans = []
        self.plans += plans
        self.last_reply = ev.Replied(
            Assistant(pick(["", " ", "text"]), tuple(calls)), stop, tuple(plans), sent=False
        )
        self.record(self.last_reply)

    def plan(self):
        effect, chance = self.random.choice(EFFECTS), self.random.random
        return ev.Plan(effect, effect, chance() < 0.4, chance() < 0.03, fault="bad" * (chance() < 0.1))

    def start(self, slots):
        for slot in slots:
            index, plan = slot.index, self.plans[slot.index]
            assert not plan.fault and index not in self.results and index not in self.running
            assert plan.effect != "destructive" or index in self.approved
            assert not self.in_doubt[plan.tool]
            earlier = [i for i in range(index) if i not in self.results]
            assert all(plan.parallel and self.plans[i].parallel for i in earlier)
            self.starts[index] += 1
            assert plan.effect not in ev.WRITES or self.starts[index] <= 1 + self.allowed_again[index]
            self.running.add(index)
            self.record(ev.CallStarted(index))

    def finish(self):
        index = self.random.choice(sorted(self.running))
        self.running.remove(index)
        plan = self.plans[index]
        outcome = self.random.choice(["ok", "ok", "error", "unknown" if plan.effect in ev.WRITES else "ok"])
        self.in_doubt[plan.tool] += outcome == "unknown"
        self.results[index] += 1
        self.record(ev.CallFinished(index, "result", outcome))

    def answer(self, pause):
        approve = Approve(again=pause.reason == "unknown")
        decision = self.random.choice([approve, approve, Deny("no"), Settle("it happened")])
        if pause.shows is not pause.slot:
            self.in_doubt[pause.shows.plan.tool] -= 1
        if decision is approve and pause.shows.call.arguments == pause.slot.call.arguments:
            self.approved.add(pause.slot.index)
            self.allowed_again[pause.slot.index] += pause.reason == "unknown" and pause.shows is pause.slot
        self.record(ev.Decided(pause.id, decision))


@pytest.mark.parametrize("first_seed", range(0, 2000, 500))
def test_every_call_gets_one_result_no_write_starts_twice_and_done_needs_an_answer(first_seed):
    endings = set()
    for seed in range(first_seed, first_seed + 500):
        world = World(seed)
        stop = world.play()
        endings.add(stop.status)
        assert set(world.results.values()) <= {1}, seed

        messages = export(world.state, stop.status, "run")
        asked = [call["id"] for message in messages for call in message.get("tool_calls", ())]
        assert asked == [message["tool_call_id"] for message in messages if message["role"] == "tool"], seed
        if stop.status == "done":
            reply = world.last_reply
            is_answer = reply.stop == "end" and reply.message.text.strip() and not reply.message.calls
            assert is_answer or world.state.final.result.outcome == "ok", seed
            assert len(world.results) == len(world.plans), seed
    assert endings >= {"done", "limit", "truncated", "refused"}


def test_an_event_that_does_not_fit_is_named():
    reply = ev.Replied(Assistant("", (Call("a", "pay", {}),)), "tool_calls", (ev.Plan("pay", "write"),))
    log = [ev.Created(User(("go",)), "nonce"), ev.Opened(""), reply, ev.CallStarted(0), ev.CallStarted(0)]
    with pytest.raises(JournalError, match=r"CallStarted.*call 0 is running"):
        replay(log)
