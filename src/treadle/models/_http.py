"""One HTTP attempt at a request. Whatever goes wrong becomes a `Fault` that holds no secret."""

import asyncio
import contextlib
import io
import math
import os
import re
import ssl
import time
import urllib.request
from base64 import b64encode
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from functools import lru_cache
from urllib.parse import parse_qsl, unquote

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from treadle.core._errors import ConfigError
from treadle.core._exchange import Delta, Fault, Reply, TextDelta
from treadle.core._messages import Assistant
from treadle.models import _sessions
from treadle.models._address import Address
from treadle.models._vendors import Vendor
from treadle.wire._codec import Codec, Prepared
from treadle.wire._failures import FilteredPrompt, RejectedCall, StaleEcho, failure
from treadle.wire._reader import Reader

_MAX_ERROR_BYTES = 2**18
_LARGE_BODY_BYTES = 2**20  # aiohttp wants more than this as a file, to send it in pieces
_SLICE_BYTES = 2**15  # larger pieces of a burst make the allocator ask the system for memory each time
_LINGER_S = 0.1
_SHORTEST_SECRET = 6
_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


class Endpoint:
    """A model's address, with its headers, proxy and certificates worked out once."""

    def __init__(
        self,
        vendor: Vendor,
        address: Address,
        key: str,
        headers: Mapping[str, str],
        codec: Codec,
        timeout: float,
    ) -> None:
        self.codec = codec
        self._vendor = vendor
        self._authority = address.authority
        self._timeout_s = timeout
        base = address.path or vendor.url_suffix
        self._urls = [_url(address, base, codec.path(stream)) for stream in (False, True)]
        self._headers = _headers(vendor, address, key, headers)
        self._proxy = _proxy(address)
        self._ssl = _certificates() if address.scheme == "https" else True
        self._secrets = _secrets(address, key, headers, self._proxy)

    async def send(
        self, prepared: Prepared, cap: int | None, on_deltas: Callable[[list[Delta]], None] | None
    ) -> Reply:
        try:
            try:
                reply = await self._exchange(prepared, cap, on_deltas)
            except StaleEcho:  # it cost nothing, and losing the reasoning beats losing the run
                request = self.codec.without_echoes(prepared.request)
                if request is None:
                    raise
                reply = await self._exchange(self.codec.prepare(request), cap, on_deltas)
        except RejectedCall as rejected:
            detail, feedback = self._redact(str(rejected)), self._redact(rejected.feedback)
            return Reply(Assistant(), "unusable", detail=detail, feedback=feedback)
        except FilteredPrompt as filtered:
            return Reply(Assistant(), "refusal", detail=self._redact(str(filtered)))
        except Fault as error:
            fault = Fault(
                self._redact(str(error)), error.kind, retry_after_s=error.retry_after_s, billed=error.billed
            )
        except _BROKEN as error:
            fault = self._lost(error)
        else:
            if reply.detail:
                return reply.replace(detail=self._redact(reply.detail), feedback=self._redact(reply.feedback))
            return reply
        raise fault  # out here it has no context: aiohttp's errors hold the request's headers

    async def _exchange(
        self, prepared: Prepared, cap: int | None, on_deltas: Callable[[list[Delta]], None] | None
    ) -> Reply:
        loop = asyncio.get_running_loop()
        session = await _sessions.session(loop)
        stream = on_deltas is not None
        body = self.codec.body(prepared, stream=stream, cap=cap)
        async with asyncio.timeout(self._timeout_s) as deadline:
            response = await session.post(
                self._urls[stream],
                data=body if len(body) < _LARGE_BODY_BYTES else io.BytesIO(body),
                headers=self._headers,
                allow_redirects=False,
                proxy=self._proxy,
                ssl=self._ssl,
            )
            del body
            try:
                if not 200 <= response.status < 300:
                    raise await self._refusal(response)
                reader = self.codec.reader(prepared.request)
                await self._read(response.content, reader, on_deltas, deadline)
            finally:
                response.close()  # a response that was read to its end has given its connection back already
        reply = reader.finish()
        if self._hides_cuts(response) and any(reply.tokens.output >= n for n in (cap, self.codec.cap) if n):
            reply = reply.replace(stop="length")
        if on_deltas is not None and reader.is_plain and reply.message.text:
            on_deltas([TextDelta(reply.message.text)])
        return reply

    def _hides_cuts(self, response: aiohttp.ClientResponse) -> bool:
        """llama.cpp marks a Responses reply `completed` even where the cap cut it off."""
        return self._vendor.protocol == "openai-responses" and response.headers.get("Server") == "llama.cpp"

    async def _read(
        self,
        content: aiohttp.StreamReader,
        reader: Reader,
        on_deltas: Callable[[list[Delta]], None] | None,
        deadline: asyncio.Timeout,
    ) -> None:
        clock = asyncio.get_running_loop().time
        slack_s = self._timeout_s / 50  # moving the deadline costs more than reading a delta, so do it seldom
        progress, move_at = 0, 0.0
        while chunk := await content.read(_SLICE_BYTES):
            deltas = reader.feed(chunk)
            if deltas and on_deltas is not None:
                on_deltas(deltas)
            if content.at_eof():
                return
            if reader.ended:
                # The reply is whole. Wait a moment for the body's end, so that the connection can be reused.
                deadline.reschedule(None)
                with contextlib.suppress(*_BROKEN):
                    async with asyncio.timeout(_LINGER_S):
                        await content.readany()
                return
            if reader.progress > progress and (now := clock()) > move_at:
                move_at = now + slack_s
                deadline.reschedule(move_at + self._timeout_s)
            progress = reader.progress

    async def _refusal(self, response: aiohttp.ClientResponse) -> Fault:
        status, headers = response.status, response.headers
        if status < 400:
            target = headers.get("Location", "").partition("?")[0]
            return Fault(
                f"HTTP {status}: {self._authority} redirects to {target!r}. Redirects are not followed, "
                "since the key would go along. If you trust that address, make it the base_url.",
                "fatal",
            )
        body = b""
        with contextlib.suppress(*_BROKEN):  # the status will do
            while len(body) < _MAX_ERROR_BYTES and (chunk := await response.content.readany()):
                body += chunk
        fault = failure(self._redact(body.decode(errors="replace")), status)
        fault.retry_after_s = _retry_after_s(headers) or fault.retry_after_s
        advice = headers.get("x-should-retry")
        if advice == "false" and fault.kind != "overflow":
            fault.kind = "fatal"
        elif advice == "true" and fault.kind == "fatal":
            fault.kind = "passing"
        if status == 401 and self._vendor.key_header not in self._headers:
            fault.args = (f"{fault} (No key was sent to {self._authority}. Pass api_key= to Model.)",)
        return fault

    def _lost(self, error: Exception) -> Fault:
        cause = self._redact(str(error)) or type(error).__name__
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            fix = "If you trust its authority, set SSL_CERT_FILE to that authority's certificate."
            return Fault(f"The certificate of {self._authority} is not trusted: {cause}. {fix}", "fatal")
        if isinstance(error, aiohttp.InvalidURL):
            return Fault(f"The address of the model or its proxy is not valid: {cause}", "fatal")
        if isinstance(error, _NOT_SENT):
            return Fault(f"Can't connect to {self._authority}: {cause}", "passing")
        if isinstance(error, TimeoutError):
            message = (
                f"The request timed out: no reply came from {self._authority} for {self._timeout_s:g} s."
            )
            return Fault(message, "passing", billed=True)
        return Fault(f"The connection to {self._authority} broke: {cause}", "passing", billed=True)

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
            if "…" in text:  # a quotation may have been cut in the middle of it
                for length in range(len(secret), _SHORTEST_SECRET - 1, -1):
                    text = text.replace(f"{secret[:length]}…", "[redacted]…")
        return text


def _url(address: Address, base: str, path: str) -> URL:
    path, _, query = path.partition("?")
    version = path[: path.find("/", 1)]
    if version in ("/v1", "/v1beta") and re.search(
        r"/v1(beta1?|alpha)?(/projects/.*|/publishers/.*)?$", base
    ):
        path = path.removeprefix(version)  # the base URL names a version already
    query = "&".join(filter(None, (address.query, query)))
    return URL(f"{address.scheme}://{address.authority}{base}{path}{'?' if query else ''}{query}")


def _headers(vendor: Vendor, address: Address, key: str, given: Mapping[str, str]) -> CIMultiDict[str]:
    headers = CIMultiDict({"Content-Type": "application/json", "User-Agent": "treadle"})
    if vendor.protocol == "anthropic":
        headers["anthropic-version"] = "2023-06-01"
    if address.userinfo:
        headers["Authorization"] = f"Basic {_basic(address.userinfo)}"
    if key:
        headers[vendor.key_header] = f"Bearer {key}" if vendor.key_header == "Authorization" else key
    for name, value in given.items():
        is_name = isinstance(name, str) and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)
        if not (is_name and isinstance(value, str) and value.isprintable()):
            raise ConfigError(f"The header {name!r} needs a plain name, and one line of text as its value.")
        headers[name] = value
    return headers


def _basic(userinfo: str) -> str:
    return b64encode(unquote(userinfo).encode()).decode()


def _secrets(address: Address, key: str, headers: Mapping[str, str], proxy: URL | None) -> list[str]:
    """What must not show in an error, longest first. A short key is a placeholder, and would match words."""
    secrets = [key, (proxy and proxy.raw_password) or ""]
    if address.userinfo:
        secrets += (_basic(address.userinfo), unquote(address.userinfo.rpartition(":")[2]))
    for name, value in (*headers.items(), *parse_qsl(address.query)):
        if re.search("auth|key|token|secret|cookie|sig|pass", name, re.IGNORECASE):
            secrets.append(value.rpartition(" ")[2])
    return sorted((secret for secret in secrets if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)


def _proxy(address: Address) -> URL | None:
    names = (f"{address.scheme}_proxy", "all_proxy")
    proxy = next(filter(None, (os.environ.get(n) or os.environ.get(n.upper()) for n in names)), None)
    if proxy is None or urllib.request.proxy_bypass(address.authority):
        return None
    if address.is_loopback:  # a proxy's loopback is not ours
        return None
    try:
        url = URL(proxy if "://" in proxy else f"http://{proxy}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https"):
        raise ConfigError(
            f"Set {names[0].upper()} to an http:// or https:// proxy, or add the host to NO_PROXY."
        )
    return url


def _certificates() -> ssl.SSLContext | bool:
    file = os.environ.get("SSL_CERT_FILE") or os.environ.get("REQUESTS_CA_BUNDLE")
    folder = os.environ.get("SSL_CERT_DIR")
    return _ssl_context(file or None, folder or None) if file or folder else True


@lru_cache(maxsize=8)  # loading takes milliseconds, and connections are pooled by context
def _ssl_context(file: str | None, folder: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=file, capath=folder)
    except OSError as error:
        raise ConfigError(
            f"Can't load certificates from {file or folder}: {error}. Check SSL_CERT_FILE."
        ) from None


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if 0 <= (wait_s := float(headers[name]) * unit_s) < math.inf:
                return wait_s
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        if date := parsedate_tz(headers["retry-after"]):  # a date that names no zone is in GMT, not in ours
            return max(0.0, mktime_tz(date) - time.time())
    return None
