"""Where a model's requests go, and which key may go with them."""

import ipaddress
import os
from functools import lru_cache
from urllib.parse import urlsplit

from msgspec import Struct

from treadle.core._errors import ConfigError
from treadle.models._vendors import VENDORS, Vendor
from treadle.wire._codec import Dialect


class Address(Struct, frozen=True):
    scheme: str
    host: str
    port: int
    userinfo: str
    path: str
    query: str
    is_loopback: bool

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def is_same_server(self, url: str) -> bool:
        other = parse_address(url) if url else None
        return other is not None and (self.scheme, self.authority) == (other.scheme, other.authority)


@lru_cache(maxsize=256)
def parse_address(url: str) -> Address:
    try:
        parts = urlsplit(url.strip())
        host, port = parts.hostname, parts.port
        if parts.scheme not in ("http", "https") or not host:
            raise ValueError
    except ValueError:
        # The address is not shown: it may hold a password.
        raise ConfigError(
            "A model's base_url must look like 'https://host/v1' or 'http://host:8000/v1'."
        ) from None
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    port = port or (443 if parts.scheme == "https" else 80)
    userinfo = parts.netloc.rpartition("@")[0]
    return Address(parts.scheme, host, port, userinfo, parts.path.rstrip("/"), parts.query, is_loopback)


def locate(prefix: str, base_url: str | None, api_key: str | None, has_headers: bool) -> tuple[Address, str]:
    """The address and the key. A key from the environment goes only to the vendor's own address."""
    vendor = VENDORS[prefix]
    configured = os.environ.get(vendor.url_variable, "") if vendor.url_variable else ""
    url = base_url or configured or vendor.base_url
    if not url:
        raise ConfigError(f"{prefix} needs an address. Set {vendor.url_variable}, or pass base_url=.")
    address = parse_address(str(url))
    at_home = _is_home(prefix, address)
    if api_key is None and (at_home or not base_url or address.is_same_server(configured)):
        api_key = next(filter(None, map(os.environ.get, vendor.key_variables)), "")
        if not api_key.strip() and vendor.needs_key and at_home and not has_headers:
            variables = " or ".join(vendor.key_variables)
            raise ConfigError(
                f"There is no API key for {prefix}. Set {variables}, or pass api_key= to Model."
            )
    key = "" if api_key is None else api_key
    if not isinstance(key, str) or not (key.isascii() and key.strip().isprintable()):
        raise ConfigError(f"The API key for {prefix} must be one line of ASCII text. Copy it again.")
    return address, key.strip()


def _is_home(prefix: str, address: Address) -> bool:
    if address.scheme == "https" and address.port == 443:
        if prefix == "azure":
            return address.host.endswith((".openai.azure.com", ".services.ai.azure.com"))
        if prefix == "ollama":
            return address.host == "ollama.com"
    return address.is_same_server(VENDORS[prefix].base_url)


def dialect_at(vendor: Vendor, address: Address) -> Dialect:
    """A preset's quirks also hold where `openai-chat` is pointed at its address."""
    if vendor is VENDORS["openai-chat"]:
        for preset in VENDORS.values():
            if preset.protocol == "openai-chat" and address.is_same_server(preset.base_url):
                return preset.dialect
    return vendor.dialect
