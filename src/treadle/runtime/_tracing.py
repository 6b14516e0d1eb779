"""Where spans would go. They cost nothing, not even an import, until the user sets up OpenTelemetry."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.core._exchange import Reply, Request
    from treadle.core._messages import Outcome
    from treadle.core._state import Slot, State
    from treadle.models._model import Model
    from treadle.runtime._result import CallRecord
    from treadle.runtime._setup import Setup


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
    from treadle.runtime._otel import OpenTelemetry

    return OpenTelemetry(setup.models[0], run_id)
