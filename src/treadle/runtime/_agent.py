"""`Agent`: options, and the thin edges (async, sync, streamed) around the one driver."""

import os
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict, TypeForm, Unpack, overload

from treadle.core._decisions import Decision
from treadle.core._errors import ConfigError
from treadle.core._limits import Limits
from treadle.models._model import Model
from treadle.runtime import _runs as runs
from treadle.runtime._batch import batch_traffic, prompts_of, run_all
from treadle.runtime._blocking import Caller, wait_for
from treadle.runtime._delegating import as_tool
from treadle.runtime._result import Result
from treadle.runtime._runs import Prompt
from treadle.runtime._session import Session
from treadle.runtime._setup import Approver, AroundModel, AroundTool, Instructions, Setup
from treadle.runtime._stream import Stream, SyncStream
from treadle.tools._tool import Tool


class _Options(TypedDict, total=False):
    tools: Iterable[Any]
    instructions: Instructions | None
    tool_choice: str
    limits: Limits
    approve: Approver | None
    journal: str | os.PathLike[str] | None
    around_model: Iterable[AroundModel]
    around_tool: Iterable[AroundTool]


Models = str | Model | Sequence[str | Model]
Decisions = Mapping[str, Decision] | None
Messages = Iterable[Any]

_DEFAULT_LIMITS = Limits()


class Agent[Output]:
    """A model, its tools and the rules for running them. It keeps no state of any run.

    Args:
        model: A name such as "anthropic:claude-sonnet-4-5", a `Model`, or a list to fall back through.
        tools: Functions, `Tool`s, and sets of them such as `Files` or `MCP`.
        instructions: Text, or a function of `Context` that is called once a run.
        output: The type of `result.output`.
        tool_choice: "auto", "none", or, for the first step, "required" or a tool's name.
        limits: Caps on each run.
        approve: A function from `(pending, context)` to a decision, or to None to pause.
        journal: A SQLite file's path or a `postgresql://` URL. Without one, a run dies with its process.
        around_model: Middleware, `async (request, next)`, around each request to the model.
        around_tool: The same, around each tool call.
    """

    @overload
    def __init__(
        self: Agent[str], model: Models, *, output: None = None, **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(self, model: Models, *, output: TypeForm[Output], **options: Unpack[_Options]) -> None: ...
    def __init__(
        self,
        model: Models,
        *,
        tools: Iterable[Any] = (),
        instructions: Instructions | None = None,
        output: Any = None,
        tool_choice: str = "auto",
        limits: Limits = _DEFAULT_LIMITS,
        approve: Approver | None = None,
        journal: str | os.PathLike[str] | None = None,
        around_model: Iterable[AroundModel] = (),
        around_tool: Iterable[AroundTool] = (),
    ) -> None:
        self._setup = Setup(
            model,
            tools,
            instructions,
            output,
            tool_choice,
            limits,
            approve,
            journal,
            around_model,
            around_tool,
        )
        self._labels: dict[str, Any] = {}  # stored with each run, for the command line to find it again

    def replace(self, **options: Any) -> Self:
        """A copy with these options changed. It shares the rest, connections and schemas included."""
        kept = dict(vars(self._setup))
        kept["model"] = kept.pop("models")
        if unknown := options.keys() - kept.keys():
            raise ConfigError(f"Agent has no option {min(unknown)!r}. Its options are {', '.join(kept)}.")
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _setup=Setup(**{**kept, **options}))
        return copy

    def _start(
        self, session: Session, prompt: Prompt, run_id: str | None, history: Messages
    ) -> Coroutine[Any, Any, Result[Output]]:
        return runs.start(self._setup, session, runs.creation(prompt, history, self._labels), run_id)

    async def run(
        self, prompt: Prompt, *, run_id: str | None = None, history: Messages = (), deps: Any = None
    ) -> Result[Output]:
        """Run until the model answers or something stops it. A known `run_id` goes on with that run."""
        return await self._start(Session(deps), prompt, run_id, history)

    def run_sync(
        self, prompt: Prompt, *, run_id: str | None = None, history: Messages = (), deps: Any = None
    ) -> Result[Output]:
        return wait_for(lambda caller: self._start(Session(deps, None, caller), prompt, run_id, history))

    def stream(
        self, prompt: Prompt, *, run_id: str | None = None, history: Messages = (), deps: Any = None
    ) -> Stream[Output]:
        """`run`, as events. The last is `Finished`."""
        return Stream(lambda feed: self._start(Session(deps, feed), prompt, run_id, history))

    def stream_sync(
        self, prompt: Prompt, *, run_id: str | None = None, history: Messages = (), deps: Any = None
    ) -> SyncStream[Output]:
        return SyncStream(
            lambda feed, caller: self._start(Session(deps, feed, caller), prompt, run_id, history)
        )

    async def resume(
        self, run: Result[Any] | str, decisions: Decisions = None, *, deps: Any = None
    ) -> Result[Output]:
        """Go on from the stored log. `decisions` maps ids from `result.pending` to their answers."""
        return await runs.resume(self._setup, Session(deps), run, decisions)

    def resume_sync(
        self, run: Result[Any] | str, decisions: Decisions = None, *, deps: Any = None
    ) -> Result[Output]:
        return wait_for(lambda caller: runs.resume(self._setup, Session(deps, None, caller), run, decisions))

    def resume_stream(
        self, run: Result[Any] | str, decisions: Decisions = None, *, deps: Any = None
    ) -> Stream[Output]:
        """`resume`, as events."""
        return Stream(lambda feed: runs.resume(self._setup, Session(deps, feed), run, decisions))

    def resume_stream_sync(
        self, run: Result[Any] | str, decisions: Decisions = None, *, deps: Any = None
    ) -> SyncStream[Output]:
        return SyncStream(
            lambda feed, caller: runs.resume(self._setup, Session(deps, feed, caller), run, decisions)
        )

    async def get(self, run_id: Result[Any] | str) -> Result[Output]:
        """Read a run without owning it."""
        return await runs.get(*runs.locate(run_id, self._setup.journal), self._setup.restore)

    def get_sync(self, run_id: Result[Any] | str) -> Result[Output]:
        return wait_for(lambda _: self.get(run_id))

    async def abandon(self, run: Result[Any] | str) -> Result[Output]:
        """End a run for good. Its messages are then safe to go on from."""
        return await runs.abandon(*runs.locate(run, self._setup.journal), self._setup.restore)

    def abandon_sync(self, run: Result[Any] | str) -> Result[Output]:
        return wait_for(lambda _: self.abandon(run))

    async def _run_many(
        self, prompts: Iterable[Prompt], concurrency: int, usd: float | None, deps: Any, caller: Caller | None
    ) -> list[Result[Output]]:
        traffic = batch_traffic(usd)
        creations = [runs.creation(prompt, (), self._labels) for prompt in prompts_of(prompts)]
        return await run_all(
            creations,
            lambda each: runs.start(self._setup, Session(deps, None, caller, traffic), each, None),
            concurrency,
        )

    async def run_many(
        self, prompts: Iterable[Prompt], *, concurrency: int = 8, usd: float | None = None, deps: Any = None
    ) -> list[Result[Output]]:
        """A run for each prompt, with results in their order. `usd` caps the whole batch.

        A run that fails has the status `failed` and stops no other. A rate limit slows them all.
        """
        return await self._run_many(prompts, concurrency, usd, deps, None)

    def run_many_sync(
        self, prompts: Iterable[Prompt], *, concurrency: int = 8, usd: float | None = None, deps: Any = None
    ) -> list[Result[Output]]:
        # One thread can't serve many runs' tools at once, so it does only where they go one at a time.
        return wait_for(
            lambda caller: self._run_many(
                prompts, concurrency, usd, deps, caller if concurrency == 1 else None
            )
        )

    def as_tool(self, name: str, description: str) -> Tool[..., Any]:
        """This agent as a tool that takes a `prompt`. It spends, pauses and resumes with its parent."""
        return as_tool(self._setup, name, description)

    def __repr__(self) -> str:
        return f"Agent({', '.join(repr(model.name) for model in self._setup.models)})"
