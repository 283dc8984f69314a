"""A conversation in OpenAI's chat shape, which the server and `LLM.chat` both take."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator

from rayllm.chat.conversation import Conversation
from rayllm.chat.history import replayed_call
from rayllm.chat.images import ImagePart, images_in, join_content, read_image_part
from rayllm.chat.parts import Json
from rayllm.chat.tools import Tool
from rayllm.errors import RequestError
from rayllm.validation import require

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # a million bad items make one error, not a million
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Fields(BaseModel):
    """Clients send fields of other servers, and null for what they leave unset. Both are ignored."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


def join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return join_content([*map(read_part, content)])


def read_part(part: Any) -> str | ImagePart:
    if image := read_image_part(part):
        return image
    if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
        raise ValueError('only parts of text and images are supported, such as {"type": "text", "text": "..."}')
    return part["text"]


def read_content(content: Any, validate: Callable[[Any], str]) -> str:
    """pydantic would turn a `Content` into a plain string."""
    joined = join_parts(content)
    return joined if images_in(joined) else validate(joined)


Text = Annotated[str, WrapValidator(read_content, str | list[Json])]


class Function(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False
    format: Json = Field(default_factory=dict)  # of a custom tool
    arguments: Any = None  # in a call that is replayed
    input: str = ""  # likewise, of a custom tool


class ToolEntry(Fields):
    """A tool, a call of one, or the choice of one. A tool of another type is one that its provider runs."""

    type: str = "function"
    function: Function | None = None
    custom: Function | None = None
    id: str = ""

    @model_validator(mode="after")
    def has_its_part(self) -> "ToolEntry":
        if self.type in ("function", "custom") and getattr(self, self.type) is None:
            raise ValueError(f"needs `{self.type}`, with a name")
        return self

    def tool(self) -> Tool | None:
        if self.custom:
            return Tool.for_free_text(self.custom.name, self.custom.description, self.custom.format)
        own = self.function
        return Tool(own.name, own.description, own.parameters, own.strict) if own else None

    def call(self) -> Json | None:
        if self.custom:
            return replayed_call(self.id, self.custom.name, {"input": self.custom.input})
        return replayed_call(self.id, self.function.name, self.function.arguments) if self.function else None


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[ToolEntry]


class ToolChoice(ToolEntry):
    allowed_tools: AllowedTools | None = None


class Message(Fields):
    role: str
    content: Text = ""
    tool_calls: Many[ToolEntry] = Field(default_factory=list)
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def gather_reasoning(cls, data: Any) -> Any:
        """It may also come as `reasoning`, as `thinking`, or in parts of the content."""
        if not isinstance(data, dict):
            return data
        thoughts = [data.get(key) for key in ("reasoning_content", "reasoning", "thinking")]
        if isinstance(parts := data.get("content"), list):
            blocks = [part for part in parts if isinstance(part, dict) and isinstance(part.get("thinking"), str)]
            thoughts.append("\n".join(block["thinking"] for block in blocks))
            data = data | {"content": [part for part in parts if not (isinstance(part, dict) and "thinking" in part)]}
        return data | {"reasoning_content": next((one for one in thoughts if one and isinstance(one, str)), None)}

    def for_template(self) -> Json:
        known = {
            "tool_calls": [*filter(None, map(ToolEntry.call, self.tool_calls))],
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content,
        }
        role = "system" if self.role == "developer" else self.role
        # A template asks whether a key is there, so `tool_calls: []` must not be.
        given = {key: value for key, value in known.items() if value}
        return {**(self.model_extra or {}), "role": role, "content": self.content, **given}


class Messages(Fields):
    """The fields that make a prompt."""

    messages: Many[Message] = Field(min_length=1)
    tools: Many[ToolEntry] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None

    def images(self) -> list[ImagePart]:
        return [image for message in self.messages for image in images_in(message.content)]

    def conversation(self, template_source: str | None = None) -> Conversation:
        choice, allowed, is_named = self.tool_choice, None, False
        if not isinstance(choice, str):
            is_named = choice.allowed_tools is None
            among = choice.allowed_tools or AllowedTools(mode="required", tools=[choice])
            choice, allowed = among.mode, [tool.name for entry in among.tools if (tool := entry.tool())]
        return Conversation(
            messages=[message.for_template() for message in self.messages],
            tools=[*filter(None, map(ToolEntry.tool, self.tools))],
            tool_choice=choice,
            allowed_tools=allowed,
            parallel_calls=self.parallel_tool_calls and not is_named,
            effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_variables=self.chat_template_kwargs or {},
            template_source=template_source,
            images=self.images(),
        )


def read_conversation(
    messages: Any, tools: Any = None, chat_template: str | None = None, **options: Any
) -> Conversation:
    """From Python, where a tool may also be a function with type hints and a docstring, or lack its wrapping."""
    unknown = options.keys() - Messages.model_fields.keys()
    require(not unknown, "chat", f"takes no {', '.join(sorted(unknown))}")
    try:
        fields = Messages.model_validate({"messages": messages, "tools": [*map(wrapped, tools or ())], **options})
    except ValidationError as error:
        problem = error.errors()[0]
        path = ".".join(map(str, problem["loc"]))
        raise RequestError(f"{path}: {problem['msg'].removeprefix('Value error, ')}", path) from None
    return fields.conversation(chat_template)


def wrapped(tool: Any) -> Any:
    if callable(tool):
        from transformers.utils import get_json_schema

        return get_json_schema(tool)
    return {"function": tool} if isinstance(tool, dict) and "name" in tool else tool
