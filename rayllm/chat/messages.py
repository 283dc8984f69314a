"""Fits a conversation's tools, calls and results to a chat template."""

import hashlib
import json

from rayllm.chat.parts import Json
from rayllm.chat.tools import Tool

GENERIC_PROMPT = """You can call these functions:
{tools}
To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


def replayed_call(call_id: str, name: str, arguments: object) -> Json:
    """Templates want the arguments as an object. Clients send text, and for none, anything."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    function = {"name": name, "arguments": arguments if isinstance(arguments, dict) else {}}
    return {"id": call_id, "type": "function", "function": function}


def with_short_ids(message: Json) -> Json:
    """Mistral's templates refuse any id but one of nine letters and digits."""

    def short(call_id: object) -> str:
        return hashlib.sha256(str(call_id).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message


def as_plain_text(messages: list[Json], tools: list[Tool], has_system_role: bool) -> list[Json]:
    """For a template with no place for tools: they are described in the first message, and used in words."""
    plain: list[Json] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = [plain.pop()["content"]] if before.get("role") == "tool" else []
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            plain.append({"role": "user", "content": "\n".join([*earlier, result])})
        elif "tool_calls" in message:
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
            parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            plain.append({"role": message["role"], "content": "\n".join(filter(None, parts))})
        else:
            plain.append(message)
    if not tools or not plain:
        return plain
    listed = "\n".join(json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools)
    prompt, (first, *rest) = GENERIC_PROMPT.format(tools=listed), plain
    if first["role"] != "system" and has_system_role:
        return [{"role": "system", "content": prompt}, *plain]
    return [first | {"content": f"{prompt}\n\n{first['content']}"}, *rest]
