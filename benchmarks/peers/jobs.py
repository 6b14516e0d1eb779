"""The scripted jobs. The model's name tells the server which one to play."""

from typing import NamedTuple

PROMPT = "Look the records up, then say how many you got."
RECEIPT = "receipt-"


class Job(NamedTuple):
    steps: int = 3
    tools: int = 5
    result_bytes: int = 20
    deltas: int = 1
    delay_ms: int = 0
    gap_us: int = 0  # between deltas

    @property
    def name(self):
        return "job-" + "-".join(map(str, self))

    @classmethod
    def named(cls, name):
        return cls(*map(int, name.split("-")[1:]))

    def words(self, receipts):
        return [f"{receipts} records.", *(f" w{n}" for n in range(1, self.deltas))]

    @property
    def answer(self):
        """What the server says if it was sent every result."""
        return "".join(self.words(self.steps - 1))

    def functions(self):
        return [_function(f"lookup_{n}", "x" * self.result_bytes) for n in range(self.tools)]


def _function(name, padding):
    async def lookup(record: int, region: str, verbose: bool = False) -> str:
        """Look up one record.

        Args:
            record: The record's number.
            region: Where it is kept.
            verbose: Whether to include its history.
        """
        return f"{RECEIPT}{record} {padding}"

    lookup.__name__ = lookup.__qualname__ = name
    return lookup


def declaration(function):
    """The same tool, for the loops that have no schema builder."""
    properties = {
        "record": {"type": "integer", "description": "The record's number."},
        "region": {"type": "string", "description": "Where it is kept."},
        "verbose": {"type": "boolean", "description": "Whether to include its history."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["record", "region"]}
    return {
        "type": "function",
        "function": {
            "name": function.__name__,
            "description": "Look up one record.",
            "parameters": parameters,
        },
    }
