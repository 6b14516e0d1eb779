"""A run's messages: those that the model is sent, and those that a summary stands for."""

from collections.abc import Iterable, Mapping

from msgspec import Struct, structs

from treadle.core._messages import Message, Results, ToolResult, User


class Conversation(Struct):
    """`context` is what is sent. After a summary it opens with `pinned` prompts from the `archive`."""

    context: list[Message] = []
    archive: list[Message] = []
    pinned: int = 0

    @classmethod
    def of(cls, messages: Iterable[Message]) -> Conversation:
        conversation = cls()
        for message in messages:
            if isinstance(message, User) and message.kind == "summary":
                conversation.summarise(message, len(conversation.context))
            else:
                conversation.context.append(message)
        return conversation

    def whole(self) -> list[Message]:
        return [*self.archive, *self.context[self.pinned :]]

    def summarise(self, summary: User, covers: int) -> None:
        """Put `summary` in place of the first `covers` messages, but keep the first and last prompts."""
        prompts = [m for m in self.context[:covers] if isinstance(m, User) and m.kind == "prompt"]
        kept = [*prompts[:1], *prompts[1:][-1:]]
        self.archive += self.context[self.pinned : covers]
        self.context[:covers] = [*kept, summary]
        self.pinned = len(kept)

    def shrink(self, texts: Mapping[str, str]) -> None:
        """Replace the results of these calls, by id, keeping their whole text."""

        def shrunk(result: ToolResult) -> ToolResult:
            if result.call_id not in texts:
                return result
            return structs.replace(
                result, text=texts[result.call_id], full=result.full or result.text, images=()
            )

        for place, message in enumerate(self.context):
            if isinstance(message, Results) and any(result.call_id in texts for result in message.results):
                self.context[place] = Results(tuple(map(shrunk, message.results)))
