"""SIGKILL, at every point and at random. `support.crashes.Trial.check` says what must hold afterwards.

benchmarks/kill_soak.py runs the second test at length.
"""

import pytest
from support import crashes, forks

pytestmark = [pytest.mark.parametrize("job", crashes.JOBS), pytest.mark.timeout(600)]


def test_a_run_keeps_its_promises_wherever_it_is_killed(job, where, tmp_path):
    totals = forks.Child(crashes.kill_everywhere, job, where, tmp_path, fresh=True).result(500)
    assert totals["kills"] > 40
    assert 0 < totals["unknown"] < totals["kills"] / 2


def test_a_run_keeps_its_promises_when_killed_again_and_again_at_random(job, where, tmp_path):
    totals = forks.Child(crashes.soak, job, where, tmp_path, 25, 1, fresh=True).result(500)
    assert totals["kills"] >= 25
