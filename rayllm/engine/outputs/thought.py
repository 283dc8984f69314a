"""Follows the reasoning at the start of a reply, which stop strings spare and a budget bounds."""

from rayllm.engine.outputs.detokenizer import unfinished_start
from rayllm.engine.params import ReplyMarkers

MAX_LEADING_SPACE = 64


class Thought:
    def __init__(self, markers: ReplyMarkers) -> None:
        self.start, self.end = markers.think_start, markers.think_end
        self.state = "open" if markers.thinking else "possible"  # then "closed", and "over" after its blank lines
        self.held = ""  # may yet turn out to open the thought
        self.tail = ""  # has been passed on, and may yet turn out to close it
        self.token_ids: list[int] = []  # from the start of the reply
        self.token_count = 0

    def split(self, text: str, token: int | None) -> tuple[str, str]:
        """Takes a token and its text. Gives what belongs to the thought and its markers, and what follows."""
        if token is not None and self.state in ("possible", "open"):
            self.token_ids.append(token)
        if self.state == "possible":
            text, self.held = self.held + text, ""
            words = text.lstrip()
            if words.startswith(self.start):
                self.state = "open"
            elif token is not None and self.start.startswith(words) and len(text) - len(words) < MAX_LEADING_SPACE:
                self.held = text
                return "", ""
            else:
                self.state = "over"
        cut = 0
        if self.state == "open":
            self.token_count = len(self.token_ids)
            recent = self.tail + text
            if self.end not in recent:
                self.tail = recent[unfinished_start(recent, self.end) :]
                return text, ""
            cut = recent.index(self.end) + len(self.end) - len(self.tail)
            self.state = "closed"
        if self.state == "closed":
            cut = len(text) - len(text[cut:].lstrip("\n"))
            self.state = "over" if cut < len(text) else "closed"
        return text[:cut], text[cut:]

    def can_be_closed(self) -> bool:
        """Not while the model may be closing it itself."""
        return self.state == "open" and not self.tail
