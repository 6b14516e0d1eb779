"""A run as one page. It has no script and loads nothing, and its policy would stop either if it tried."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.resources import files
from typing import Any

import msgspec

from treadle.cli._figures import counted, duration, moment, ticks
from treadle.cli._markup import Content, Markup, tag
from treadle.cli._report import dollars
from treadle.cli._steps import Call, Note, Run, Span, Step
from treadle.cli._trace import cut
from treadle.core._messages import Image
from treadle.runtime._result import Result

_PREVIEW_CHARS = 160
_MOST_CHARS = 200_000  # of one text
_MOST_INDENTED_CHARS = 20_000  # Indenting deeply nested JSON multiplies its size.
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TONES = {
    **dict.fromkeys(("done", "ok", "approved", "approved again"), "good"),
    **dict.fromkeys(("failed", "error", "refused", "denied"), "bad"),
    **dict.fromkeys(("skipped", "waiting", "abandoned", "summary", "settled"), "quiet"),
    "running": "live",
}


def page(result: Result[Any], run: Run) -> str:
    style = files(__package__).joinpath("_page.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; style-src 'sha256-{digest}'; style-src-attr 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{result.run_id} · Treadle"),
        tag("style", Markup(style)),
    )
    body = tag(
        "body", _header(result, run), _totals(result, run), _exchange(result, run), _Timeline(run).draw()
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _header(result: Result[Any], run: Run) -> Markup:
    models = dict.fromkeys(attempt.model for step in run.all_steps() for attempt in step.attempts)
    return tag(
        "header",
        tag("h1", tag("bdi", result.run_id), _badge(run.status)),
        tag("p.faint", " · ".join([moment(run.started_at), *models])),
    )


def _totals(result: Result[Any], run: Run) -> Markup:
    steps, usage = list(run.all_steps()), result.usage
    calls = [each for step in steps for call in step.calls for each in (call, *call.inner)]
    failed = sum(call.state in ("error", "unknown") for call in calls)
    retries = sum(step.retries for step in steps)
    delegated = f"{len(steps) - len(run.steps):,} more in sub-agents" if len(steps) > len(run.steps) else ""
    tiles = (
        ("Cost", _cost(usage.usd), "price unknown" if usage.usd is None else "US dollars"),
        ("Working time", duration(run.seconds), f"{duration(sum(step.seconds for step in steps))} in models"),
        ("Steps", f"{result.steps:,}", delegated or counted(retries, "retry", "retries")),
        ("Tool calls", f"{len(calls):,}", f"{failed:,} failed or unknown" if failed else "none failed"),
        ("Tokens in", f"{usage.input_tokens:,}", f"{usage.cached_tokens:,} cached"),
        ("Tokens out", f"{usage.output_tokens:,}", "reasoning included"),
    )
    return tag(
        "dl.totals",
        (tag("div", tag("dt", name), tag("dd", value), tag("dd.faint", more)) for name, value, more in tiles),
    )


def _exchange(result: Result[Any], run: Run) -> Markup:
    context: list[Content] = []
    if run.earlier_messages:
        context.append(tag("p.faint", f"After {counted(run.earlier_messages, 'earlier message')}."))
    if run.instructions:
        context.append(tag("details", tag("summary.faint", "Instructions"), _prose(run.instructions)))
    prompt = tag("section", tag("h2", "Prompt"), _prose(run.prompt), _pictures(run.images), context)
    if run.answer is not None:
        return tag("div.exchange", prompt, tag("section", tag("h2", "Answer"), _prose(run.answer)))
    pending = (
        (
            tag("p", tag("code", each.id), " ", _badge(each.reason), " ", tag("code", each.tool)),
            _code(_json(each.arguments)),
        )
        for each in result.pending
    )
    why = f"{run.status}: {run.reason}" if run.reason else run.status
    return tag(
        "div.exchange", prompt, tag("section.unfinished", tag("h2", "No answer"), _prose(why), pending)
    )


class _Timeline:
    """A row for each reply and each call, all on one scale of time. A row folds open."""

    def __init__(self, run: Run) -> None:
        self._run = run
        steps = list(run.all_steps())
        self._seconds = max(run.seconds, 0.001)
        self._most_usd = max((step.usd or 0.0 for step in steps), default=0.0)

    def draw(self) -> Markup:
        tick_s, labels = ticks(self._seconds)
        head = tag(
            "div.cells.head",
            tag("span.number", "Step"),
            tag("span", "What happened"),
            tag("span.axis", (tag("span.tick", label) for label in labels)),
            (tag("span.figure", name) for name in ("Time", "In", "Out", "Cost")),
        )
        kinds = (("model", "model"), ("read", "read"), ("write", "changes something"), ("failed", "failed"))
        legend = tag(
            "footer.faint",
            (tag("span", tag(f"i.key.{kind}"), meaning) for kind, meaning in kinds),
            tag("span", "Time spent paused is left out. Open a row to see all of it."),
        )
        grid = f"--tick:{100 * tick_s / self._seconds:.3f}%"
        return tag("main", head, self._steps(self._run, 0), legend, style=grid)

    def _steps(self, run: Run, depth: int) -> Iterator[Content]:
        yield (self._note(note, depth) for note in run.notes)
        for step in run.steps:
            yield tag(
                "div.step",
                self._reply(step, depth),
                (self._call(call, depth + 1) for call in step.calls),
                (self._note(note, depth) for note in step.notes),
            )

    def _reply(self, step: Step, depth: int) -> Markup:
        tokens, usd = step.tokens, step.usd
        preview = step.text.strip() or (counted(len(step.calls), "call") if step.calls else "")
        label = (
            tag("b", "summary" if step.stop == "summary" else "model"),
            None if step.state == "ok" else _badge(step.state),
            _badge(counted(step.retries, "retry", "retries")) if step.retries else None,
            tag("bdi.preview" if step.text.strip() else "bdi.preview.faint", _preview(preview)),
        )
        bars = [self._bar(each.span, "model" if each.error is None else "failed") for each in step.attempts]
        share = 100 * (usd or 0.0) / (self._most_usd or 1.0)
        figures = (
            tag("span.figure", duration(step.seconds)),
            tag("span.figure", f"{tokens.input:,}"),
            tag("span.figure", f"{tokens.output:,}"),
            tag("span.figure.cost", _cost(usd), style=f"--share:{share:.0f}%"),
        )
        body = (
            _field("Reply", _prose(step.text)) if step.text.strip() else None,
            _field("Detail", _prose(step.detail)) if step.detail else None,
            _field("Requests", _requests(step)),
        )
        return _row("reply", depth, "" if depth else str(step.number), label, bars, figures, body)

    def _call(self, call: Call, depth: int) -> Iterator[Content]:
        answers = [decision.answer for decision in call.decisions if decision.answer]
        arguments = ", ".join(f"{name}={_json(value)}" for name, value in call.arguments.items())
        label = (
            tag("code", tag("bdi", _preview(call.tool))),
            map(_badge, answers[-1:]),
            None if call.state == "ok" else _badge(call.state),
            tag("bdi.preview.faint", _preview(arguments)),
        )
        kind = "failed" if call.state == "error" else "read" if call.effect == "read" else "write"
        bars = [self._bar(span, kind) for span in call.spans]
        took = tag("span.figure", duration(call.seconds) if call.spans else "")
        yield _row("call", depth, "", label, bars, took, _call_fields(call))
        yield (self._call(inner, depth + 1) for inner in call.inner)
        if call.agent:
            yield self._steps(call.agent, depth + 1)

    def _note(self, note: Note, depth: int) -> Markup:
        label = tag("bdi.preview", _preview(note.text))
        return _row("note", depth + 1, "", label, (), (), _field(note.kind, _prose(note.detail or note.text)))

    def _bar(self, span: Span, kind: str) -> Markup:
        start, end = (min(100.0, 100 * time / self._seconds) for time in (span.start, span.end))
        return tag(f"i.{kind}", style=f"left:{start:.3f}%;width:{end - start:.3f}%")


def _row(
    kind: str, depth: int, number: str, label: Content, bars: Content, figures: Content, body: Content
) -> Markup:
    cells = tag("span.number", number), tag("span.label", label), tag("span.track", bars), figures
    return tag(f"details.row.{kind}", tag("summary.cells", cells), tag("dl", body), style=f"--depth:{depth}")


def _requests(step: Step) -> Iterator[Markup]:
    if not step.attempts:
        yield tag("p", "None: middleware gave this reply.")
    for attempt in step.attempts:
        tokens, took = attempt.tokens, duration(attempt.span.end - attempt.span.start)
        if attempt.error is not None:
            yield tag("p", tag("bdi", attempt.model), f" · {took} · {attempt.fate}")
            yield _code(attempt.error)
            continue
        cache = f"{tokens.cache_read:,} read from the cache, {tokens.cache_write:,} written to it"
        bill = f"{tokens.input:,} tokens in ({cache}) · {tokens.output:,} out · {dollars(attempt.usd)}"
        yield tag("p", tag("bdi", attempt.model), f" · {took} · {bill}")


def _call_fields(call: Call) -> Iterator[Content]:
    yield _field("Arguments", _code(_json(call.arguments)))
    for decision in call.decisions:
        yield _field(
            "Decision", tag("p", decision.story), _code(decision.detail) if decision.detail else None
        )
    if call.result is not None:
        yield _field("Result", _code(call.result), _pictures(call.images))
    if call.full is not None:
        size = tag("summary", f"The model was sent only part of {counted(len(call.full), 'character')}")
        yield _field("Whole", tag("details", size, _code(call.full)))
    if call.late_result is not None:
        yield _field("Learnt later", _code(call.late_result))
    if call.agent and call.agent.instructions:
        yield _field("Instructions", _prose(call.agent.instructions))
    starts = f" · started {len(call.spans)} times" if len(call.spans) > 1 else ""
    yield _field(
        "Call", tag("p.faint", tag("bdi", cut(call.id, _PREVIEW_CHARS)), f" · {call.effect}{starts}")
    )


def _field(name: str, *content: Content) -> Content:
    return tag("dt", name), tag("dd", content)


def _badge(word: str) -> Markup:
    return tag(f"span.badge.{_TONES.get(word, 'wary')}", word)


def _cost(usd: float | None) -> str:
    return "?" if usd is None else dollars(usd)


def _preview(text: str) -> str:
    return " ".join(text[:_PREVIEW_CHARS].split())


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _prose(text: str) -> Markup:
    return tag("div.prose", cut(text, _MOST_CHARS), dir="auto")


def _code(text: str) -> Markup:
    if text.startswith(("{", "[")) and len(text) <= _MOST_INDENTED_CHARS:
        with suppress(ValueError, RecursionError):
            text = msgspec.json.format(text)
    return tag("pre", tag("code", cut(text, _MOST_CHARS)))  # A bare `pre` would drop a leading newline.


def _pictures(images: Iterable[Image]) -> Iterator[Markup]:
    for image in images:
        if image.media_type in _PICTURES:
            source = f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"
            yield tag("img", src=source, alt="An image")
        else:
            yield tag("p.faint", f"An image of type {image.media_type}, which is not shown.")
