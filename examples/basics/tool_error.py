"""A tool's error goes back to the model, which can still answer."""

import os

from treadle import Agent
from treadle.tools import calculate

result = Agent(os.environ.get("TREADLE_MODEL", "local"), tools=[calculate]).run_sync("What is 5/0?")
for call in result.calls:
    print(f"{call.tool}: {call.outcome}")
print(result.text)
