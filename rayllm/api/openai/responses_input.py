"""The body of `/v1/responses`, and its translation to a conversation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rayllm.api.body import Format, SamplingBody
from rayllm.chat.conversation import Conversation
from rayllm.chat.history import paragraphs, replayed_call, system
from rayllm.chat.images import ImagePart, images_in
from rayllm.chat.messages import Effort, Fields, Many, Text
from rayllm.chat.parts import Json
from rayllm.chat.tools import Tool, describe_tools
from rayllm.validation import require

TOOL_SEARCH = "tool_search"
CALLS = ("function_call", "custom_tool_call", "tool_search_call")
RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")


def flat_name(namespace: str | None, name: str) -> str:
    """What the model calls a tool. Templates know no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class FlatTool(Fields):
    """A tool, or the choice of one."""

    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False
    format: Json = Field(default_factory=dict)  # of a custom tool
    defer_loading: bool = False
    execution: str = "server"  # of a tool search
    namespace: str | None = None  # that it belongs to
    mode: Literal["auto", "required"] = "auto"  # of allowed tools
    tools: "Many[FlatTool]" = Field(default_factory=list)  # of a namespace, or allowed tools

    def flattened(self) -> Iterator[tuple[Tool, Json]]:
        """Each tool that the client runs, with the fields of a call of it. Hosted tools are left out."""
        if self.type == "namespace":
            for number, member in enumerate(self.tools):  # the first also says what the namespace is for
                about = paragraphs("" if number else self.description, member.description)
                yield from member.model_copy(update={"namespace": self.name, "description": about}).flattened()
        elif self.type == TOOL_SEARCH and self.execution == "client":
            yield (
                Tool(TOOL_SEARCH, self.description, self.parameters),
                {"type": "tool_search_call", "execution": "client"},
            )
        elif self.type in ("function", "custom"):
            require(self.name, "tools", "need a name each")
            prefix = self.namespace
            name, fields = flat_name(prefix, self.name), {"name": self.name} | ({"namespace": prefix} if prefix else {})
            if self.type == "custom":
                tool, kind = Tool.for_free_text(name, self.description, self.format), "custom_tool_call"
            else:
                tool, kind = Tool(name, self.description, self.parameters, self.strict), "function_call"
            yield replace(tool, deferred=self.defer_loading), {"type": kind, **fields}


def flattened(tools: list[FlatTool]) -> list[tuple[Tool, Json]]:
    return [pair for tool in tools for pair in tool.flattened()]


class Item(Fields):
    type: str = "message"
    id: str = ""
    role: str = ""
    status: str = "completed"
    content: Text = ""
    summary: Text = ""
    call_id: str = ""
    namespace: str | None = None
    name: str = TOOL_SEARCH
    arguments: Any = None
    input: str = ""
    output: Text = ""
    tools: Many[FlatTool] = Field(default_factory=list)  # that a search has found, or the client adds

    @property
    def is_reference(self) -> bool:
        """Its type may be left out."""
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def described_tools(self) -> str:
        return describe_tools([tool for tool, _ in flattened(self.tools)]) if self.tools else ""


class TextOptions(Fields):
    format: Format = Format()


class ReasoningOptions(Fields):
    effort: Effort | None = None


def as_items(value: Any) -> Any:
    return [{"content": value}] if isinstance(value, str) else value


class ResponsesBody(SamplingBody):
    input: Annotated[Many[Item], BeforeValidator(as_items, str | list[Item])]
    instructions: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=0)
    text: TextOptions = TextOptions()
    tools: Many[FlatTool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | FlatTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: int | None = None
    chat_template_kwargs: Json | None = None

    @cached_property
    def known_tools(self) -> dict[str, tuple[Tool, Json]]:
        """A deferred tool waits for the client's search. If the client has none, it is listed like the others."""
        listed = flattened(self.tools)
        searches = any(fields["type"] == "tool_search_call" for _, fields in listed)
        loaded = flattened([tool for item in self.input for tool in item.tools])
        tools = {tool.name: (replace(tool, deferred=True), fields) for tool, fields in loaded}
        return tools | {
            tool.name: (replace(tool, deferred=False), fields)
            for tool, fields in listed
            if not (tool.deferred and searches)
        }

    def images(self) -> list[ImagePart]:
        return [image for item in self.input for text in (item.content, item.output) for image in images_in(text)]

    def conversation(self) -> Conversation:
        choice, allowed, is_named = self.tool_choice, None, False
        if not isinstance(choice, str):
            is_named = choice.type != "allowed_tools"
            allowed = self.names_of([choice] if is_named else choice.tools)
            choice = "required" if is_named else choice.mode
        last = self.input[-1] if self.input else Item()
        return Conversation(
            messages=self.messages(),
            tools=[tool for tool, _ in self.known_tools.values()],
            tool_choice=choice,
            allowed_tools=allowed,
            parallel_calls=self.parallel_tool_calls and not is_named,
            effort=self.reasoning.effort,
            continue_final_message=last.status != "completed"
            and (last.type == "reasoning" or last.role == "assistant"),
            template_variables=self.chat_template_kwargs or {},
            images=self.images(),
        )

    def names_of(self, choices: list[FlatTool]) -> list[str]:
        namespaces = {choice.name for choice in choices if choice.type == "namespace"}
        within = [name for name, (_, fields) in self.known_tools.items() if fields.get("namespace") in namespaces]
        return within + [tool.name for tool, _ in flattened(choices)]

    def messages(self) -> list[Json]:
        """An assistant's turn comes as several items: its reasoning, its text and its calls."""
        messages = [system(self.instructions)] if self.instructions else []
        for item in self.input:
            if item.type in CALLS or item.type == "reasoning" or (item.type, item.role) == ("message", "assistant"):
                if item.type not in CALLS and not (item.content or item.summary):
                    continue
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                extend_turn(messages[-1], item)
            elif item.type in RESULTS:
                content = item.output or item.described_tools()
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            elif item.type == "additional_tools":
                messages.append(system(item.described_tools()))
            elif item.type == "message" and item.model_fields_set & {"role", "content"}:
                role = {"developer": "system", "": "user"}.get(item.role, item.role)
                messages.append({"role": role, "content": item.content})
            else:  # there is nothing to show of what a hosted tool did
                known = item.type == "message" or item.type.endswith(("_call", "_list_tools"))
                require(known, "input", f"cannot hold an item of the type {item.type!r:.100}")
        return messages


def extend_turn(turn: Json, item: Item) -> None:
    if item.type == "reasoning":
        turn["reasoning_content"] = paragraphs(turn.get("reasoning_content"), item.content or item.summary)
    elif item.type == "message":
        turn["content"] = paragraphs(turn["content"], item.content)
    else:
        arguments = {"input": item.input} if item.type == "custom_tool_call" else item.arguments
        call = replayed_call(item.call_id, flat_name(item.namespace, item.name), arguments)
        turn.setdefault("tool_calls", []).append(call)
