"""Finds out which reshapings of a history a template needs.

Each comes with a small conversation that shows the need for it. A template gets only those that make it keep more of
that conversation, so a history that it takes as it is reaches it unchanged.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rayllm.chat import history
from rayllm.chat.history import Messages, calls_of, replayed_call, system
from rayllm.chat.parts import OWN_CALL_ID, Json
from rayllm.chat.probe import ANSWER, IDS, THOUGHT, Render, assistant, user

MARK = re.compile(r"Z(?:system|question|later|answer|thought|result|value|named)\w*")
PRINTED_BLOCK = re.compile("['\"]thinking['\"]:")  # by a template that takes any content as text
IN_ORDER = re.compile(r"Z(?:question|later)\w*")


@dataclass(frozen=True)
class Repair:
    apply: Callable[[Messages], Messages]
    sample: Messages
    # The template takes a plain tool loop without complaint, so the prompt must stay what transformers makes of it.
    # But a call that was read here from the model's own text is put back as the model needs it.
    own_calls_only: bool = False


def result(number: int = 0, call_id: str | None = None) -> Json:
    return {"role": "tool", "tool_call_id": call_id or IDS[number], "content": f"Zresult{number}"}


def calling(call_id: str, name: str) -> Json:
    return assistant() | {"tool_calls": [replayed_call(call_id, name, A)]}


A, B = {"zkeya": "Zvaluea"}, {"zkeya": "Zvalueb"}
LONG_ID = "call_of_another_length"
TOOL_LOOP = [user(), assistant("", A), result()]

# Those that come first in a list are applied last.
FOR_CALLS = [
    Repair(history.content_as_parts, [user(), assistant(ANSWER), user("Zlater")]),
    Repair(history.empty_thoughts, [user(), assistant(ANSWER), user("Zlater")]),
    Repair(history.arguments_as_text, TOOL_LOOP),
    Repair(history.short_ids, [user(), calling(LONG_ID, "zfirst"), result(call_id=LONG_ID)]),
    Repair(history.named_ids, [user(), calling(IDS[0], "Znamed"), result()], own_calls_only=True),
    Repair(history.named_results, TOOL_LOOP),
    Repair(history.thought_as_block, [user(), assistant("", A, reasoning_content=THOUGHT), result()], True),
    Repair(history.merged_turns, [user(), user("Zlater")]),
    Repair(history.user_first, [assistant(ANSWER), user()]),
]
FOR_TURNS = [
    Repair(history.acknowledged_results, [*TOOL_LOOP, user("Zlater")]),
    Repair(history.one_call_a_turn, [user(), assistant("", A, B), result(0), result(1)]),
    Repair(history.content_into_thought, [user(), assistant("Both", A, reasoning_content=THOUGHT), result()]),
    Repair(history.system_as_user_text, [system("Zsystem"), user()]),
    Repair(history.system_as_user_text, [system("Zsystem"), *TOOL_LOOP], own_calls_only=True),
    Repair(
        history.one_system_message,
        [system("Zsystem0"), system("Zsystem1"), user(), assistant(ANSWER), system("Zlater0"), user("Zlater1")],
    ),
    Repair(history.orphans_as_user_text, [user(), assistant(ANSWER), result()]),
]


class Repairs:
    def __init__(self, render: Render) -> None:
        self.render = render
        self.chosen: list[Repair] = []

    def apply(self, messages: Messages, own_calls: bool | None = None) -> Messages:
        if own_calls is None:
            own_calls = any(OWN_CALL_ID.fullmatch(call["id"]) for message in messages for call in calls_of(message))
        for repair in reversed(self.chosen):
            if own_calls or not repair.own_calls_only:
                messages = repair.apply(messages)
        return messages

    def choose(self, repairs: Iterable[Repair]) -> None:
        for repair in repairs:
            if self.kept(repair.apply(repair.sample), repair.sample) > self.kept(repair.sample, repair.sample):
                self.chosen.append(repair)

    def kept(self, messages: Messages, sample: Messages) -> tuple[bool, int, bool]:
        """Whether the template takes the messages, how many of the sample's marks it keeps, and if in their order."""
        prompt, given = self.render(self.apply(messages, own_calls=True), True), json.dumps(sample)
        prompt = "" if PRINTED_BLOCK.search(prompt) else prompt
        count = sum(mark in prompt for mark in set(MARK.findall(given)))
        return bool(prompt), count, IN_ORDER.findall(prompt) == IN_ORDER.findall(given)
