"""Server-sent events, read the same however the bytes are divided."""

from treadle.wire._json import encode


class EventParser:
    """Turns a stream into the data of its events. An event named `error` becomes `{"error": DATA}`."""

    __slots__ = ("_after_cr", "_data", "_is_error", "_unfinished", "stray")

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []
        self._after_cr = False
        self._data: list[bytes] = []
        self._is_error = False
        self.stray = bytearray()  # lines that are no field: Gemini reports some errors as bare JSON

    def feed(self, chunk: bytes) -> list[bytes]:
        # Within a burst, most servers' events are one line each, and so need no reading line by line.
        first, *middle = chunk.split(b"\n\ndata:")
        if len(middle) > 1 and b"\r" not in chunk and b"\n" not in b"".join(middle[:-1]):
            last = middle.pop()
            return self._read(first + b"\n\n") + middle + self._read(b"data:" + last)
        return self._read(chunk)

    def _read(self, chunk: bytes) -> list[bytes]:
        events = []
        data = self._data
        for line in self._lines(chunk):
            if not line:
                if self._is_error:
                    self._is_error = False
                    events.append(encode({"error": b"\n".join(data).decode(errors="replace") or "error"}))
                elif data:
                    events.append(b"\n".join(data))
                data.clear()
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                data.append(value)  # the optional space stays: it means nothing to JSON
            elif field == b"event":
                self._is_error = value.strip() == b"error"
            elif field not in (b"", b"id", b"retry"):
                self.stray += line
        return events

    def close(self) -> list[bytes]:
        """The last event, from a server that left out the blank line after it."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def _lines(self, chunk: bytes) -> list[bytes]:
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        last = chunk[-1:]
        self._after_cr = last == b"\r"
        lines = chunk.splitlines()  # on bytes, this knows CR, LF and CRLF alone, as the standard does
        rest = b"" if last in b"\r\n" else lines.pop()
        if lines and self._unfinished:
            lines[0] = b"".join((*self._unfinished, lines[0]))
            self._unfinished.clear()
        if rest:
            self._unfinished.append(rest)
        return lines
