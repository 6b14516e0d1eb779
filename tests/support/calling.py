"""One call of a tool, made through a whole run."""

from treadle import Agent
from treadle.testing import ScriptedModel, call


def attempt(tools, name, /, **arguments):
    """The record of the call, from a run that must go on to its answer whatever the call came to."""
    result = Agent(ScriptedModel([call(name, **arguments), "Done."]), tools=[tools]).run_sync("Go.")
    assert result.text == "Done."
    return next(each for each in result.calls if each.tool == name)
