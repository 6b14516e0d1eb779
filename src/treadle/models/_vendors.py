"""The vendors, as data: a protocol is code, and a vendor is a row."""

from msgspec import Struct

from treadle.core._errors import ConfigError
from treadle.wire._codec import Dialect


class Vendor(Struct, frozen=True):
    """What a prefix stands for. `listed_as` is its id in genai-prices."""

    base_url: str
    key_variables: tuple[str, ...] = ()
    url_variable: str = ""
    protocol: str = "openai-chat"
    listed_as: str = ""
    dialect: Dialect = Dialect()
    key_header: str = "Authorization"
    max_tools: int | None = 128
    needs_key: bool = True
    self_hosted: bool = False  # it runs the model itself, so on loopback it costs nothing
    url_suffix: str = ""  # added to an address that has no path


_OPENAI = ("https://api.openai.com/v1", ("OPENAI_API_KEY",), "OPENAI_BASE_URL")
_GOOGLE_KEYS = ("GOOGLE_API_KEY", "GEMINI_API_KEY")
_MAX_TOKENS = Dialect(cap_field="max_tokens")
_RESPONSES = Vendor(*_OPENAI, "openai-responses", "openai")


def _server(base_url: str, name: str, url_variable: str = "") -> Vendor:
    return Vendor(
        base_url,
        (f"{name}_API_KEY",),
        url_variable or f"{name}_BASE_URL",
        dialect=_MAX_TOKENS,
        max_tools=None,
        needs_key=False,
        self_hosted=True,
        url_suffix="/v1",
    )


VENDORS = {
    "openai": _RESPONSES,
    "openai-responses": _RESPONSES,
    "openai-chat": Vendor(*_OPENAI, listed_as="openai"),
    "anthropic": Vendor(
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY",),
        "ANTHROPIC_BASE_URL",
        "anthropic",
        "anthropic",
        key_header="x-api-key",
        max_tools=None,
    ),
    "gemini": Vendor(
        "https://generativelanguage.googleapis.com",
        _GOOGLE_KEYS,
        "GOOGLE_GEMINI_BASE_URL",
        "gemini",
        "google",
        key_header="x-goog-api-key",
        max_tools=512,
    ),
    "azure": Vendor(
        "",
        ("AZURE_OPENAI_API_KEY",),
        "AZURE_OPENAI_ENDPOINT",
        listed_as="azure",
        key_header="api-key",
        url_suffix="/openai/v1",
    ),
    "cerebras": Vendor(
        "https://api.cerebras.ai/v1",
        ("CEREBRAS_API_KEY",),
        "CEREBRAS_BASE_URL",
        listed_as="cerebras",
        url_suffix="/v1",
    ),
    "deepseek": Vendor(
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        listed_as="deepseek",
        dialect=Dialect(cap_field="max_tokens", reasoning_on_calls=True),
    ),
    "google": Vendor(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        _GOOGLE_KEYS,
        listed_as="google",
        dialect=Dialect(signed_calls=True),
    ),
    "groq": Vendor(
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        "GROQ_BASE_URL",
        listed_as="groq",
        url_suffix="/openai/v1",
    ),
    "mistral": Vendor(
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        listed_as="mistral",
        dialect=Dialect("max_tokens", "[A-Za-z0-9]{9}", stream_options=False, user_after_tool=False),
        url_suffix="/v1",
    ),
    "openrouter": Vendor(
        "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), listed_as="openrouter", dialect=_MAX_TOKENS
    ),
    "together": Vendor(
        "https://api.together.xyz/v1",
        ("TOGETHER_API_KEY",),
        "TOGETHER_BASE_URL",
        listed_as="together",
        dialect=_MAX_TOKENS,
    ),
    "xai": Vendor("https://api.x.ai/v1", ("XAI_API_KEY",), listed_as="x-ai"),
    "litellm": Vendor(
        "http://localhost:4000/v1",
        ("LITELLM_API_KEY", "LITELLM_PROXY_API_KEY"),
        "LITELLM_BASE_URL",
        dialect=Dialect(call_ids=r"[A-Za-z0-9_-]{1,40}|\S+__thought__\S+"),
        needs_key=False,
    ),
    "ollama": _server("http://localhost:11434/v1", "OLLAMA"),
    "vllm": _server("http://localhost:8000/v1", "VLLM"),
    "llama.cpp": _server("http://localhost:8080/v1", "LLAMA"),
    "local": Vendor("", dialect=_MAX_TOKENS, max_tools=None, needs_key=False, self_hosted=True),
}
VENDORS["llamacpp"] = VENDORS["llama-cpp"] = VENDORS["llama.cpp"]


def split_name(name: str) -> tuple[str, str]:
    """A model's name as its vendor's prefix and the vendor's own name for it."""
    if not isinstance(name, str):
        raise ConfigError(f"A model's name is text, such as 'openai:gpt-5', not {type(name).__name__}.")
    prefix, _, model = name.partition(":")
    if prefix not in VENDORS:
        raise ConfigError(
            f"The model {name!r} has no known vendor prefix. Write 'vendor:name', where vendor is one of "
            f"{', '.join(sorted(VENDORS))}. For another server, use Model('openai-chat:NAME', base_url=...)."
        )
    if not model.strip() and prefix != "local":
        raise ConfigError(f"{name!r} names a vendor but no model. Write '{prefix}:NAME'.")
    return prefix, model
