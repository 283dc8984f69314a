"""The reply to a conversation, read as reasoning, content and tool calls."""

from rayllm.api.errors import known_as
from rayllm.api.model import Target
from rayllm.api.reply import Reply
from rayllm.chat.conversation import Conversation
from rayllm.chat.parts import Part
from rayllm.chat.request import ChatRequest
from rayllm.engine.params import SamplingParams
from rayllm.engine.request import Delta
from rayllm.validation import require

MAX_MEDIA_BYTES = 256 << 20  # each sequence takes its own copy to the worker


class ChatReply(Reply):
    """Making one takes time, so it is done in a thread."""

    def __init__(
        self, target: Target, id_prefix: str, conversation: Conversation, params: SamplingParams, stream: bool
    ) -> None:
        request = ChatRequest(target.input_processor, conversation, params)
        with known_as(prompt="messages"):
            super().__init__(target, id_prefix, [request.prompt.token_ids], request.params, stream)
            target.input_processor.attach_images(self.requests[0], request.prompt.pictures)
        size = sum(len(item.data) for item in self.requests[0].media) * params.candidates
        require(
            size <= MAX_MEDIA_BYTES, "n", f"times the bytes of the images must be at most {MAX_MEDIA_BYTES >> 20} MiB"
        )
        self.readers = [request.reader() for _ in range(params.n)]

    def read(self, delta: Delta) -> list[Part]:
        return self.readers[delta.index].feed(delta.text, delta.finish_reason)

    def finish_reason(self, delta: Delta) -> str | None:
        """OpenAI's, once the delta has been read. A call that anything cut short gives `length`."""
        reader = self.readers[delta.index]
        if delta.finish_reason != "stop" or not reader.calls:
            return delta.finish_reason
        return "length" if reader.call_is_cut else "tool_calls"
