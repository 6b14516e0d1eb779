"""A run that is cut short says so, and has no answer."""

import os

from treadle import Agent, Limits
from treadle.tools import calculate

agent = Agent(os.environ.get("TREADLE_MODEL", "local"), tools=[calculate], limits=Limits(steps=1))
result = agent.run_sync("Work out 6 * 7, then tell me whether it is even.")
print(result.text if result.status == "done" else f"Stopped: {result.status} ({result.reason})")
