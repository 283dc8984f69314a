"""The reply to a conversation, read as reasoning, content and tool calls."""

from msgspec.structs import replace

from rayllm.api.errors import known_as
from rayllm.api.model import Target
from rayllm.api.reply import Reply
from rayllm.chat.calls import CallParser
from rayllm.chat.conversation import Conversation
from rayllm.chat.parts import Part
from rayllm.chat.reading import OPEN, Reader
from rayllm.chat.tools import forcing_grammar
from rayllm.engine.inputs.grammar import constraints_of
from rayllm.engine.params import SamplingParams
from rayllm.engine.request import Delta
from rayllm.validation import require


class ChatReply(Reply):
    """Making one takes time, so it is done in a thread."""

    def __init__(
        self, target: Target, id_prefix: str, conversation: Conversation, params: SamplingParams, stream: bool
    ) -> None:
        prompt, style = conversation.encode(target.input_processor)
        tokenizer = target.input_processor.need_tokenizer("messages")
        tools = conversation.offered
        forced = conversation.forced
        constrained = bool(constraints_of(params))
        if forced:
            require(not constrained, "tool_choice", "that forces a call cannot be combined with another constraint")
            several = conversation.parallel_calls and conversation.tool_choice == "required"
            params = replace(params, guided_grammar=forcing_grammar(forced, style, several, tokenizer))
        if tools:  # a tag may be a special token
            params = replace(params, skip_special_tokens=False)
        with known_as(prompt="messages", guided_grammar="tools" if forced else None):
            super().__init__(target, id_prefix, [prompt], params, stream)

        opened = tokenizer.decode(prompt[-8:]).rstrip().endswith(OPEN)
        reasons = False if constrained or forced else (True if opened else None)
        names = {tool.name for tool in tools}
        several = conversation.parallel_calls
        self.readers = [
            Reader(reasons, CallParser(style, names, several) if tools and not constrained else None)
            for _ in range(params.n)
        ]

    def read(self, delta: Delta) -> list[Part]:
        return self.readers[delta.index].feed(delta.text, last=delta.finish_reason is not None)

    def ended_with_calls(self, delta: Delta) -> bool:
        return delta.finish_reason == "stop" and self.readers[delta.index].has_called
