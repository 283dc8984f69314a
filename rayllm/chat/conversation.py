"""The one request that every chat dialect is translated to."""

from dataclasses import dataclass, field
from typing import Any

from rayllm.chat.messages import as_plain_text, with_short_ids
from rayllm.chat.parts import Json
from rayllm.chat.tools import HERMES, MAX_TOOLS, MISTRAL, CallFormat, Tool, native_format
from rayllm.engine.inputs.processor import InputProcessor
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
