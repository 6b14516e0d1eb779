"""Outside programs, which CI must have, and outside data, which no one must."""

import os
from pathlib import Path

import pytest


def require(found, missing):
    """Return `found`, or else skip the test with the reason `missing`. In CI, fail it."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(missing)
    return found


def data_set(variable, what):
    """The folder that `variable` names, or else skip the test."""
    if not os.environ.get(variable):
        pytest.skip(f"needs {what}: set {variable} to its folder (see CONTRIBUTING.md)")
    return Path(os.environ[variable])
