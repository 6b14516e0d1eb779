"""HTML in which text is escaped unless this module made it, so that no caller can forget to."""

from collections.abc import Iterable
from html import escape

from treadle.cli._terminal import safe


class Markup(str):
    """Text that is already HTML."""

    __slots__ = ()


type Content = str | Iterable[Content] | None

_VOID = ("img", "meta")


def tag(name: str, /, *content: Content, **attributes: str) -> Markup:
    """An element. `name` may carry classes, as in `span.bar.model`, and `_` in an attribute's is `-`."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    written = "".join(
        f' {key.replace("_", "-")}="{escape(safe(value))}"' for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>" if name in _VOID else f"<{name}{written}>{_html(content)}</{name}>")


def _html(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else escape(safe(content), quote=False)
    return "".join(map(_html, content or ()))
