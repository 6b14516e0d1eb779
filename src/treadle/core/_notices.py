"""What the loop itself says to the model. Replaying a log rebuilds some of it: change it with care."""

NOT_RUN = "This call was not run: the run stopped first."
INTERRUPTED = "This call was interrupted before it had a result."
INTERRUPTED_WRITE = f"{INTERRUPTED} Its outcome is unknown: it may or may not have taken effect."
EMPTY_REPLY = "Your last reply was empty. Go on with the task, or give your answer."
ANSWER_RECEIVED = "Answer received."
ANSWER_TOO_SOON = "That answer was given before you saw that another call did not succeed. Give it again."


def denied(reason: str) -> str:
    return f"This call was denied, and was not run. {reason}".rstrip()


def not_run_again(reason: str) -> str:
    return f"{INTERRUPTED_WRITE} Running it again was denied. {reason}".rstrip()


def held_and_denied(tool: str, reason: str) -> str:
    return (
        f"This call was not run. An earlier call of {tool} has an unknown outcome, and going on was denied. "
        f"{reason}"
    ).rstrip()


def held_and_settled(tool: str, call_id: str, result: str) -> str:
    return (
        f"This call was not run, because an earlier call of {tool} ({call_id}) had an unknown outcome. "
        f"That has been checked, and this is what really came of the earlier call: {result}"
    )


def outcome_unknown(cause: str) -> str:
    return (
        f"The outcome of this call is unknown: it may or may not have taken effect. {cause}\n"
        "Don't assume that it failed, and don't repeat it. Check with another tool, or tell the user."
    )


def repeating(times: int) -> str:
    return (
        f"You have repeated the same tool calls {times} times in a row, to no new effect. Do something "
        "different or give your answer: if you keep repeating them, the run will be stopped."
    )
