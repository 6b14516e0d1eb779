"""Typed output."""

import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel
from support.server import call

from treadle import ModelError, tool


class City(BaseModel):
    name: str
    people: int


@dataclass
class Tree:
    children: list[Tree]


@tool(effect="read")
def census(name: str) -> int:
    return {"Oslo": 700}[name]


def test_an_invalid_answer_goes_back_with_its_errors(every_stage):
    script = [
        call("census", name="Oslo"),
        call("final_answer", name="Oslo", people="many"),
        "Oslo has 700.",
        call("final_answer", name="Oslo", people=700),
    ]
    agent = every_stage.agent(script, tools=[census], output=City)
    result = every_stage.run(agent)
    assert result.output == agent.get_sync(result).output == City(name="Oslo", people=700)
    assert [c.tool for c in result.calls] == ["census"]
    assert (
        "people" in every_stage.requests[2].results[1] and "not valid" in every_stage.requests[3].prompts[-1]
    )
    assert set(every_stage.requests[0].tools["final_answer"]["properties"]) == {"name", "people"}


@pytest.mark.parametrize(
    ("kind", "reply", "expected"),
    [
        (list[int], call("final_answer", answer=[1, "2"]), [1, 2]),
        (list[int], "[1, 2]", [1, 2]),
        (int | None, call("final_answer", answer=None), None),
        (dict[str, int], call("final_answer", answer={"a": 1}), {"a": 1}),
        (Literal["yes", "no"], call("final_answer", answer="no"), "no"),
        (Tree, call("final_answer", children=[{"children": []}]), Tree([Tree([])])),
        (City, '```json\n{"name": "Oslo", "people": 1}\n```', City(name="Oslo", people=1)),
    ],
)
def test_any_type_can_be_the_output(stage, kind, reply, expected):
    agent = stage.agent([reply], output=kind)
    result = stage.run(agent)
    assert result.output == agent.get_sync(result).output == expected


@pytest.mark.parametrize("reply", ["No idea.", call("final_answer", name="Oslo")])
def test_a_model_that_never_gives_a_valid_answer_fails(stage, reply):
    with pytest.raises(ModelError, match="no usable reply") as raised:
        stage.run(stage.agent(lambda _: reply, output=City))
    assert raised.value.result.status == "failed"


def test_an_answer_given_beside_a_call_that_failed_is_asked_for_again(stage):
    script = [[call("census", name="Rome"), call("final_answer", answer=1)], call("final_answer", answer=2)]
    assert stage.run(stage.agent(script, tools=[census], output=int)).output == 2


def test_a_type_checker_knows_the_output(tmp_path):
    (tmp_path / "user.py").write_text(
        "from typing import assert_type\n"
        "from treadle import Agent, Context, Finished, Result\n"
        "assert_type(Agent('local').run_sync('').output, str)\n"
        "assert_type(Agent('local', output=list[int]).replace().run_sync('').output, list[int])\n"
        "for event in Agent('local', output=int).stream_sync(''):\n"
        "    if isinstance(event, Finished):\n"
        "        assert_type(event.result.output, int)\n"
        "anything: Result[object] = Agent('local').run_sync('')\n"
        "def look(context: Context[bytes]) -> None:\n"
        "    assert_type(context.deps, bytes)\n"
    )
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "user.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout
