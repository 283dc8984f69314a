"""The body of `/v1/messages`, and its translation to a conversation."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rayllm.api.body import Format, SamplingBody
from rayllm.chat.conversation import Conversation
from rayllm.chat.history import paragraphs, replayed_call, system
from rayllm.chat.images import ImagePart, join_content
from rayllm.chat.messages import Effort, Fields, Many
from rayllm.chat.parts import Json
from rayllm.chat.tools import Tool, describe_tools

TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
BLOCK_TYPES = {
    *("text", "image", "thinking", "redacted_thinking"),
    *("tool_use", "tool_result", "tool_reference", "tool_addition", "tool_removal"),
}
BILLING_HEADER = "x-anthropic-billing-header:"


class AnthropicTool(Fields):
    """Without a schema, it is a tool that Anthropic runs or defines, or a reference to another."""

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="after")
    def is_whole(self) -> "AnthropicTool":
        if self.type == "custom" and not (self.name and self.input_schema is not None):
            raise ValueError("needs a name and an input_schema")
        return self

    def tool(self, deferred: bool) -> Tool:
        return Tool(self.name, self.description, self.input_schema or {}, self.strict, deferred)


def as_blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Block(Fields):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: "Blocks" = Field(default_factory=list)
    tool_name: str = ""  # of a reference
    tool: AnthropicTool | None = None  # of an addition
    source: Any = None  # of an image

    @cached_property
    def image(self) -> ImagePart:
        source = self.source if isinstance(self.source, dict) else {}
        return ImagePart(source.get("url") or (f"data:;base64,{source['data']}" if "data" in source else None))

    def images(self) -> list[ImagePart]:
        return [self.image] if self.type == "image" else [image for block in self.content for image in block.images()]

    @model_validator(mode="before")
    @classmethod
    def drop_hosted_result(cls, data: Any) -> Any:
        """Each hosted tool's has a shape of its own, and none is shown to the model."""
        is_hosted = isinstance(data, dict) and str(data.get("type")).endswith("_tool_result")
        return data | {"content": []} if is_hosted else data

    @field_validator("type")
    @classmethod
    def is_text(cls, kind: str) -> str:
        if kind not in BLOCK_TYPES and not kind.endswith(("_tool_use", "_tool_result", "search_result")):
            raise ValueError(f"only text, images, thinking and tools are supported, not {kind!r:.100}")
        return kind


Blocks = Annotated[Many[Block], BeforeValidator(as_blocks, str | list[Block])]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class ToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: str = ""
    budget_tokens: int | None = None


class OutputConfig(Fields):
    format: Format = Format()
    effort: Effort | None = None


class History:
    """Translates turns. A deferred tool is described where a turn refers to it, and can be called from then on."""

    def __init__(self, tools: list[AnthropicTool]) -> None:
        # We cannot run Anthropic's own search for deferred tools, so with that they are all listed.
        lists_all = any(tool.type.startswith("tool_search_tool") for tool in tools)
        self.defined = {tool.name: tool for tool in tools if tool.input_schema is not None}
        self.tools = {name: one.tool(False) for name, one in self.defined.items() if lists_all or not one.defer_loading}

    def messages(self, turn: Turn) -> list[Json]:
        results = [
            {"role": "tool", "tool_call_id": block.tool_use_id, "content": self.text(block.content)}
            for block in turn.content
            if block.type == "tool_result"
        ]
        own: Json = {"role": turn.role, "content": self.text(turn.content)}
        if calls := [replayed_call(b.id, b.name, b.input) for b in turn.content if b.type == "tool_use"]:
            own["tool_calls"] = calls
        if thought := paragraphs(*(block.thinking for block in turn.content)):
            own["reasoning_content"] = thought
        return [*results, own] if calls or own["content"] or not (results or turn.role == "system") else results

    def text(self, blocks: list[Block]) -> str:
        texts: list[str | ImagePart] = []
        for block in blocks:
            if block.type == "text":
                texts.append(block.text)
            elif block.type == "image":
                texts.append(block.image)
            elif block.type == "search_result":
                texts.append(self.text(block.content))
            elif block.type in ("tool_reference", "tool_addition"):
                texts.append(self.load(block.tool or AnthropicTool(type="tool_reference", name=block.tool_name)))
        return join_content(texts)

    def load(self, reference: AnthropicTool) -> str:
        definition = reference if reference.input_schema is not None else self.defined.get(reference.name)
        if definition is None:
            return f"The function {reference.name} is not available."
        return describe_tools([self.tools.setdefault(definition.name, definition.tool(deferred=True))])


class CountBody(Fields):
    model: str | None = None
    messages: Many[Turn] = Field(min_length=1)
    system: Blocks = Field(default_factory=list)
    tools: Many[AnthropicTool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json | None = None

    def images(self) -> list[ImagePart]:
        blocks = [*self.system, *(block for turn in self.messages for block in turn.content)]
        return [image for block in blocks for image in block.images()]

    def conversation(self) -> Conversation:
        history, choice = History(self.tools), self.tool_choice
        # Claude Code's first block changes with each request, and would spoil the prefix cache.
        instructions = history.text([block for block in self.system if not block.text.startswith(BILLING_HEADER)])
        messages = [system(instructions)] if instructions else []
        messages += [message for turn in self.messages for message in history.messages(turn)]
        last = messages[-1] if messages else {}
        return Conversation(
            messages=messages,
            tools=[*history.tools.values()],
            tool_choice=TOOL_CHOICES[choice.type],
            allowed_tools=[choice.name] if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            thinking=self.thinking.type != "disabled" if self.thinking.type else None,
            effort=self.output_config.effort,
            continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last,
            template_variables=self.chat_template_kwargs or {},
            images=self.images(),
        )


class MessagesBody(CountBody, SamplingBody):
    max_tokens: int | None = None
    stop_sequences: Many[str] | None = None
    output_format: Format | None = None  # the earlier place of `output_config.format`
