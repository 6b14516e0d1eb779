"""What the default embedded model needs beyond its chat template, which is the .jinja file of this name."""

from pathlib import Path
from typing import Any

from treadle.core._exchange import Reply, Request
from treadle.core._messages import Assistant, User

REPOSITORY = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
REVISION = "31b70e2e869a7173562077fd711b654946d38674"
FOLDER = "SmolLM2-1.7B-Instruct-Q8_0"

# Offered tools, the model was trained to say this to whatever needs none, even a greeting.
_STOCK_REFUSAL = "The query cannot be answered with the provided tools."
_ANSWER_UNAIDED = User(("Reply to my last message in plain words, without tools.",), "note")


def server_options() -> dict[str, Any]:
    return {
        "template": Path(__file__).with_suffix(".jinja").read_text("utf-8"),
        "context_tokens": 8192,
        "temperature": 0.0,
        "output_tokens": 1024,  # a reply that goes round in circles would otherwise take a quarter of an hour
    }


def adapt(request: Request) -> Request:
    """Take the tools away where the model must answer, since it can't leave alone those that it sees."""
    must_answer = request.tool_choice == "none" or (
        request.tool_choice == "auto" and (request.messages[-1:] == (_ANSWER_UNAIDED,) or _repeats(request))
    )
    request = request.replace(messages=tuple(m for m in request.messages if m != _ANSWER_UNAIDED))
    return request.replace(tools=(), tool_choice="auto") if must_answer else request


def judge(request: Request, reply: Reply) -> Reply:
    """The stock refusal is no answer, so the loop is made to ask again."""
    if request.tools and reply.stop == "end" and reply.message.text.strip() == _STOCK_REFUSAL:
        detail = "The embedded model found no tool to call."
        return Reply(Assistant(), "unusable", reply.tokens, detail, feedback=_ANSWER_UNAIDED.text)
    return reply


def _repeats(request: Request) -> bool:
    match request.messages[-4:]:
        case (Assistant(calls=earlier), _, Assistant(calls=later), _) if earlier:
            return [(c.name, c.arguments) for c in earlier] == [(c.name, c.arguments) for c in later]
    return False
