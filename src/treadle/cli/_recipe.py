"""The options that make an agent. Each run stores them, so that a later command can make it again."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, Self

import msgspec
from msgspec import Struct, structs

from treadle import tools as built_in
from treadle.cli._loading import is_file_name, load_tools
from treadle.cli._options import absolute
from treadle.cli._terminal import reserved_stdout, say
from treadle.core._decisions import Approve
from treadle.core._errors import ConfigError
from treadle.core._limits import Limits
from treadle.models._model import Model
from treadle.models._prices import Price
from treadle.runtime._agent import Agent
from treadle.runtime._result import Result


class Recipe(Struct, frozen=True, omit_defaults=True):
    """Each field but the last two is the option of that name, with its paths absolute."""

    model: str = ""
    base_url: str | None = None
    instructions: str | None = None
    price: tuple[float, float] | None = None
    max_output_tokens: int | None = None
    tools: tuple[str, ...] = ()
    mcp: tuple[str, ...] = ()
    workspace: str | None = None
    max_usd: float | None = None
    max_steps: int | None = None
    max_calls: int | None = None
    max_repeats: int | None = None
    max_tokens: int | None = None
    max_seconds: float | None = None
    folder: str = ""  # where the run began
    lacks_secrets: bool = False  # `base_url` had credentials or a query, which are never stored

    @classmethod
    def new(cls, args: Namespace) -> Self:
        return cls(**{"model": os.environ.get("TREADLE_MODEL") or "local", **given(args)}, folder=os.getcwd())

    @classmethod
    def of(cls, result: Result[Any]) -> Self | None:
        """What a run stored, or None for one that the command line didn't start."""
        stored = labels_of(result).get("recipe")
        try:
            return None if stored is None else msgspec.convert(stored, cls)
        except msgspec.ValidationError as error:
            raise ConfigError(f"The options stored with run {result.run_id} are damaged: {error}.") from None

    def taken_up(self, args: Namespace) -> Self:
        """This stored recipe under the options given now. The process moves to the run's folder."""
        overrides = given(args)
        if self.lacks_secrets and "base_url" not in overrides:
            raise ConfigError(
                f"The address {self.base_url} had credentials or a query, which are never stored. "
                "Give the whole of it again with --base-url."
            )
        code = [place for name in ("tools", "mcp") if name not in overrides for place in getattr(self, name)]
        if os.path.isdir(self.folder):
            os.chdir(self.folder)
        elif code:
            raise ConfigError(
                f"The run began in {self.folder}, which is gone. Name its tools again, with --tools or "
                f"--mcp, in place of {', '.join(code)}."
            )
        if code:
            say(f"Loading {', '.join(code)} in {self.folder}, as the journal recorded.")
        return structs.replace(self, **overrides, lacks_secrets=False)

    def storable(self) -> Self:
        bare = self.base_url and re.sub(r"(?<=//)[^/?#]*@|[?#].*", "", self.base_url)
        return self if bare == self.base_url else structs.replace(self, base_url=bare, lacks_secrets=True)

    def flags_beyond(self, stored: Recipe) -> Iterator[str]:
        """The options that make this recipe out of the stored one, but for those that a run can't change."""
        storable = self.storable()
        for name in OPTIONS:
            value = getattr(storable, name)
            if name != "instructions" and value is not None and value != getattr(stored, name):
                values = [",".join(map(str, value))] if name == "price" else value
                for each in values if isinstance(values, list | tuple) else [values]:
                    yield from with_value(flag_for(name), str(each))

    def limits(self) -> Limits:
        values = {name: getattr(self, f"max_{name}", None) for name in Limits.__struct_fields__}
        return Limits(**{name: value for name, value in values.items() if value is not None})

    def agent(self, journal: str, *, approves_all: bool) -> Agent[str]:
        reserved_stdout()  # before any of the user's code can print
        agent = Agent(
            self._model(),
            tools=self._tools(),
            instructions=self.instructions,
            limits=self.limits(),
            approve=_approve if approves_all else None,
            journal=journal,
        )
        agent._labels = {"recipe": msgspec.to_builtins(self.storable())}
        return agent

    def _model(self) -> Model:
        model = Model(
            self.model,
            base_url=self.base_url,
            api_key=(os.environ.get("TREADLE_API_KEY") or None) if self.base_url else None,
            max_output_tokens=self.max_output_tokens,
            price=Price(*self.price) if self.price else None,
        )
        if self.max_usd is not None and model.price is None:
            raise ConfigError(
                f"A limit in dollars needs the price of {self.model}, which is not known. Give it in dollars "
                "per million tokens, as --price=IN,OUT, or use --max-tokens."
            )
        return model

    def _tools(self) -> list[Any]:
        tools = [tool for place in self.tools for tool in load_tools(place)]
        tools += [built_in.MCP.from_config(path) for path in self.mcp]
        if self.workspace:
            tools += [built_in.Files(self.workspace, write=True), built_in.Shell(self.workspace, write=True)]
        return tools or [built_in.calculate, built_in.word_count, built_in.now]


OPTIONS = Recipe.__struct_fields__[:-2]


def given(args: Namespace) -> dict[str, Any]:
    """The recipe's options that are on this command line."""
    options = {name: getattr(args, name) for name in OPTIONS if getattr(args, name) is not None}
    for name, value in options.items():
        # An unset shell variable must not come to mean this folder, or the vendor's own server.
        if name != "instructions" and "" in (value if isinstance(value, list) else [value]):
            raise ConfigError(f"{flag_for(name)} is empty. Give it a value, or leave it out.")
    if args.tools:
        options["tools"] = tuple(absolute(place) if is_file_name(place) else place for place in args.tools)
    if args.mcp:
        options["mcp"] = tuple(map(absolute, args.mcp))
    if args.workspace:
        options["workspace"] = absolute(args.workspace)
    return options


def labels_of(result: Result[Any]) -> dict[str, Any]:
    return result._state.created.labels


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_value(flag: str, value: str) -> list[str]:
    return [f"{flag}={value}"] if value.startswith("-") else [flag, value]


def _approve(pending: object, context: object) -> Approve:
    return Approve()
