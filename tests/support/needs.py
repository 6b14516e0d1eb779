"""Outside programs and data: optional on a contributor's machine, required in CI."""

import os

import pytest


def require(found, missing):
    """Return `found`, or else skip the test with the reason `missing`. In CI, fail it."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(missing)
    return found
