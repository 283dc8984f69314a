"""Splits the text of one choice into reasoning, content and tool calls, as it arrives."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from rayllm.chat.arguments import FreeText, TaggedReader, read_literal
from rayllm.chat.format import CallFormat, LiteralSyntax, ReplyFormat
from rayllm.chat.markers import NAME, NEWLINES, SPACE, TAG, Atoms, Markers, beginnings, loosely, padded, spaced
from rayllm.chat.parts import Call, Content, Part, Reasoning, continues, new_call_id
from rayllm.chat.scanner import Found, Parser, Scanner, at, until
from rayllm.chat.schemas import branches
from rayllm.chat.tools import Tool

BLANK_LINES = Markers((None, (NEWLINES,)))
WHITESPACE = Markers((None, (SPACE,)))


@dataclass(frozen=True)
class Patterns:
    opening: Markers  # labelled by whether a thought follows
    think_end: Markers
    answer_start: Markers
    first: Markers  # calls at the start of the answer, labelled by their format
    later: Markers  # calls within it, and wrappers, whose label is None


@cache
def patterns_of(format: ReplyFormat, tagged_calls: bool, calls: bool) -> Patterns:
    think_start, think_end = ((*loosely(text.strip()), NEWLINES) for text in (format.think_start, format.think_end))
    heads = [(call, head(call.start, call)) for call in format.calls if calls]
    wrappers = [(None, loosely(text)) for text in format.wrappers]
    return Patterns(
        opening=Markers((True, (SPACE, *think_start)), (False, (SPACE, *think_end))),
        think_end=Markers((None, (NEWLINES, *think_end))),
        answer_start=Markers((None, (SPACE, *padded(format.answer_start.lstrip()))))
        if format.answer_start
        else Markers(),
        first=Markers(*heads),
        later=Markers(*((call, atoms) for call, atoms in heads if tagged_calls and not call.bare), *wrappers),
    )


@cache
def after_arguments(call: CallFormat) -> Markers:
    """Another call, labelled by its format, or the end."""
    endings = sorted({text for end in call.end for text in beginnings(end)}, key=lambda text: (-len(text), text))
    return Markers(*((call, head(text, call)) for text in call.between), *((None, spaced(text)) for text in endings))


def head(start: str, call: CallFormat) -> Atoms:
    """All that comes before the first argument."""
    syntax = call.arguments
    bracket = spaced(syntax.brackets[0]) if isinstance(syntax, LiteralSyntax) else ()
    return (*spaced(start + NAME + call.name_end), *bracket)


class Reader:
    """How the text is cut changes nothing, and whatever is not a marker of the format comes out.

    `thinking` is True if the prompt has opened the thought, and None if the reply still may. If `structured`, the
    answer is either calls or a constrained text, in which nothing is a call.
    """

    def __init__(
        self, format: ReplyFormat, tools: Mapping[str, Tool], thinking: bool | None = None, structured: bool = False
    ) -> None:
        self.tools = tools
        self.markers = patterns_of(format, not structured, bool(tools))
        self.parts: list[Part] = []
        self.texts: list[list[str]] = []  # of each of those parts
        self.calls = 0
        self.in_call = False  # until the markers that end it are over
        self.call_is_cut = False
        self.reached_limit = False
        self.custom = False
        self.scanner = Scanner(self.reply(thinking))

    def feed(self, text: str, finish_reason: str | None = None) -> list[Part]:
        """Gives what is new. No part continues the one before it."""
        scanner = self.scanner
        scanner.feed(text)
        if finish_reason:
            self.reached_limit = finish_reason in ("length", "abort")
            # The limit has cut a call within its markup, and that is of no use to anyone.
            in_markup = self.in_call or TAG.match(scanner.held.lstrip())
            if self.reached_limit and in_markup and scanner.holds_part_of_a_marker():
                scanner.held = ""
            scanner.feed("", last=True)
        parts, self.parts = self.parts, []
        for part, texts in zip(parts, self.texts, strict=True):
            part.text = "".join(texts)
        self.texts = []
        return parts

    def add(self, part: Part) -> None:
        if self.parts and continues(self.parts[-1], part):
            self.texts[-1].append(part.text)
        else:
            self.parts.append(part)
            self.texts.append([part.text])

    def add_reasoning(self, text: str) -> None:
        self.add(Reasoning(text))

    def add_content(self, text: str) -> None:
        self.add(Content(text))

    def add_arguments(self, text: str) -> None:
        if text:
            self.add(Call(text, self.calls - 1, custom=self.custom))

    def reply(self, thinking: bool | None) -> Parser[None]:
        if thinking:
            yield at(BLANK_LINES)
        elif thinking is None and (opening := (yield at(self.markers.opening))):
            thinking = opening.label
        if thinking:
            yield until(self.markers.think_end, self.add_reasoning)
        yield at(self.markers.answer_start)
        while found := (yield at(self.markers.first)) or (yield until(self.markers.later, self.add_content)):
            while found and found.label:
                found = yield from self.call(found)

    def call(self, head: Found) -> Parser[Found | None]:
        """Gives the head of the next call, if the same list has one."""
        format, tool = head.label, self.tools.get(head.slot)
        if tool is None:
            if not (self.reached_limit and head.text.endswith(head.slot)):  # or the limit has cut the name
                self.add_content(head.text)
            return None
        self.add(Call("", self.calls, new_call_id(), tool.name, tool.custom))
        self.calls, self.custom = self.calls + 1, tool.custom
        self.in_call = self.call_is_cut = True
        write = FreeText(self.add_arguments).add if tool.custom else self.add_arguments
        if isinstance(format.arguments, LiteralSyntax):
            self.call_is_cut = not (yield from read_literal(format.arguments, write))
            following = yield at(after_arguments(format))
        else:
            tags = TaggedReader(format.arguments, tool.parameters, write)
            write("{")
            first = yield at(tags.opening)
            closed = yield from tags.members(first, branches(tool.parameters, tool.parameters), keyed=True)
            following = yield at(after_arguments(format))
            self.call_is_cut = not (closed and (following or not self.reached_limit))
            write("" if self.call_is_cut else "}")
        self.in_call = False
        if following and not following.label:
            yield at(WHITESPACE)
        return following
