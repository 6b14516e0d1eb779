"""The main job, through the command of the Treadle that is installed beside this Python."""

import json
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.server import Server, call


def treadle(*arguments):
    command = [Path(sys.executable).with_name("treadle"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


assert files("treadle").joinpath("py.typed").is_file()

with Server([call("calculate", expression="(12 + 5) * 3"), lambda seen: seen.results[0]]) as server:
    ran = treadle(
        "run", "Work it out.", "--model", "openai-chat:test", "--base-url", server.base_url(), "--json"
    )
assert ran.returncode == 0, ran.stderr
result = json.loads(ran.stdout)
assert result["text"] == "51", result
shown = treadle("show", result["run_id"], "--html", "run.html")
assert shown.returncode == 0, shown.stderr

embedded = treadle("run", "What is 12 * 12?")
if sys.argv[1]:
    assert embedded.returncode in (0, 4), embedded.stderr  # The small model may not reach an answer.
else:
    assert embedded.returncode != 0 and "'local' extra" in embedded.stderr, embedded.stderr
