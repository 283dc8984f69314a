"""Ways to reshape a conversation, for a template that would refuse it or lose part of it."""

import hashlib
import json
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import groupby, zip_longest

from rayllm.chat.format import CallFormat, to_json
from rayllm.chat.parts import Json

Messages = list[Json]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan")  # some template reads each
ACKNOWLEDGEMENT = "OK."


def replayed_call(call_id: str, name: str, arguments: object) -> Json:
    """Templates want the arguments as an object. Clients send text, and for none, anything."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    function = {"name": name, "arguments": arguments if isinstance(arguments, dict) else {}}
    return {"id": call_id, "type": "function", "function": function}


def message_of(role: str, content: str) -> Json:
    return {"role": role, "content": content}


user, system = partial(message_of, "user"), partial(message_of, "system")


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def calls_of(message: Json) -> list[Json]:
    return message.get("tool_calls", [])


def in_tool_loop(message: Json) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def without(message: Json, *keys: str) -> Json:
    return {key: value for key, value in message.items() if key not in keys}


def with_reasoning_keys(message: Json) -> Json:
    return (
        message | dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
        if "reasoning_content" in message
        else message
    )


def change_calls(messages: Messages, change: Callable[[Json], Json]) -> Messages:
    return [m | {"tool_calls": [*map(change, calls_of(m))]} if calls_of(m) else m for m in messages]


def change_ids(messages: Messages, new_id: Callable[[Json, int], str]) -> Messages:
    """`new_id` takes a call and how many came before it."""
    changed, ids, count = [], {}, 0
    for message in messages:
        if calls := calls_of(message):
            calls = [call | {"id": new_id(call, number)} for number, call in enumerate(calls, count)]
            ids = {old["id"]: new["id"] for old, new in zip(calls_of(message), calls, strict=True)}
            message, count = message | {"tool_calls": calls}, count + len(calls)
        elif message["role"] == "tool" and ids:
            message = message | {"tool_call_id": ids.get(message.get("tool_call_id"), [*ids.values()][-1])}
        changed.append(message)
    return changed


def arguments_as_text(messages: Messages) -> Messages:
    def as_text(call: Json) -> Json:
        return call | {"function": call["function"] | {"arguments": to_json(call["function"]["arguments"])}}

    return change_calls(messages, as_text)


def short_ids(messages: Messages) -> Messages:
    """Mistral's templates take only nine letters and digits."""

    def short(call: Json, number: int) -> str:
        fits = len(call["id"]) == 9 and call["id"].isalnum()
        return call["id"] if fits else hashlib.sha256(call["id"].encode()).hexdigest()[:9]

    return change_ids(messages, short)


def named_ids(messages: Messages) -> Messages:
    """Kimi's templates write a call's id in place of its name."""
    return change_ids(messages, lambda call, number: f"functions.{call['function']['name']}:{number}")


def named_results(messages: Messages) -> Messages:
    names = {call["id"]: call["function"]["name"] for message in messages for call in calls_of(message)}
    return [{"name": names.get(m.get("tool_call_id"), "")} | m if m["role"] == "tool" else m for m in messages]


def merged_turns(messages: Messages) -> Messages:
    """For templates in which the user and the assistant must take turns."""
    merged: Messages = []
    for role, run in groupby(messages, lambda message: message["role"]):
        turns = [*run]
        if role in ("user", "assistant") and not any(map(calls_of, turns[:-1])):
            fields = {key: value for turn in turns for key, value in turn.items()}
            turns = [fields | {"content": paragraphs(*(turn["content"] for turn in turns))}]
        merged += turns
    return merged


def user_first(messages: Messages) -> Messages:
    first = next((n for n, message in enumerate(messages) if message["role"] != "system"), len(messages))
    has_user = first < len(messages) and messages[first]["role"] == "user"
    return messages if has_user else [*messages[:first], user(""), *messages[first:]]


def as_response(result: Json) -> str:
    return f"<tool_response>\n{result['content']}\n</tool_response>"


def results_as_user_text(messages: Messages) -> Messages:
    changed = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        turns = [*run]
        changed += [user("\n".join(map(as_response, turns)))] if is_result else turns
    return changed


def calls_as_text(format: CallFormat, messages: Messages) -> Messages:
    def as_text(message: Json) -> Json:
        calls = format.spell([call["function"] for call in calls_of(message)])
        return without(message, "tool_calls") | {"content": "\n".join(filter(None, [message["content"], calls]))}

    return [as_text(message) if calls_of(message) else message for message in messages]


def one_call_a_turn(messages: Messages) -> Messages:
    """Each call is followed by its own result."""
    changed: Messages = []
    rest = deque(messages)
    while rest:
        turn = rest.popleft()
        if len(calls := calls_of(turn)) < 2:
            changed.append(turn)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        order = {call["id"]: number for number, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(order)))
        turns = [
            (message_of("assistant", "") if number else turn) | {"tool_calls": [call]}
            for number, call in enumerate(calls)
        ]
        changed += [message for pair in zip_longest(turns, results) for message in pair if message]
    return changed


def acknowledged_results(messages: Messages) -> Messages:
    """For templates in which the user cannot speak after a tool."""
    changed: Messages = []
    for message in messages:
        if message["role"] == "user" and changed and in_tool_loop(changed[-1]):
            changed.append(message_of("assistant", ACKNOWLEDGEMENT))
        changed.append(message)
    return changed


def content_into_thought(messages: Messages) -> Messages:
    """gpt-oss's template takes only one of them beside a call."""
    return [
        m | {"content": "", "reasoning_content": paragraphs(m["reasoning_content"], m["content"])}
        if calls_of(m) and "reasoning_content" in m
        else m
        for m in messages
    ]


def thought_as_block(messages: Messages) -> Messages:
    def as_blocks(message: Json) -> Json:
        thought: Json = {"type": "thinking", "thinking": message["reasoning_content"]}
        return message | {"content": [thought, {"type": "text", "text": message["content"]}]}

    return [as_blocks(message) if "reasoning_content" in message else message for message in messages]


def empty_thoughts(messages: Messages) -> Messages:
    return [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in messages]


def content_as_parts(messages: Messages) -> Messages:
    return [
        m | {"content": [{"type": "text", "text": m["content"]}]} if isinstance(m["content"], str) else m
        for m in messages
    ]


def system_as_user_text(messages: Messages) -> Messages:
    """Only the first message can still be a system message here."""
    first, *rest = messages
    if first["role"] != "system":
        return messages
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": paragraphs(first["content"], rest[0]["content"])}, *rest[1:]]
    return [user(first["content"]), *rest]


def one_system_message(messages: Messages) -> Messages:
    """Those at the start become one. A later one becomes user text where it stands, which keeps the cached prefix."""
    count = next((n for n, message in enumerate(messages) if message["role"] != "system"), len(messages))
    leading = [messages[0] | {"content": paragraphs(*(m["content"] for m in messages[:count]))}] if count else []
    return leading + [user(m["content"]) if m["role"] == "system" else m for m in messages[count:]]


def orphans_as_user_text(messages: Messages) -> Messages:
    """A client that trims its history may keep a result and drop its call."""
    changed: Messages = []
    for message in messages:
        answers = changed and in_tool_loop(changed[-1])
        changed.append(user(as_response(message)) if message["role"] == "tool" and not answers else message)
    return changed
