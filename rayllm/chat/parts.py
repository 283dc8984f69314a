"""What a reply to a conversation is made of."""

import re
from dataclasses import dataclass
from secrets import token_hex
from typing import Any

import msgspec

Json = dict[str, Any]

OWN_CALL_ID = re.compile("call_[0-9a-f]{24}")


@dataclass
class Content:
    text: str


@dataclass
class Reasoning:
    text: str


@dataclass
class Call:
    """A stretch of a tool call's arguments, or of a custom tool's input. The first has the id and the name."""

    text: str
    index: int
    id: str | None = None
    name: str | None = None
    custom: bool = False


Part = Content | Reasoning | Call


def new_call_id() -> str:
    return f"call_{token_hex(12)}"


def continues(earlier: Part, later: Part) -> bool:
    return type(earlier) is type(later) and not (isinstance(later, Call) and later.id)


def as_object(arguments: str) -> Json:
    """For the dialects that send a call's arguments as an object. It is empty if they were cut short."""
    try:
        return msgspec.json.decode(arguments, type=Json)
    except (ValueError, RecursionError):
        return {}


def as_message(parts: list[Part], stream: bool = False) -> Json:
    """OpenAI's message, or its delta. Clients look for the reasoning under either name."""
    content = thought = ""
    calls = []
    for part in parts:
        if isinstance(part, Call):
            calls.append({"index": part.index} | as_tool_call(part) if stream else as_tool_call(part))
        elif isinstance(part, Content):
            content += part.text
        else:
            thought += part.text
    message: Json = {"content": content or (None if calls or thought else "")}
    if thought:
        message["reasoning_content"] = message["reasoning"] = thought
    if calls:
        message["tool_calls"] = calls
    return message


def as_tool_call(call: Call) -> Json:
    kind, field = ("custom", "input") if call.custom else ("function", "arguments")
    if call.id is None:
        return {kind: {field: call.text}}
    return {"id": call.id, "type": kind, kind: {"name": call.name, field: call.text}}
