"""A model at a vendor: what it is called, what it costs, and one attempt at asking it."""

import math
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from treadle.core._errors import ConfigError, TreadleError
from treadle.core._exchange import Delta, Fault, Reply, Request
from treadle.models._address import Address, dialect_at, locate, parse_address
from treadle.models._prices import FREE, Price, listed_context_tokens, listed_price
from treadle.models._vendors import VENDORS, split_name
from treadle.wire._codec import Codec, Prepared
lazy from treadle.models import _local
lazy from treadle.models._http import Endpoint  # aiohttp is most of the cost of starting up

__all__ = ["Model", "Prepared"]

_CODECS = {
    "openai-chat": ("treadle.wire._openai_chat", "ChatCodec"),
    "openai-responses": ("treadle.wire._openai_responses", "ResponsesCodec"),
    "anthropic": ("treadle.wire._anthropic", "AnthropicCodec"),
    "gemini": ("treadle.wire._gemini", "GeminiCodec"),
}


class Model:
    """A model named `vendor:name`, and how to reach it. One serves any number of runs, threads and loops.

    `settings` goes into each request's body. `timeout` is the seconds to wait for a reply or, in a stream,
    for its next piece. A `base_url` on another host never gets the vendor's key from the environment.
    """

    name: str = ""
    retries: int = 3
    max_output_tokens: int | None = None
    max_tools: int | None = None
    given_price: Price | None = None
    given_context_tokens: int | None = None
    is_free: bool = False  # it runs on this machine

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        max_output_tokens: int | None = None,
        context_tokens: int | None = None,
        price: Price | None = None,
        settings: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        retries: int = 3,
        timeout: float = 600,
    ) -> None:
        prefix, model = split_name(name)
        _check_options(max_output_tokens, context_tokens, retries, timeout, price, settings, headers)
        self.name = name
        self.retries = retries
        self.given_price = price
        self.given_context_tokens = context_tokens
        vendor = self._vendor = VENDORS[prefix]
        self.max_tools = vendor.max_tools
        self._headers = dict(headers or {})
        self._timeout_s = timeout
        module, class_name = _CODECS[vendor.protocol]
        codec: type[Codec] = getattr(import_module(module), class_name)
        self._endpoint: Endpoint | None = None
        if prefix == "local":
            if base_url is not None:
                raise ConfigError("`local` is the embedded model. For a server, use 'openai-chat:NAME'.")
            self._codec = codec("local", "local", settings or {}, max_output_tokens, vendor.dialect)
            self.is_free = True
        else:
            address, key = locate(prefix, base_url, api_key, bool(headers))
            origin = f"{prefix.replace('-responses', '')}@{address.authority}"
            self._codec = codec(model, origin, settings or {}, max_output_tokens, dialect_at(vendor, address))
            self._endpoint = self._connect(address, key)
            # Ollama passes models named for its cloud on to it.
            self.is_free = vendor.self_hosted and address.is_loopback and not model.endswith("cloud")
        self.max_output_tokens = self._codec.cap

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def price(self) -> Price | None:
        """The price given, else the dearest that is listed for this name, else None."""
        return self.given_price or (FREE if self.is_free else listed_price(self.name))

    @property
    def context_tokens(self) -> int | None:
        """The size of the context window: as given, else as listed, else None."""
        return self.given_context_tokens or listed_context_tokens(self.name)

    def prepare(self, request: Request, previous: Prepared | None = None) -> Prepared:
        """Encode a request, reusing the bytes of the messages that it shares with `previous`."""
        return self._codec.prepare(request, previous)

    async def send(
        self,
        prepared: Prepared,
        *,
        max_output_tokens: int | None = None,
        on_deltas: Callable[[list[Delta]], None] | None = None,
    ) -> Reply:
        """Make one attempt, streamed if `on_deltas` is given. It raises only `Fault`.

        `max_output_tokens` is a budget's cap, which nothing in the settings can lift.
        """
        if self._endpoint is None:
            return await self._send_local(prepared, max_output_tokens, on_deltas)
        return await self._endpoint.send(prepared, max_output_tokens, on_deltas)

    async def _send_local(
        self, prepared: Prepared, cap: int | None, on_deltas: Callable[[list[Delta]], None] | None
    ) -> Reply:
        _, spec = split_name(self.name)
        try:
            server = await _local.wait_for_server(spec)
        except (TreadleError, OSError) as error:
            raise Fault(str(error), "fatal") from error
        endpoint = self._connect(parse_address(server.base_url), server.api_key)

        async def send(request: Request) -> Reply:
            return await endpoint.send(self.prepare(request, prepared), cap, on_deltas)

        return await _local.send_local(spec, prepared.request, send)

    def _connect(self, address: Address, key: str) -> Endpoint:
        return Endpoint(self._vendor, address, key, self._headers, self._codec, self._timeout_s)


def _check_options(
    cap: object, context: object, retries: object, timeout: object, price: object, *mappings: object
) -> None:
    for option, value in (("max_output_tokens", cap), ("context_tokens", context)):
        if value is not None and (type(value) is not int or value < 1):
            raise ConfigError(f"{option} must be a whole number above 0, or None, not {value!r}.")
    if type(retries) is not int or retries < 0:
        raise ConfigError(f"retries must be a whole number, 0 or more, not {retries!r}.")
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ConfigError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    if price is not None and not isinstance(price, Price):
        raise ConfigError(
            f"price must be Price(input, output), in dollars per million tokens, not {price!r}."
        )
    for option, value in zip(("settings", "headers"), mappings, strict=True):
        if value is not None and not isinstance(value, Mapping):
            raise ConfigError(f"{option} must be a dict, not {type(value).__name__}.")
