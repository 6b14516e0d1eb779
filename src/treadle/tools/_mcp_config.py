"""How to reach an MCP server, and reading that from an `mcpServers` file."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from treadle.core._errors import ConfigError
from treadle.tools._options import flag, positive

MAX_CONFIG_BYTES = 20 * 2**20


@dataclass(frozen=True)
class Stdio:
    command: str
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (*self.env, *self.env.values())):
            raise ConfigError("The names and values in `env` must all be text.")

    def __str__(self) -> str:
        """A name for errors. Most arguments are left out, since one may be a secret."""
        script = [arg for arg in self.args[:2] if re.fullmatch(r"[^=]+\.(py|m?js)|@\S+|\S*mcp[\w.-]*", arg)]
        return " ".join(map(os.path.basename, [self.command, *script]))


@dataclass(frozen=True)
class Http:
    url: str
    headers: dict[str, str] = field(default_factory=dict)
    sse: bool = False

    def __post_init__(self) -> None:
        if not re.match(r"https?://[^/?#\s]", self.url, re.I):
            raise ConfigError("The `url` of an MCP server begins with http:// or https://.")
        for name, value in self.headers.items():
            if not (isinstance(value, str) and value.isascii() and value.isprintable()):
                raise ConfigError(f"The header {name!r} must be one line of ASCII text.")
            self.headers[name] = value.strip()  # or the HTTP client refuses it, quoting the secret

    def __str__(self) -> str:
        """A name for errors. Credentials, path and query are left out, since any may be a secret."""
        return urlsplit(self.url).netloc.rpartition("@")[2]


@dataclass(frozen=True)
class ServerSpec:
    address: Stdio | Http
    name: str | None = None
    trust: bool = False
    timeout_s: float = 120
    only: list[str] | None = None

    def __post_init__(self) -> None:
        flag("trust", self.trust)
        positive("timeout", self.timeout_s)

    def __str__(self) -> str:
        return f"MCP server {self.name or str(self.address)!r}"


class _Entry(msgspec.Struct):
    """Other clients keep settings of their own in the same file, so unknown keys are left alone."""

    command: str | None = None
    args: list[str | int] | None = None
    env: dict[str, str | int | float | bool] | None = None
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] | None = None
    type: str | None = None
    disabled: bool = False
    trust: bool = False
    timeout: float | None = None
    only: list[str] | None = None


def read_config(path: str | os.PathLike[str], timeout_s: float) -> list[ServerSpec]:
    """The enabled servers of a file. `timeout_s` is for those that state none."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise ValueError(f"it is over {MAX_CONFIG_BYTES >> 20} MB")
        config = json.loads(data, object_pairs_hook=_without_duplicates)
    except OSError as error:
        raise ConfigError(f"The MCP file {path} can't be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not Unicode text (at byte {error.start}). Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path} is not valid JSON: {error}. JSON has no comments or trailing commas, takes straight "
            "double quotes, and needs each backslash of a path doubled."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} can't be used: {error}.") from None
    servers = config.get("mcpServers", config.get("servers")) if isinstance(config, dict) else None
    if not isinstance(servers, dict):
        raise ConfigError(f'{path} needs the form {{"mcpServers": {{"NAME": {{"command": "..."}}}}}}.')
    specs = []
    for name, fields in servers.items():
        try:
            entry = msgspec.convert(fields, _Entry)
            if not entry.disabled:
                timeout = timeout_s if entry.timeout is None else entry.timeout
                specs.append(ServerSpec(_address(entry), name, entry.trust, timeout, entry.only))
        except (msgspec.ValidationError, ConfigError) as error:
            raise ConfigError(f"In {path}, server {name!r}: {error}") from None
    return specs


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} is given twice. Rename or remove one")
        found[key] = value
    return found


def _address(entry: _Entry) -> Stdio | Http:
    if entry.command and not entry.url:
        env = {name: _expand(value) for name, value in (entry.env or {}).items()}
        args = tuple(map(_expand, entry.args or ()))
        return Stdio(_expand(entry.command), args, env, _expand(entry.cwd) if entry.cwd else None)
    if entry.url and not entry.command:
        headers = {name: _expand(value) for name, value in (entry.headers or {}).items()}
        return Http(_expand(entry.url), headers, sse=entry.type == "sse")
    raise ConfigError("Give it either a `command` or a `url`.")


def _expand(value: str | float) -> str:
    """Fill in `${NAME}` and `${NAME:-default}`, by which a file refers to a secret without holding it."""

    def lookup(match: re.Match[str]) -> str:
        name, default = match.groups()
        if default is None and name not in os.environ:
            raise ConfigError(f"The variable {name} is not set. Set it, or write ${{{name}:-default}}.")
        return os.environ.get(name) or default or ""

    if not isinstance(value, str):
        return json.dumps(value)
    return re.sub(r"\$\{(?:env:)?(\w+)(?::-([^{}]*))?\}", lookup, value)
