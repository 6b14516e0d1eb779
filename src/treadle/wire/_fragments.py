"""Putting streamed openai-chat calls together, from servers that leave out or reuse ids and indexes."""

import json
from typing import Any

from treadle.core._messages import Call
from treadle.wire._calls import read_call
from treadle.wire._json import Json

_ECHOED = ("extra_content", "provider_specific_fields", "thought_signature")


class Draft:
    """One call, as far as it has come."""

    def __init__(self, position: int) -> None:
        self.position = position
        self.index: int | None = None
        self.id: str | None = None
        self.name = ""
        self.pieces: list[Any] = []
        self.echo: Json = {}
        self.repeats: Draft | None = None  # the call whose heading this may merely repeat

    def add(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        if self.index is None:
            self.index = fragment.get("index")
        self.id = self.id or fragment.get("id")
        if (name := function.get("name")) and name != self.name:
            self.name += str(name)
        if (piece := function.get("arguments")) is not None and piece != "":
            self.pieces.append(piece)
        for key in _ECHOED:
            if fragment.get(key):
                self.echo[key] = fragment[key]

    def arguments(self) -> Any:
        if len(self.pieces) == 1:
            return self.pieces[0]
        return "".join(piece if isinstance(piece, str) else json.dumps(piece) for piece in self.pieces)

    def is_whole(self) -> bool:
        if not self.pieces or not isinstance(self.pieces[-1], str):
            return bool(self.pieces)
        if self.pieces[-1].rstrip()[-1:] not in ("}", "l", ""):  # the end of an object, or of null
            return False
        try:
            json.loads(self.arguments())
        except ValueError, RecursionError:
            return False
        return True

    def call(self) -> Call:
        return read_call(self.id, self.name, self.arguments())


class Assembler:
    """Gives each fragment to its call: by id and index, failing those by name, and then by order."""

    def __init__(self) -> None:
        self._drafts: list[Draft] = []
        self._latest: dict[tuple[str, Any], Draft] = {}

    def add_whole(self, call: Json) -> None:
        self._start().add({**call, "index": None})

    def add(self, fragments: list[Json]) -> None:
        """Take in the fragments of one chunk."""
        earlier = len(self._drafts)
        for fragment in fragments:
            self._place(fragment, earlier)

    def drafts(self) -> list[Draft]:
        """The calls in the model's order."""
        drafts = []
        for draft in self._drafts:
            if draft.repeats is None or draft.pieces:
                drafts.append(draft)
            else:
                draft.repeats.echo.update(draft.echo)
        if len({draft.index for draft in drafts} - {None}) == len(drafts):
            drafts.sort(key=lambda draft: draft.index or 0)
        return drafts

    def _place(self, fragment: Json, earlier: int) -> None:
        """`earlier` counts the calls that began before this fragment's chunk."""
        function = fragment.get("function") or {}
        index, call_id, name = fragment.get("index"), fragment.get("id"), function.get("name")
        piece = function.get("arguments")
        if not (call_id or name or piece or isinstance(piece, dict) or fragment.keys() & _ECHOED):
            return
        draft = self._candidate(index, call_id, name)
        if draft is None or _starts_another(draft, fragment, name, piece):
            draft = self._start()
        elif name and draft.name and not piece:
            if draft.is_whole():
                repeated, draft = draft, self._start()
                draft.repeats = repeated
            elif name == draft.name and not draft.pieces and draft.position >= earlier:
                # A heading may come again in a later chunk, but two in one chunk are two calls.
                draft = self._start()
        draft.add(fragment)
        for mark in (("index", index), ("id", call_id), ("both", (index, call_id)), ("name", name)):
            self._latest[mark] = draft

    def _start(self) -> Draft:
        self._drafts.append(Draft(len(self._drafts)))
        return self._drafts[-1]

    def _candidate(self, index: int | None, call_id: str | None, name: str | None) -> Draft | None:
        """The call that the fragment belongs to, unless it starts another."""
        latest = self._latest
        last = self._drafts[-1] if self._drafts else None
        if call_id:
            draft = latest.get(("both", (index, call_id))) or latest.get(("id", call_id))
            if draft is not None and (index is None or draft.index in (None, index)):
                return draft
        if index is None:
            return latest.get(("name", name), last) if name and not call_id else last
        if draft := latest.get(("index", index)):
            return draft
        if name or call_id:
            return None
        # The headings came without an index, so it can only count the calls.
        unmarked = self._drafts[index] if 0 <= index < len(self._drafts) else last
        return unmarked if unmarked is not None and unmarked.index is None else None


def _starts_another(draft: Draft, fragment: Json, name: str | None, piece: Any) -> bool:
    call_id, has_index = fragment.get("id"), fragment.get("index") is not None
    if call_id and draft.id and call_id != draft.id:
        # Some servers make up an id for every fragment.
        return bool(name) or not (has_index and piece) or draft.is_whole()
    if not name or not draft.name:
        return False
    if name != draft.name:
        name_goes_on = has_index and draft.id and not (draft.pieces or call_id or fragment.get("type"))
        return not name_goes_on
    if call_id and not draft.id and not has_index:
        return True
    opens = isinstance(piece, dict) or (isinstance(piece, str) and piece.lstrip().startswith("{"))
    if not call_id and not has_index and (not piece or (opens and not draft.pieces)):
        return True  # with no other mark, a name is what starts a call
    return opens and draft.is_whole()
