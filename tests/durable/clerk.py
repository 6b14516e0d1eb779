"""The agent that worker processes serve. Its prompt lists its calls, such as "pay:0.5 look:gate".

After the colon come the seconds that a call takes, or "gate" to wait for a file of that name by the ledger.
"""

import os
import time
from pathlib import Path

from treadle import Agent, Context, tool
from treadle.testing import ScriptedModel, call

LEDGER = Path(os.environ["LEDGER"])


def _work(name, number, wait, context):
    with open(LEDGER, "a") as ledger:
        ledger.write(f"{context.run_id} {name} {number} {os.getpid()}\n")
    if wait == "gate":
        while not LEDGER.with_name("gate").exists():
            time.sleep(0.02)
    else:
        time.sleep(float(wait))
    return "ok"


def pay(number: int, wait: str, context: Context):
    """Pay."""
    return _work("pay", number, wait, context)


@tool(effect="read")
def look(number: int, wait: str, context: Context):
    """Look."""
    return _work("look", number, wait, context)


def _reply(request):
    calls, made = request.messages[0].text.split(), len(request.messages) // 2
    if made == len(calls):
        return "All done."
    name, wait = calls[made].split(":")
    return call(name, number=made, wait=wait)


agent = Agent(ScriptedModel(_reply), tools=[pay, look], journal=os.environ["JOURNAL"])
without_journal = agent.replace(journal=None)
