"""Jobs whose processes are killed until they finish, and the check that every promise was kept.

Each process notes what it does in a ledger outside the journal, and the check trusts only that.
"""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import contextmanager
from itertools import count

from support import forks
from support.postgres import expire_leases
from support.server import Say, Server, call
from treadle import Agent, Approve, Limits, RunBusy, Settle, tool
from treadle.core._events import CallFinished, Compacted, Delegated
from treadle.journal import open_journal
from treadle.tools import CodeMode

WRITES = ("send", "refund")


class Ledger:
    """A list that all processes add to, and that outlives them."""

    def __init__(self, path):
        self._path = path
        path.touch()

    def note(self, *entry):
        with open(self._path, "ab", buffering=0) as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def __iter__(self):
        return (tuple(json.loads(line)) for line in self._path.read_bytes().splitlines())


def step(tool_name, name):
    return call(tool_name, name=f"{tool_name} {name}")


# A reply follows from the last call in the conversation, so a request that is repeated gets the same one.
FOUR_EFFECTS = {
    "main": [
        [step("look", "a"), step("look", "b")],
        [step("put", "a")],
        [step("send", "a")],
        [step("look", "c"), step("refund", "a"), step("send", "b"), step("put", "b")],
        "All done.",
    ]
}
# Compaction of both kinds, a budget, code mode, and a sub-agent that writes and pauses.
EVERYTHING = {
    "main": [
        [step("send", "a")],
        [call("run_code", code="len(look('inner a')) + len(look('inner b'))")],
        *([step("look", f"long {number}")] for number in range(7)),
        [call("clerk", prompt="errand")],
        [step("refund", "a")],
        "All done.",
    ],
    "errand": [[step("look", "b"), step("send", "b")], [step("refund", "b")], "The errand is done."],
}
JOBS = {"four-effects": FOUR_EFFECTS, "everything": EVERYTHING}


def model_for(job):
    """The script of a `Server`."""

    def reply(seen):
        usage = (len(seen.raw) // 4, 5)
        if seen.prompts[0] not in job:
            return Say("A summary.", usage=usage)
        steps = job[seen.prompts[0]]
        made = [(name, arguments) for turn in seen.turns for _, name, arguments in turn.calls]
        ends = [(calls[-1].name, calls[-1].arguments) for calls in steps[:-1]]
        answer = steps[ends.index(made[-1]) + 1 if made else 0]
        if isinstance(answer, str):
            return Say(answer, usage=usage)
        return Say("Thinking aloud. " * 90 * ("long" in str(answer)), answer, usage=usage)

    return reply


class Trial:
    """One run of a job, over as many lives as it takes."""

    def __init__(self, job, server, where, folder, run_id):
        self.kills = 0
        self.ledger = Ledger(folder / f"{run_id}.ledger")
        self._job, self._server, self._where, self._run_id = job, server, where, run_id
        self._first_request = len(server.requests)
        self._points_left = None
        self._write_returned = False

    @property
    def requests(self):
        return len(self._server.requests) - self._first_request

    def live(self, *, die_at=None, kill_after_s=None):
        """Give the run a process, which may die at its `die_at`th point. Says whether the run finished."""
        child = forks.Child(self._watched_life, die_at)
        if kill_after_s is not None and not child.has_ended(kill_after_s):
            child.kill()
        try:
            child.result()
        except forks.Killed:
            self.kills += 1
            self.ledger.note("killed")
            expire_leases(self._where)
            return False
        return True

    def drive(self):
        """Do what a job queue and a careful person would: start, approve, and look into what is unknown."""
        agent = self._agent()
        while True:
            try:
                result = agent.run_sync("main", run_id=self._run_id)
                break
            except RunBusy:  # a dead owner's last statement reached the server after its lease was ended
                assert self._where.startswith("postgresql:")
                expire_leases(self._where)
        while result.status == "paused":
            result = agent.resume_sync(self._run_id, {each.id: self._decide(each) for each in result.pending})
        assert result.text == "All done."

    def check(self, requests_without_kills):
        entries = list(self.ledger)
        calls = [each for steps in self._job.values() for calls in steps[:-1] for each in calls]
        writes = [each.arguments["name"] for each in calls if each.name in WRITES]
        effects = Counter(entry[1] for entry in entries if entry[0] == "effect")
        assert {name: effects[name] for name in writes} == dict.fromkeys(writes, 1), entries
        assert self.requests <= requests_without_kills + self.kills, entries
        _check_no_result_was_lost(entries)
        _check_every_unknown_had_cause(entries)
        result = self._agent().get_sync(self._run_id)
        assert result.text == "All done."
        assert {each.outcome for each in result.calls} == {"ok"}, result.calls

    def compactions(self):
        events, _ = asyncio.run(open_journal(self._where).read(self._run_id))
        return [event for event in events if isinstance(event, Compacted)]

    def _decide(self, pending):
        if pending.reason == "approval":
            return Approve()
        name = pending.arguments["name"]
        self.ledger.note("unknown", pending.id, pending.tool)
        return Settle(f"did {name}") if ("effect", name) in self.ledger else Approve(again=True)

    def _agent(self):
        effects = {"look": "read", "put": "idempotent", "send": "write", "refund": "destructive"}
        tools = [self._tool(name, effect) for name, effect in effects.items()]
        if self._job is FOUR_EFFECTS:
            return Agent(self._server.model(), tools=tools, journal=self._where)
        clerk = Agent(self._server.model(), tools=tools).as_tool("clerk", "Runs errands.")
        return Agent(
            self._server.model(context_tokens=4000, max_output_tokens=500),
            tools=[*tools, CodeMode(tools[:1]), clerk],
            limits=Limits(tokens=10_000_000),
            journal=self._where,
        )

    def _tool(self, tool_name, effect):
        def act(name: str) -> str:
            self._point()
            self.ledger.note("effect", name)
            self._point()
            self._write_returned |= tool_name in WRITES
            return f"did {name}" + "." * 1500 * ("long" in name)

        return tool(act, name=tool_name, description="Acts.", effect=effect)

    def _point(self):
        if self._points_left is not None and next(self._points_left) <= 0:
            forks.die()

    def _watched_life(self, die_at):
        self._points_left = None if die_at is None else count(die_at, -1)
        journal = open_journal(self._where)
        own = journal.own

        async def watched_own(run_id, **options):
            return _WatchedLog(await own(run_id, **options), self)

        journal.own = watched_own
        self.drive()


class _WatchedLog:
    """The real log, with a point to die at before and after each write, and notes of what was stored."""

    def __init__(self, log, trial):
        self.events, self.on_lost = log.events, log.on_lost
        self._log, self._trial = log, trial
        self._results = []

    def append(self, event):
        self._log.append(event)
        while isinstance(event, Delegated):
            event = event.event
        if isinstance(event, CallFinished):
            self._results.append(event.text.removeprefix("did ").rstrip("."))

    async def flush(self, *, sync=False):
        await self._write(lambda: self._log.flush(sync=sync), sync)

    async def close(self):
        await self._write(self._log.close, False)

    async def _write(self, write, sync):
        trial = self._trial
        trial._point()
        results, self._results = self._results, []
        write_returned, trial._write_returned = trial._write_returned, False
        if sync:
            trial.ledger.note("write may have started")
        await write()
        trial.ledger.note("stored", *results)
        if write_returned and not sync:
            trial.ledger.note("write has its result")
        trial._point()


def _check_no_result_was_lost(entries):
    stored = set()
    for kind, *names in entries:
        if kind == "stored":
            stored.update(names)
        assert kind != "effect" or names[0] not in stored, f"{names[0]} ran after its result: {entries}"


def _check_every_unknown_had_cause(entries):
    in_write = cut = False
    pauses = set()
    for kind, *details in entries:
        if kind.startswith("write"):
            in_write = kind == "write may have started"
        elif kind == "killed":
            cut, in_write = cut or in_write, False
        elif kind == "unknown" and details[0] not in pauses:
            assert cut and details[1] in WRITES, f"needless pause {details}: {entries}"
            pauses.add(details[0])
            cut = False


@contextmanager
def _rehearsed(job, where, folder):
    """Warm this process for its children. Gives a maker of trials, and one's requests and seconds.

    Code mode's interpreter doesn't survive a fork, so this must be a process that has never run it.
    """
    with Server(model_for(FOUR_EFFECTS)) as server:
        Trial(FOUR_EFFECTS, server, where, folder, "warm-up").drive()
    CodeMode([])
    with Server(model_for(job)) as server:
        rehearsal = Trial(job, server, where, folder, "rehearsal")
        began = time.monotonic()
        rehearsal.live()
        lifetime_s, requests = time.monotonic() - began, rehearsal.requests
        rehearsal.check(requests)
        if job is EVERYTHING:
            assert {bool(event.summary) for event in rehearsal.compactions()} == {False, True}
        yield (lambda run_id: Trial(job, server, where, folder, run_id)), requests, lifetime_s


def _tally(trial, requests):
    trial.check(requests)
    pauses = {entry for entry in trial.ledger if entry[0] == "unknown"}
    return Counter(runs=1, kills=trial.kills, unknown=len(pauses), repeated=trial.requests - requests)


def kill_everywhere(job, where, folder):
    """Kill one run at each point in turn, check each, and count what happened."""
    totals = Counter()
    with _rehearsed(JOBS[job], where, folder) as (new_trial, requests, _):
        for point in count():
            trial = new_trial(f"point-{point}")
            if trial.live(die_at=point):
                break
            assert trial.live()
            totals += _tally(trial, requests)
    return totals


def soak(job, where, folder, kills, seed):
    """Kill runs at random times, up to 8 times each, check each, and count what happened."""
    dice, totals = random.Random(seed), Counter()
    with _rehearsed(JOBS[job], where, folder) as (new_trial, requests, lifetime_s):
        while totals["kills"] < kills:
            trial = new_trial(f"soak-{totals['runs']}")
            began = time.monotonic()
            while not trial.live(kill_after_s=dice.uniform(0, lifetime_s) if trial.kills < 8 else None):
                pass
            if not trial.kills:  # the machine is less busy than at the rehearsal
                lifetime_s = time.monotonic() - began
            totals += _tally(trial, requests)
    return totals
