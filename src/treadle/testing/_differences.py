"""Words for what an agent does now, beside what it did in a recorded run. Empty means no difference."""

from collections.abc import Mapping

from treadle.core._events import CallFinished, Plan, Replied, Stopped

_BEFORE_CHARS, _SHOWN_CHARS = 30, 120


def in_text(what: str, was: str, now: str) -> str:
    """Both texts from shortly before the first character in which they differ."""
    if was == now:
        return ""
    same = next((at for at, char in enumerate(was) if char != now[at : at + 1]), len(was))
    start = max(0, same - _BEFORE_CHARS)
    end = start + _SHOWN_CHARS
    was, now = (f"{'…' * bool(start)}{text[start:end]!r}{'…' * (len(text) > end)}" for text in (was, now))
    return f"{what}\n    recorded: {was}\n    now:      {now}"


def in_declarations(was: Mapping[str, str], now: Mapping[str, str]) -> str:
    changes = [
        *(f"{name} is gone" for name in was if name not in now),
        *(f"{name} is new" for name in now if name not in was),
        *(
            f"{name} has another description or schema"
            for name in was
            if now.get(name, was[name]) != was[name]
        ),
    ]
    return f"the model would be offered other tools: {'; '.join(changes)}" if changes else ""


def in_reply(was: Replied, now: Replied) -> str:
    """A change in the reply itself, which only middleware can make."""
    what = "around_model now changes the reply"
    return in_text(what, was.message.text, now.message.text) or in_text(
        what, repr(was.message.calls), repr(now.message.calls)
    )


def in_answer(was: Replied, now: Replied) -> str:
    if now.stop != was.stop:
        return f"the reply was taken as {was.stop!r}, and is now {now.stop!r}. {now.detail}".rstrip()
    return in_text("the typed output differs", was.answer or "none", now.answer or "none")


def in_plan(was: Plan, now: Plan) -> str:
    if now.fault and not was.fault:
        return f"the call of {was.tool} is no longer accepted. {now.fault}"
    if was.fault:  # Neither runs, so nothing else about them counts.
        return "" if now.fault else f"the call of {now.tool} is now accepted. It was refused: {was.fault}"
    if was.effect != now.effect:
        approval = {now.effect: ", so it needs approval", was.effect: ", so it runs with no approval"}
        return (
            f"the effect of {now.tool} was {was.effect!r} and is now {now.effect!r}"
            f"{approval.get('destructive', '')}"
        )
    for option in ("tool", "parallel", "final"):
        if (before := getattr(was, option)) != (after := getattr(now, option)):
            return f"the call of {was.tool} had {option}={before!r}, and now has {option}={after!r}"
    return ""


def in_result(tool: str, was: CallFinished, now: CallFinished) -> str:
    if was.outcome != now.outcome:
        return (
            f"the call of {tool} ended as {was.outcome!r}, and now ends as {now.outcome!r}: {now.text[:300]}"
        )
    if was.images != now.images:
        return f"around_tool now changes the images that {tool} returned"
    return in_text(
        f"around_tool now changes the result of {tool}", was.full or was.text, now.full or now.text
    ) or in_text(f"result_chars now cuts the result of {tool} differently", was.text, now.text)


def stops_early(stop: Stopped) -> str:
    return f"the run now stops at its limit on {stop.reason}, where it went on"


def goes_on(stop: Stopped, now: Stopped | None) -> str:
    if now and (now.status, now.reason) == (stop.status, stop.reason):
        return ""
    instead = f"stops as {now.status!r} ({now.reason})" if now else "goes on"
    return f"the run stopped at its limit on {stop.reason}, and now {instead}"
