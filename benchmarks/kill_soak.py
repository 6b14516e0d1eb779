"""Kill runs at random times and check every promise: python benchmarks/kill_soak.py [--kills N] [--postgres]

This is the soak of tests/journal/test_crashes.py at length. It stops at the first promise that is broken.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import crashes
from support.postgres import Postgres


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--job", choices=crashes.JOBS, default="four-effects")
    parser.add_argument("--postgres", action="store_true", help="start a private server from those on PATH")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        where = stack.enter_context(Postgres()).url() if options.postgres else str(folder / "runs.db")
        totals = crashes.soak(options.job, where, folder, options.kills, options.seed)
    print(
        f"{totals['kills']} kills in {totals['runs']} runs: every write ran once and every run finished, "
        f"with {totals['unknown']} pauses as unknown and {totals['repeated']} requests repeated."
    )


if __name__ == "__main__":
    main()
