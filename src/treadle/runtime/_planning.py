"""The tools of one run: what the model is offered, and what is to be done with each call that it makes."""

from collections.abc import Iterator
from typing import Any

from msgspec import structs

from treadle.core._errors import ConfigError
from treadle.core._events import Effect, Plan, Replanned, Replied
from treadle.core._excerpts import READ_TOOL, excerpt
from treadle.core._exchange import Declaration, Reply
from treadle.core._messages import Assistant, Call, with_unique_ids
from treadle.core._state import State
from treadle.runtime._output import ANSWER_TOOL
from treadle.runtime._setup import Setup
from treadle.tools._outcome import ToolError
from treadle.tools._tool import Tool
from treadle.tools._toolbox import Toolbox
lazy from treadle.runtime._reading import reader

_BY_CAUTION: tuple[Effect, ...] = ("read", "idempotent", "write", "destructive")
_MOST_OFFERED = 60  # of a catalog's tools; the oldest give way


class Planner:
    def __init__(self, setup: Setup, box: Toolbox, state: State) -> None:
        self._setup, self._box, self._state = setup, box, state
        self._declared: tuple[Declaration, ...] = ()
        self._declared_for: object = None
        self.ready: dict[int, tuple[Tool[..., Any], Any]] = {}  # by call, its tool and validated arguments
        self.answer: list[Any] = []  # the typed output of the last reply, if it had one

    def wire_name(self, name: str) -> str:
        tool = self._box.find(name)
        assert tool
        return self._box.declaration(tool).name

    def declarations(self) -> tuple[Declaration, ...]:
        state, box, output = self._state, self._box, self._setup.output
        if self._declared_for != (key := (state.has_handles, tuple(state.offered))):
            always = [*box.declarations, *([output.declaration] if output else [])]
            found = [box.declaration(tool) for name in state.offered if (tool := box.find(name))]
            declared = dict.fromkeys([*always, *found[-_MOST_OFFERED:], *([reader()[1]] if key[0] else [])])
            most = min(model.max_tools or len(declared) for model in self._setup.models)
            self._declared, self._declared_for = tuple(declared)[:most], key
        return self._declared

    def _find(self, name: str) -> Tool[..., Any] | None:
        return self._box.find(name) or (
            reader()[0] if name == READ_TOOL and self._state.has_handles else None
        )

    def plan(self, reply: Reply) -> Replied:
        message = reply.message
        event = Replied(message, reply.stop, detail=reply.detail, feedback=reply.feedback)
        self.answer = []
        if reply.stop in ("length", "refusal", "unusable"):
            return event
        if message.calls:
            calls = with_unique_ids(message.calls, self._state.call_ids)
            event.message = Assistant(message.text, calls, message.native)
            event.plans = tuple(
                self._plan_answer(call, event) or self._plan_call(call, index)
                for index, call in enumerate(calls, len(self._state.slots))
            )
        elif self._setup.output and reply.stop == "end" and message.text.strip():
            try:
                event.answer, *self.answer = self._setup.output.from_text(message.text)
            except ToolError as error:
                how = self._setup.output.instructions(may_call=self._setup.tool_choice != "none")
                event.stop, event.detail = "unusable", self._cut(f"The answer is not valid. {error}")
                event.feedback = f"{event.detail}\n{how}"
        return event

    def _plan_answer(self, call: Call, event: Replied) -> Plan | None:
        if not self._setup.output or call.name != ANSWER_TOOL:
            return None
        fault = call.fault
        if not fault:
            try:
                answer, value = self._setup.output.from_call(call.arguments)
            except ToolError as error:
                fault = str(error)
            else:
                if event.answer is None:
                    event.answer, self.answer = answer, [value]
        return Plan(ANSWER_TOOL, final=True, is_answer=True, fault=self._cut(fault))

    def _plan_call(self, call: Call, index: int) -> Plan:
        tool = self._find(call.name)
        if tool is None:
            offered = (declaration.name for declaration in self.declarations())
            return Plan(call.name, fault=self._cut(self._box.unknown_tool_message(call.name, offered)))
        fault = (
            "Tools are switched off. Answer without them."
            if self._setup.tool_choice == "none"
            else call.fault
        )
        if not fault:
            try:
                self.ready[index] = tool, tool.validate(call.arguments)
            except ToolError as error:
                fault = str(error)
        return Plan(tool.name, tool.effect, tool.parallel, tool.final, fault=fault and self._cut(fault))

    def _cut(self, text: str) -> str:
        limit = self._setup.limits.result_chars
        return text if limit is None else excerpt(text, limit, None)

    def replan(self) -> Iterator[Replanned]:
        """Check the calls that an earlier owner left against today's tools. The warier effect holds."""
        for slot in list(self._state.unfinished.values()):
            if slot.phase != "waiting" or slot.index in self._state.answers:
                continue
            old = slot.plan
            if self._find(old.tool) is None and old.effect != "read":
                raise ConfigError(
                    f"This run has an open call of {old.tool!r}, a tool that this agent lacks. Resume it "
                    "with an agent that has the tool, deny or settle the call if it is pending, or abandon "
                    "the run."
                )
            new = self._plan_call(structs.replace(slot.call, name=old.tool), slot.index)
            new = structs.replace(
                new,
                effect=max(old.effect, new.effect, key=_BY_CAUTION.index),
                fault=new.fault
                and f"The tool has changed since this call was made, so it was not run. {new.fault}",
            )
            if new != old:
                yield Replanned(slot.index, new)
