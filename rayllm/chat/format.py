"""How a model writes its reply. One description serves the reader, the grammar and the replay of past calls."""

import json
from dataclasses import dataclass, replace

from rayllm.chat.markers import KEY, NAME, NUMBER, TAG, WORD, pieces
from rayllm.chat.parts import Json

UNMISTAKABLE_CHARACTERS = 12


@dataclass(frozen=True)
class LiteralSyntax:
    """Arguments as one literal: `{"city": "Oslo"}`, Python's `(city='Oslo')`, or Gemma's `{city:<|"|>Oslo<|"|>}`."""

    brackets: str = "{}"
    assign: str = ":"
    quoted_keys: bool = True
    raw_quote: str = ""  # around a string that has no escapes
    sorted_keys: bool = False

    def spell(self, arguments: Json) -> str:
        members = (
            f"{to_json(key) + ': ' if self.quoted_keys else key + self.assign}{to_json(value)}"
            for key, value in arguments.items()
        )
        return self.brackets[0] + ", ".join(members) + self.brackets[1]


@dataclass(frozen=True)
class TaggedSyntax:
    """Each argument between tags, as in XML. A string stands as it is, and another value as JSON."""

    open_string: str  # has the KEY
    open_other: str  # differs where the tag gives the value's type
    close: str
    item: str = ""  # the key of a list's items, where lists and objects nest as tags too
    cdata: bool = False  # whether a string may be a CDATA section
    sorted_keys: bool = False

    def spell(self, arguments: Json) -> str:
        members = (
            self.open_string.replace(KEY, key) + (value if isinstance(value, str) else to_json(value))
            + self.close.replace(KEY, key)
            for key, value in arguments.items()
        )  # fmt: skip
        return "".join(members)


CDATA = "<![CDATA[", "]]>"
JSON = LiteralSyntax()
PYTHON = LiteralSyntax("()", "=", quoted_keys=False)


@dataclass(frozen=True)
class CallFormat:
    """`start NAME name_end ARGUMENTS (between NAME name_end ARGUMENTS)* end`

    `between` and `end` list alternatives, the usual one first. Without `between`, each call stands alone.
    """

    start: str
    name_end: str
    arguments: LiteralSyntax | TaggedSyntax = JSON
    between: tuple[str, ...] = ()
    end: tuple[str, ...] = ("",)

    @property
    def bare(self) -> bool:
        """Whether a call begins as any JSON or Python may. Such a one counts only at the start of the answer."""
        return pieces(self.start.strip() or "{")[0] in "{[" and not TAG.search(self.start)

    @property
    def announced(self) -> bool:
        """Whether `start` leaves no doubt that a call has begun, even before its name."""
        return bool(TAG.search(self.start)) or (not self.bare and len(self.start) >= UNMISTAKABLE_CHARACTERS)

    def spell(self, calls: list[Json]) -> str:
        """Takes the `name` and `arguments` of each call."""
        between = self.between[0] if self.between else f"{self.end[0]}\n{self.start}"
        name_end = self.name_end.replace(NUMBER, "0").replace(WORD, "0")
        spelt = (
            (NAME + name_end).replace(NAME, call["name"]) + self.arguments.spell(call["arguments"]) for call in calls
        )
        start, between, end = (
            text.replace(NUMBER, "0").replace(WORD, "0") for text in (self.start, between, self.end[0])
        )
        return (start + between.join(spelt) + end).strip()


@dataclass(frozen=True)
class ReplyFormat:
    """`think_start THOUGHT think_end`, then content and calls."""

    calls: tuple[CallFormat, ...]  # the model's own first, then others that are read too
    think_start: str = "<think>"
    think_end: str = "</think>"
    reasons: bool = False  # whether the model is known to
    answer_start: str = ""
    wrappers: tuple[str, ...] = ()  # markers around content, which say nothing more

    def opens_thought(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.think_start.strip())

    def closes_thought(self, prompt: str) -> bool:
        """Between channels, the marker that ends a thought also ends every other message."""
        return self is not HARMONY and prompt.rstrip().endswith(self.think_end.strip())

    def without_thought(self, prompt: str) -> str:
        """The generation prompt, less the thought that it opens or closes."""
        if self.closes_thought(prompt):
            prompt = prompt.rstrip().removesuffix(self.think_end.strip())
        return prompt.rstrip().removesuffix(self.think_start.strip()) if self.opens_thought(prompt) else prompt

    def markers(self) -> list[str]:
        texts = [self.think_start, self.think_end, *self.wrappers]
        for call in self.calls:
            syntax = call.arguments
            texts += [call.start, call.name_end, *call.between, *call.end]
            texts += [syntax.open_string, syntax.close] if isinstance(syntax, TaggedSyntax) else [syntax.raw_quote]
        return texts


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def bare_formats(own: CallFormat) -> tuple[CallFormat, ...]:
    """No tag tells a grammar that such a call has begun, so the ways in which Llama's models stray are read too."""
    starts = dict.fromkeys([own.start, '{"name": "', '{"type": "function", "name": "'])
    name_ends = dict.fromkeys([own.name_end, '", "parameters": ', '", "arguments": '])
    objects = [
        replace(own, start=start, name_end=name_end, between=(f"}}; {start}", f"}}{start}"))
        for start in starts
        for name_end in name_ends
    ]
    return (*objects, CallFormat("[", "", PYTHON, (", ",), ("]",)))


HERMES = CallFormat('<tool_call>\n{"name": "', '", "arguments": ', end=("}\n</tool_call>",))

# For templates that list tools but never write a call, by the tag that the prompt or the vocabulary has.
ANNOUNCED = {
    "<tool_call>": HERMES,
    "<|tool_call|>": CallFormat('<|tool_call|>[{"name": "', '", "arguments": ', JSON, ('}, {"name": "',), ("}]",)),
    "<|tool_call_start|>": CallFormat("<|tool_call_start|>[", "", PYTHON, (", ",), ("]<|tool_call_end|>",)),
}
GUESSES = (HERMES, *bare_formats(CallFormat('{"name": "', '", "arguments": ', end=("}",))), CallFormat("", "\n"))

# gpt-oss's channels. Its template puts a call's recipient before the channel, and the model mostly after.
CONTENT_TYPES = (" <|constrain|>json", f" <|constrain|> {WORD}", f" {WORD}", "")
HARMONY = ReplyFormat(
    calls=(
        *(
            CallFormat(f"<|channel|>{channel} to=functions.", f"{content_type}<|message|>")
            for channel in ("commentary", "analysis")
            for content_type in CONTENT_TYPES
        ),
        *(
            CallFormat(" to=functions.", f"<|channel|>{WORD}{content_type}<|message|>")
            for content_type in CONTENT_TYPES
        ),
    ),
    think_start="<|channel|>analysis<|message|>",
    think_end="<|end|><|start|>assistant",
    reasons=True,
    answer_start="<|channel|>final<|message|>",
    wrappers=(
        "<|channel|>final<|message|>",
        f"<|channel|>final <|constrain|>{WORD}<|message|>",
        "<|channel|>commentary<|message|>",
        "<|end|><|start|>assistant",
    ),
)
