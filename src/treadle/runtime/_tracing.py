"""Where spans would go. They cost nothing, not even an import, until the user sets up OpenTelemetry."""

import sys
from contextlib import AbstractContextManager, nullcontext

lazy from treadle.core._exchange import Reply, Request
lazy from treadle.core._messages import Outcome
lazy from treadle.core._state import Slot, State
lazy from treadle.models._model import Model
lazy from treadle.runtime._otel import OpenTelemetry
lazy from treadle.runtime._result import CallRecord
lazy from treadle.runtime._setup import Setup


class Span:
    def replied(self, reply: Reply) -> None:
        pass

    def finished(self, text: str, outcome: Outcome) -> None:
        pass


_NO_SPAN = nullcontext(Span())


class Tracing:
    def run(self, state: State) -> AbstractContextManager[Span]:
        return _NO_SPAN

    def request(self, model: Model, request: Request) -> AbstractContextManager[Span]:
        return _NO_SPAN

    def call(self, slot: Slot, inner: CallRecord | None = None) -> AbstractContextManager[Span]:
        return _NO_SPAN


_NO_TRACING = Tracing()


def tracing_for(setup: Setup, run_id: str) -> Tracing:
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return _NO_TRACING
    return OpenTelemetry(setup.models[0], run_id)
