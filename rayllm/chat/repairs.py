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


def has_own_calls(messages: Messages) -> bool:
    """A tool loop that a template takes is rendered as in transformers. But a call that was read here from the model's
    own text is put back as the model needs it.
    """
    return any(OWN_CALL_ID.fullmatch(call["id"]) for message in messages for call in calls_of(message))


def has_own_calls_or_prefill(messages: Messages) -> bool:
    return has_own_calls(messages) or messages[-1]["role"] == "assistant"


@dataclass(frozen=True)
class Repair:
    apply: Callable[[Messages], Messages]
    sample: Messages
    when: Callable[[Messages], bool] = bool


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
    Repair(history.named_ids, [user(), calling(IDS[0], "Znamed"), result()], has_own_calls),
    Repair(history.named_results, TOOL_LOOP),
    Repair(history.thought_as_block, [user(), assistant("", A, reasoning_content=THOUGHT), result()], has_own_calls),
    Repair(history.merged_turns, [user(), user("Zlater")]),
    Repair(history.user_first, [assistant(ANSWER), user()]),
]
FOR_TURNS = [
    Repair(history.acknowledged_results, [*TOOL_LOOP, user("Zlater")]),
    Repair(history.one_call_a_turn, [user(), assistant("", A, B), result(0), result(1)]),
    Repair(history.content_into_thought, [user(), assistant("Both", A, reasoning_content=THOUGHT), result()]),
    Repair(history.system_as_user_text, [system("Zsystem"), user()]),
    Repair(history.system_as_user_text, [system("Zsystem"), *TOOL_LOOP], has_own_calls_or_prefill),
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

    def apply(self, messages: Messages, every: bool = False) -> Messages:
        """A probe takes every repair, so that it sees all that the template can write."""
        for repair in [repair for repair in reversed(self.chosen) if every or repair.when(messages)]:
            messages = repair.apply(messages)
        return messages

    def choose(self, repairs: Iterable[Repair]) -> None:
        for repair in repairs:
            if self.kept(repair.apply(repair.sample), repair.sample) > self.kept(repair.sample, repair.sample):
                self.chosen.append(repair)

    def kept(self, messages: Messages, sample: Messages) -> tuple[bool, int, bool]:
        """Whether the template takes the messages, how many of the sample's marks it keeps, and if in their order."""
        prompt, given = self.render(self.apply(messages, every=True), True), json.dumps(sample)
        prompt = "" if PRINTED_BLOCK.search(prompt) else prompt
        count = sum(mark in prompt for mark in set(MARK.findall(given)))
        return bool(prompt), count, IN_ORDER.findall(prompt) == IN_ORDER.findall(given)
