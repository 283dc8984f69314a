"""How each kind of model writes a tool call, and the grammar that forces one."""

import json
from dataclasses import dataclass, field

from rayllm.chat.parts import Json
from rayllm.engine.inputs.schema import enforceable_schema
from rayllm.engine.inputs.tokenizer import Tokenizer

MAX_TOOLS = 256
MOST_FORCED_CALLS = 8  # or a small model may call until its context is full


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)

    def for_template(self) -> Json:
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": parameters},
        }


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with a name and arguments. The texts around it are cut at their tags."""

    tag: str  # announces calls
    before: tuple[str, ...]
    between: tuple[str, ...]
    after: tuple[str, ...]
    arguments_key: str = "arguments"
    untagged: bool = False  # a reply may also just begin with a call


HERMES = CallFormat(
    "<tool_call>",
    ("<tool_call>", "\n"),
    ("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    ("\n", "</tool_call>"),
)
MISTRAL = CallFormat("[TOOL_CALLS]", ("[TOOL_CALLS]", "["), (", ",), ("]",))
LLAMA = CallFormat("<|python_tag|>", (), ("; ",), (), "parameters", untagged=True)


def native_format(template: str) -> CallFormat | None:
    """None where the template has no place for tools, or asks for calls that we cannot read."""
    if "tools" not in template or "<function=" in template or "[ARGS]" in template:
        return None
    marks = {"<tool_call>": HERMES, "[TOOL_CALLS]": MISTRAL, "<|start_header_id|>": LLAMA}
    return next((style for mark, style in marks.items() if mark in template), None)


def forcing_grammar(tools: list[Tool], style: CallFormat, several: bool, tokenizer: Tokenizer) -> str:
    """In Lark. It allows nothing but calls, whose arguments obey their tools' schemas."""
    added = {token.content: number for number, token in tokenizer.backend.get_added_tokens_decoder().items()}

    def spelt(texts: tuple[str, ...]) -> str:
        return " ".join(f"<[{added[text]}]>" if text in added and text.strip() else json.dumps(text) for text in texts)

    more = f"({spelt(style.between)} call){{0,{MOST_FORCED_CALLS - 1}}}" if several else ""
    rules = [f"start: {spelt(style.before)} call {more} {spelt(style.after)}"]
    calls = []
    for number, tool in enumerate(tools):
        head = f'{{"name": {json.dumps(tool.name)}, "{style.arguments_key}": '
        calls.append(f'{json.dumps(head)} arguments{number} "}}"')
        # JSON Schema allows any further property by default, which no tool wants.
        closed = {} if tool.parameters.keys() & {"$ref", "anyOf", "oneOf", "allOf"} else {"additionalProperties": False}
        schema = {
            "type": "object",
            **(closed if "properties" in tool.parameters or not tool.parameters else {}),
            **tool.parameters,
        }
        rules.append(f"arguments{number}: %json {json.dumps(enforceable_schema(schema, 'tools'))}")
    return "\n".join([*rules, f"call: {' | '.join(calls)}"])
