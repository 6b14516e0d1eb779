"""A kit for testing agents offline."""

from treadle.testing._scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call"]
