"""A kit for testing agents offline."""

from treadle.testing._replay import replay
from treadle.testing._scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call", "replay"]
