"""Two built-in tools in one question."""

import os

from treadle import Agent
from treadle.tools import calculate, now

agent = Agent(os.environ.get("TREADLE_MODEL", "local"), tools=[now, calculate])
print(agent.run_sync("What is today's date, and what is 7 * 8?").text)
