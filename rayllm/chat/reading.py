"""Splits the text of one choice into reasoning, content and tool calls, as it arrives."""

from rayllm.chat.calls import CallParser
from rayllm.chat.parts import Content, Part, Reasoning, joined
from rayllm.engine.outputs.detokenizer import unfinished_start

OPEN, CLOSE = "<think>", "</think>"


class Reader:
    """`reasons` is True if the prompt has opened the reasoning, and None if the reply still may."""

    def __init__(self, reasons: bool | None, calls: CallParser | None) -> None:
        self.reasons = reasons
        self.calls = calls
        self.held = ""
        self.after_tag = bool(reasons)  # the line breaks that follow one belong to it

    @property
    def has_called(self) -> bool:
        return bool(self.calls and self.calls.calls)

    def feed(self, text: str, last: bool) -> list[Part]:
        text, self.held, thought = self.held + text, "", ""
        if self.reasons is None:
            if OPEN.startswith(text) and text != OPEN and not last:
                self.held = text
                return []
            self.reasons = self.after_tag = text.startswith(OPEN)
            text = text.removeprefix(OPEN)
        if self.reasons:
            thought, closed, text = self.trimmed(text).partition(CLOSE)
            if closed:
                self.reasons, self.after_tag = False, True
            elif not last:
                cut = unfinished_start(thought, CLOSE)
                thought, self.held = thought[:cut], thought[cut:]
        text = self.trimmed(text)
        return joined([Reasoning(thought), *(self.calls.feed(text, last) if self.calls else [Content(text)])])

    def trimmed(self, text: str) -> str:
        if self.after_tag:
            text = text.lstrip("\n")
            self.after_tag = not text
        return text
