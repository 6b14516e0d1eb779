"""Big results, and runs that outgrow their context window."""

import json
import re
from itertools import pairwise

import pytest
from support.long_jobs import TOO_LONG, Job, fetch
from support.server import call

from treadle import Limits, ModelError

ROOMY = Limits(steps=None, calls=None)


@pytest.mark.parametrize("is_told", [True, False])
def test_a_run_outlives_its_window_and_can_still_fetch_an_early_fact(stage, is_told):
    job = Job(500, 32_000)
    model = {"context_tokens": 32_000} if is_told else {}
    result = stage.run(
        stage.agent(job, model, tools=[fetch], instructions="Rules.", limits=ROOMY), "The task."
    )
    assert f"secret-3={3 * 7919}" in result.text
    assert job.overflows <= (0 if is_told else 1) and 0 < job.summaries < 10
    assert result.steps == 502 + job.summaries and len(result.calls) == 501
    turns = [request.turns for request in stage.requests if request.tools]
    rewrites = sum(after[: len(before)] != before for before, after in pairwise(turns))
    assert rewrites < 110


def test_a_later_run_goes_on_from_the_shortened_conversation(stage):
    job = Job(120, 16_000)
    agent = stage.agent(job, {"context_tokens": 16_000}, tools=[fetch], instructions="Rules.", limits=ROOMY)
    history = json.loads(json.dumps(stage.run(agent, "The task.").messages))
    job.left, summaries = [call("read_result", query="secret-5=")], job.summaries
    assert f"secret-5={5 * 7919}" in stage.run(agent, "More.", history=history).text
    assert summaries == job.summaries > 0 == job.overflows


def test_a_summary_lists_the_writes_that_were_made(stage):
    job = Job(120, 16_000)
    job.left.insert(0, call("pay", cents=41))

    def pay(cents: int):
        pass

    stage.run(stage.agent(job, tools=[fetch, pay], instructions="Rules.", limits=ROOMY), "The task.")
    assert 'pay({"cents":41}): ok' in "".join(stage.requests[-1].prompts)


def test_on_overflow_the_large_result_shrinks_and_the_rest_stays(every_stage):
    def answer(seen):
        if len(seen.raw) > 100_000:
            return TOO_LONG
        return [call("fetch", page=1, size=0), call("fetch", page=2, size=500_000), "Done."][
            len(seen.results)
        ]

    result = every_stage.run(
        every_stage.agent(answer, tools=[fetch], limits=Limits(result_chars=None)), "The task."
    )
    last = every_stage.requests[-1]
    assert result.text == "Done." and last.prompts == ["The task."]
    assert last.results[0] == fetch(1, 0) and "left out" in last.results[1]


def test_a_prompt_that_cannot_be_shortened_fails_with_the_fix(stage):
    with pytest.raises(ModelError, match="shorter prompt"):
        stage.run(stage.agent(lambda _: TOO_LONG))
    assert len(stage.requests) <= 2


def test_a_cut_result_can_be_read_whole_page_by_page(stage):
    pages = []

    def reader(seen):
        if not seen.results:
            assert "read_result" not in seen.tools
            return call("fetch", page=1)
        handle = re.search(r'handle="(\w+)"', seen.results[0])[1]
        if len(seen.results) > 1:
            text, _, note = seen.results[-1].rpartition("\n")
            pages.append(text)
            if "next offset" not in note:
                return "Read."
        return call("read_result", handle=handle, offset=sum(map(len, pages)))

    stage.run(stage.agent(reader, tools=[fetch], limits=Limits(result_chars=1000)))
    assert "".join(pages) == fetch(1)
