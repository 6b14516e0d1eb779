"""Typed functions as tools, where each call needs the result of the one before."""

import os

from treadle import Agent, tool


@tool(effect="read")
def add(a: int, b: int) -> int:
    """Add two numbers. To subtract, add a negative one."""
    return a + b


@tool(effect="read")
def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


agent = Agent(os.environ.get("TREADLE_MODEL", "local"), tools=[add, multiply])
print(agent.run_sync("What is (25 + 15) x 3 - 10?").text)
