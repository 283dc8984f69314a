"""The one request that every chat dialect is translated to."""

from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from rayllm.api.body import Json
from rayllm.api.chat.calls import CallParser
from rayllm.api.chat.messages import as_plain_text, with_short_ids
from rayllm.api.chat.parts import Part
from rayllm.api.chat.reading import OPEN, Reader
from rayllm.api.chat.tools import HERMES, MAX_TOOLS, MISTRAL, CallFormat, Tool, forcing_grammar, native_format
from rayllm.api.errors import known_as
from rayllm.api.model import Target
from rayllm.api.reply import Reply
from rayllm.engine.inputs.grammar import constraints_of
from rayllm.engine.inputs.processor import InputProcessor
from rayllm.engine.params import SamplingParams
from rayllm.engine.request import Delta
from rayllm.validation import require

MAX_MESSAGES = 10_000


@dataclass
class Conversation:
    messages: list[Json]  # as chat templates take them
    tools: list[Tool] = field(default_factory=list)
    tool_choice: str = "auto"  # or "none", "required", or "named" for `tool_name`
    tool_name: str | None = None
    parallel_calls: bool = True
    template_options: dict[str, Any] = field(default_factory=dict)

    @property
    def offered(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def forced(self) -> list[Tool]:
        """The tools of which one must be called."""
        if self.tool_choice not in ("required", "named"):
            return []
        tools = [tool for tool in self.tools if self.tool_choice == "required" or tool.name == self.tool_name]
        require(tools, "tool_choice", "calls for a tool that is not among the tools")
        return tools

    def encode(self, input_processor: InputProcessor) -> tuple[list[int], CallFormat]:
        require(len(self.messages) <= MAX_MESSAGES, "messages", f"must be at most {MAX_MESSAGES}")
        require(len(self.tools) <= MAX_TOOLS, "tools", f"must be at most {MAX_TOOLS}")
        tools = [tool.for_template() for tool in self.offered] or None
        template = input_processor.chat_template(tools) or ""
        if style := native_format(template):
            messages = [*map(with_short_ids, self.messages)] if style is MISTRAL else self.messages
            return input_processor.encode_chat(messages, tools=tools, **self.template_options), style
        has_system_role = "System role not supported" not in template
        messages = as_plain_text(self.messages, self.offered, has_system_role)
        return input_processor.encode_chat(messages, **self.template_options), HERMES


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
