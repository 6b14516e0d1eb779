"""`treadle batch`. Its only memory is the journal: the same command derives the same run ids again."""

import asyncio
import contextlib
import hashlib
import json
import os
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from tempfile import TemporaryFile
from typing import IO, Any

from msgspec import structs

from treadle.cli._batch_input import Job, spool_jobs, spooled_jobs
from treadle.cli._batch_output import InOrder, Totals, progress_bar
from treadle.cli._exits import Exit, exit_for_all
from treadle.cli._options import absolute, journal_of, uses_workers
from treadle.cli._recipe import Recipe
from treadle.cli._remote import remote_agent
from treadle.cli._report import as_json, json_line, print_json
from treadle.cli._terminal import reserved_stdout, say
from treadle.core._errors import ConfigError, ModelError, RunBusy
from treadle.journal import open_journal
from treadle.runtime import _runs as runs
from treadle.runtime._batch import batch_traffic, for_each
from treadle.runtime._blocking import Caller, wait_for
from treadle.runtime._result import Result
from treadle.runtime._session import Session

_LEASE_S = 10.0  # the longest that PostgreSQL keeps a run for an owner that died


def main(args: Namespace) -> int:
    journal, totals = journal_of(args), Totals()
    if "-" in (args.file, args.out):
        raise ConfigError("A batch takes files, not -. In a pipeline, name /dev/stdin and /dev/stdout.")
    file, out = absolute(args.file), absolute(args.out)
    for what, path in (("the file of prompts", file), ("the journal", journal)):
        if _is_same_file(out, path):
            raise ConfigError(f"--out would write over {what}, {path}. Name another file.")
    with TemporaryFile() as spool:
        count = spool_jobs(file, spool)
        batch = (RemoteBatch if uses_workers(args) else LocalBatch)(args, journal)
        try:
            wait_for(lambda caller: batch.run(spooled_jobs(spool), count, totals, caller))
        except KeyboardInterrupt:
            say(f"Stopped after {totals.statuses.total():,} of {count:,}. The same command goes on.")
            return Exit.CANCELLED
    return _report(args, totals)


class Batch:
    def __init__(self, args: Namespace, journal: str, answered_by: object) -> None:
        """Another `answered_by` makes another batch. It leaves limits out, so that they can be raised."""
        self.journal = open_journal(journal)
        self.concurrency: int = args.concurrency
        self._out = absolute(args.out)
        # Asked before tools are loaded, after which /dev/stdout leads to standard error.
        self._is_to_stdout = os.path.exists(self._out) and os.path.samestat(os.stat(self._out), os.fstat(1))
        self._patience_s = _LEASE_S if "://" in journal else 0.0
        identity = json.dumps([absolute(args.file), self._out, args.run_id, answered_by])
        self.id = f"batch-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"

    async def prepare(self, caller: Caller) -> None:
        """Whatever must be done, or may fail, before the output file is touched."""

    def start(self, prompt: str, run_id: str) -> Awaitable[Result[Any]]:
        raise NotImplementedError

    async def run(self, jobs: Iterable[Job], count: int, totals: Totals, caller: Caller) -> None:
        async with self._alone():
            await self.prepare(caller)
            with self._open_out() as out, TemporaryFile() as spill, progress_bar(count) as advance:
                lines = InOrder(out, spill, count)

                async def work(job: Job) -> None:
                    named = {} if job.entry.id is None else {"id": job.entry.id}
                    record = named | as_json(await self._result_of(job))
                    lines.put(job.position, json_line(record).encode())
                    totals.add(record)
                    advance(totals)

                await for_each(jobs, work, self.concurrency)

    def _open_out(self) -> IO[bytes]:
        if self._is_to_stdout:
            return open(reserved_stdout().fileno(), "wb", closefd=False)
        try:
            return open(self._out, "wb")
        except OSError as error:
            raise ConfigError(f"--out {self._out} can't be written: {error.strerror}.") from None

    async def _result_of(self, job: Job) -> Result[Any]:
        run_id = f"{self.id}-{job.key}"
        try:
            return await self._when_free(lambda: self.start(job.entry.prompt, run_id))
        except ModelError as error:
            return error.result
        except RunBusy:  # Someone is resuming it by hand.
            return await runs.get(self.journal, run_id)

    @contextlib.asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """Two at once would share a file and each spend the cap. Owning an id with no events is a lock."""
        try:
            lock = await self._when_free(lambda: self.journal.own(self.id))
        except RunBusy:
            raise RunBusy("This batch is running in another process. Wait for it, or stop it.") from None
        try:
            yield
        finally:
            await lock.close()

    async def _when_free[T](self, take: Callable[[], Awaitable[T]]) -> T:
        deadline = time.monotonic() + self._patience_s
        while True:
            try:
                return await take()
            except RunBusy:
                if time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(0.25)


class LocalBatch(Batch):
    def __init__(self, args: Namespace, journal: str) -> None:
        # Each run has a cap of its own too, which holds when it is resumed alone.
        caps = [usd for usd in (args.max_usd, args.max_usd_each) if usd is not None]
        recipe = structs.replace(Recipe.new(args), max_usd=min(caps, default=None))
        model = recipe.model, recipe.storable().base_url, recipe.instructions
        super().__init__(args, journal, (*model, recipe.tools, recipe.mcp, recipe.workspace))
        self._agent = recipe.agent(journal, approves_all=args.yes)
        self._traffic = batch_traffic(args.max_usd)

    async def prepare(self, caller: Caller) -> None:
        # One thread can't serve many runs' tools at once, so it does only where they go one at a time.
        self._caller = caller if self.concurrency == 1 else None
        await self._agent._setup.toolbox()
        if scope := self._traffic.scope:
            # All that was spent counts, also on lines since removed and on replies that a kill lost.
            for run_id in await self.journal.run_ids():
                if run_id.startswith(self.id):
                    events, _ = await self.journal.read(run_id)
                    for event in events:
                        scope.meter.count(event)

    def start(self, prompt: str, run_id: str) -> Awaitable[Result[Any]]:
        return self._agent._start(Session(None, None, self._caller, self._traffic), prompt, run_id, ())


class RemoteBatch(Batch):
    def __init__(self, args: Namespace, journal: str) -> None:
        super().__init__(args, journal, args.queue)
        self._agent = remote_agent(args, journal)

    def start(self, prompt: str, run_id: str) -> Awaitable[Result[Any]]:
        return self._agent.run(prompt, run_id=run_id)


def _is_same_file(one: str, other: str) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return os.path.isfile(one) and os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _report(args: Namespace, totals: Totals) -> int:
    if args.json:
        print_json({"statuses": totals.statuses, "usd": totals.usd})
    say(f"{totals}. The results are in {args.out}.")
    for status, example in totals.examples.items():
        say(f"  {status}, such as {example['run_id']}: {example['reason'] or 'no reason was given'}")
    if totals.examples:
        say("The same command goes on with these, also with higher limits. `treadle resume` answers a pause.")
    return exit_for_all(totals.statuses)
