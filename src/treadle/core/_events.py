"""The events that make up a run's log. Their JSON is the journal's format: see docs/journal-format.md.

A call is named by `call`, its position among all the calls that the model made in this run.
"""

from typing import Any, Literal

from msgspec import Struct

from treadle.core._decisions import Decision
from treadle.core._exchange import Stop, Tokens
from treadle.core._messages import Assistant, Image, Message, Outcome, User

Effect = Literal["read", "idempotent", "write", "destructive"]
Ending = Literal["done", "paused", "limit", "truncated", "refused", "cancelled", "failed", "abandoned"]
Status = Literal[Ending, "running", "interrupted"]

WRITES = ("write", "destructive")
FINAL = ("done", "refused", "abandoned")


class Failure(Struct, frozen=True, omit_defaults=True):
    """What a later run must know of a call in its history that changed, or may have changed, something.

    `key` is its idempotency key. `holds` names the tools that wait until someone looks into its outcome.
    """

    tool: str
    key: str
    holds: tuple[str, ...] = ()


class History(Struct, frozen=True, omit_defaults=True):
    """An earlier conversation, with its system messages and its failed calls (by id) set apart."""

    messages: tuple[Message, ...] = ()
    system: tuple[str, ...] = ()
    failures: dict[str, Failure] = {}


class Plan(Struct, frozen=True, omit_defaults=True):
    """How a call is to be treated, as the agent saw it on arrival.

    With a `fault` it never runs. One that `is_answer` only hands over a typed output.
    """

    tool: str
    effect: Effect = "read"
    parallel: bool = False
    final: bool = False
    is_answer: bool = False
    fault: str = ""


class _Event(Struct, kw_only=True, omit_defaults=True, tag=True, tag_field="type"):
    at: float = 0.0  # Unix time, set as the event is recorded


class Created(_Event):
    """The first event. `nonce` makes idempotency keys and pause ids unique. `labels` are the creator's."""

    prompt: User
    nonce: str
    history: History = History()
    labels: dict[str, Any] = {}


class Queued(_Event):
    """The run was handed to workers, so it counts as running even while it has no owner."""


class Opened(_Event):
    """An owner began to drive the run. Only the first holds the instructions.

    In a journal it also holds `tools`: by name, a digest of each declaration that the model always gets.
    """

    instructions: str | None = None
    has_deps: bool = False
    tools: dict[str, str] | None = None


class Reserved(_Event):
    """A request is about to be sent under a budget, and this is its worst case."""

    tokens: int
    usd: float


class Attempted(_Event):
    """A request came back, with a reply or else an `error`. It lifts the reservation that it `released`.

    `usd` is None where the price was not at hand. `size` is the request's bytes, where it was the
    conversation as it stands.
    """

    model: str
    seconds: float
    tokens: Tokens = Tokens()
    usd: float | None = None
    size: int = 0
    released: Reserved | None = None
    error: str | None = None
    retry_in_s: float | None = None


class Replied(_Event):
    """The reply that the run goes on from, with a plan for each call.

    `answer` is the JSON of a valid typed output in it. `capped_by` is the budget that lowered its output
    cap. `sent` is false where middleware made it up.
    """

    message: Assistant
    stop: Stop
    plans: tuple[Plan, ...] = ()
    detail: str = ""
    feedback: str = ""
    answer: str | None = None
    capped_by: Stopped | None = None
    sent: bool = True


class Replanned(_Event):
    """The tool of an open call changed between owners."""

    call: int
    plan: Plan


class Warned(_Event):
    """The model was told that it is repeating itself."""

    text: str


class CallStarted(_Event):
    call: int


class CallWithdrawn(_Event):
    """The owner stopped after recording a call's start, and before starting it."""

    call: int


class CallFinished(_Event):
    """A call has its result. A second one for the same call is the late result of one that timed out.

    `is_json` says that the text is the JSON of the tool's value, and not a string that it returned.
    """

    call: int
    text: str
    outcome: Outcome = "ok"
    images: tuple[Image, ...] = ()
    full: str | None = None
    is_json: bool = False


class InnerCalled(_Event):
    """A program that `call` is running called a tool."""

    call: int
    tool: str
    arguments: dict[str, Any]
    text: str
    outcome: Outcome
    seconds: float


class Offered(_Event):
    """These tools of a catalog are declared to the model from now on."""

    tools: tuple[str, ...]


class Asked(_Event):
    """A call waits for a decision."""

    call: int
    pause: str
    reason: Literal["approval", "unknown"]


class Decided(_Event):
    pause: str
    decision: Decision


class Compacted(_Event):
    """The conversation was shortened.

    `shrunk` maps a call's id to the text that stands for its result from now on. `summary` stands for the
    first `covers` messages that the model was being sent. `window` is a context size learnt from an error.
    """

    shrunk: dict[str, str] = {}
    summary: str = ""
    covers: int = 0
    window: int | None = None


class Delegated(_Event):
    """An event of the sub-agent's run that `call` began."""

    call: int
    event: Event


class Stopped(_Event):
    """The run ended, for now or for good. `outer` counts the parents up to the one whose limit it met."""

    status: Ending
    reason: str | None = None
    outer: int = 0


Event = (
    Created
    | Queued
    | Opened
    | Reserved
    | Attempted
    | Replied
    | Replanned
    | Warned
    | CallStarted
    | CallWithdrawn
    | CallFinished
    | InnerCalled
    | Offered
    | Asked
    | Decided
    | Compacted
    | Delegated
    | Stopped
)
