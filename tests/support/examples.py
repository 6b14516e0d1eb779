"""Running the programs in examples/ against a scripted model server."""

import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def environment(vendor):
    model = {"TREADLE_MODEL": "openai-chat:test", "OPENAI_BASE_URL": vendor.base_url(), "OPENAI_API_KEY": "k"}
    return os.environ | model


def run(vendor, script, *arguments, typed=""):
    command = [sys.executable, EXAMPLES / script, *arguments]
    done = subprocess.run(command, env=environment(vendor), input=typed, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
