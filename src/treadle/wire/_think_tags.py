"""Reasoning that opens a reply's text in `<think>` tags, from a server that doesn't split it out itself."""

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Divides a reply's text, however it is cut into pieces. A tag further on is just text."""

    def __init__(self) -> None:
        self.answer_began = False  # from then on, there is nothing left to divide
        self.taken: list[str] = []  # the reasoning as it came, tags and all
        self._awaited = _OPEN
        self._held = ""  # may be the start of the awaited tag

    def divide(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer in the next piece."""
        text, self._held = self._held + text, ""
        thought = indent = ""
        if self._awaited == _OPEN:
            rest = text.lstrip()
            indent = text[: len(text) - len(rest)]
            if not rest.startswith(_OPEN):
                self.answer_began = not _OPEN.startswith(rest)
                self._held = "" if self.answer_began else rest
                return "", text.removesuffix(self._held)
            self.taken.append(_OPEN)
            self._awaited, text = _CLOSE, rest.removeprefix(_OPEN)
        if self._awaited == _CLOSE:
            thought, tag, text = text.partition(_CLOSE)
            if tag:
                self._awaited = ""
            elif _CLOSE.startswith(end := thought[thought.rfind("<") :]):
                thought, self._held = thought.removesuffix(end), end
            self.taken.append(thought + tag)
        answer = text.lstrip()
        self.taken.append(text.removesuffix(answer))
        self.answer_began = bool(answer)
        return thought, indent + answer

    def close(self) -> str:
        """The answer that was held back, where it only began like a tag."""
        held, self._held = self._held, ""
        return held if self._awaited == _OPEN else ""
