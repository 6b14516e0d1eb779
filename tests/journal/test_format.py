"""The format is public: old journals open, and the manual describes what is stored."""

import json
import re
import shutil
from pathlib import Path
from typing import get_args

import pytest
from journal.fixtures.make import refund, summaries

from treadle import Agent, Approve
from treadle.core._events import Event
from treadle.journal import open_journal
from treadle.journal._format import VERSION
from treadle.testing import ScriptedModel

FIXTURES = Path(__file__).with_name("fixtures")
every_format = pytest.mark.parametrize("version", range(1, VERSION + 1))


def copy_of(version, folder):
    return shutil.copy(FIXTURES / f"format-{version}.db", folder)


@every_format
async def test_a_journal_from_any_release_gives_the_results_that_it_did(version, tmp_path):
    expected = json.loads((FIXTURES / f"format-{version}.json").read_text())
    assert await summaries(copy_of(version, tmp_path)) == expected


@every_format
async def test_a_run_paused_by_any_release_resumes(version, tmp_path):
    agent = Agent(ScriptedModel(["Refunded."]), tools=[refund], journal=copy_of(version, tmp_path))
    [pending] = (await agent.get("paused")).pending
    result = await agent.resume("paused", {pending.id: Approve()})
    assert (result.text, result.calls[0].result) == ("Refunded.", "refunded 17")


async def test_the_latest_fixture_holds_every_kind_of_event_and_each_is_stored_unchanged(where, tmp_path):
    fixture, journal, kinds = open_journal(copy_of(VERSION, tmp_path / "copy.db")), open_journal(where), set()
    for run_id in await fixture.run_ids():
        events, _ = await fixture.read(run_id)
        kinds.update(map(type, events))
        log = await journal.own(run_id)
        for event in events:
            log.append(event)
        await log.close()
        assert await journal.read(run_id) == (events, False)
    assert kinds == set(get_args(Event))


def test_the_manual_lists_every_field_of_every_event():
    page = (Path(__file__).parents[2] / "docs/journal-format.md").read_text()
    rows = re.findall(r"^\| `([A-Z]\w+)` \|([^|]*)\|", page, re.MULTILINE)
    assert {kind: set(re.findall(r"`(\w+)`", fields)) for kind, fields in rows} == {
        kind.__name__: set(kind.__struct_fields__) - {"at"} for kind in get_args(Event)
    }
