"""The macOS profile as text. No test runs it."""

import re

from treadle.sandbox._policy import Policy
from treadle.sandbox._seatbelt import profile_options
from treadle.sandbox._survey import Survey


def test_guards_override_the_workspace_and_no_path_is_read_as_a_rule():
    root = '/work")) (allow default'
    survey = Survey(hidden={f"{root}/.env"}, frozen={f"{root}/.git"})
    *definitions, _, profile = profile_options(Policy(root, write=True), survey, "/scratch")
    paths = dict(each.removeprefix("-D").split("=", 1) for each in definitions)
    rules = re.findall(r'^\((.*) \(subpath \(param "(\w+)"', profile, re.M)
    assert [(action, paths[name]) for action, name in rules[-3:]] == [
        ("allow file-write*", root),
        ("deny file-write*", f"{root}/.git"),
        ("deny file-read-data file-write*", f"{root}/.env"),
    ]
    assert "allow default" not in profile
    assert "network" not in profile
