"""The answers to a pause."""

from typing import Any

from msgspec import Struct


class _Decision(Struct, frozen=True, tag=True, tag_field="type"):
    pass


class Approve(_Decision, frozen=True):
    """Run the call. One that is paused as `unknown` may already have happened, and needs `again=True`."""

    again: bool = False


class Deny(_Decision, frozen=True):
    """Don't run the call, and tell the model why."""

    reason: str = ""


class Settle(_Decision, frozen=True):
    """Don't run the call: `result` is what really happened."""

    result: Any


Decision = Approve | Deny | Settle
