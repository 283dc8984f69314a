"""Runs a parser over text that is still arriving.

A parser is a generator. It yields `at(...)` or `until(...)`, and is resumed once the text decides the answer.
"""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from rayllm.chat.markers import Markers

Sink = Callable[[str], None]
Scan = tuple[Markers, Sink | None]


class Found(NamedTuple):
    label: Any
    text: str
    slot: str  # the name or key within it


Result = TypeVar("Result")
Parser = Generator[Scan, Found | None, Result]


def at(markers: Markers) -> Scan:
    """Takes a marker that comes next. The answer is None if none does."""
    return markers, None


def until(markers: Markers, sink: Sink) -> Scan:
    """Gives the sink the text before the next marker, and takes the marker. The answer is None if the text ends."""
    return markers, sink


class Scanner:
    def __init__(self, parser: Parser[Any]) -> None:
        self.parser = parser
        self.scan: Scan | None = next(parser)
        self.held = ""  # may be the beginning of a marker

    def feed(self, text: str, last: bool = False) -> None:
        text, position = self.held + text, 0
        while self.scan:
            markers, sink = self.scan
            pattern = markers.whole if last else markers.partial
            match = pattern.search(text, position) if sink else pattern.match(text, position)
            if sink:
                start = match.start() if match else len(text)
                if start > position:
                    sink(text[position:start])
                position = start
            if not last and (match.end() == len(text) if match else sink):
                break
            found = None
            if match:
                group, position = match.lastindex or 0, match.end()
                slot = match[group + 1] if group < pattern.groups else None
                found = Found(markers.labels[group], match[0], slot or "")
            try:
                self.scan = self.parser.send(found)
            except StopIteration:
                self.scan = None
        self.held = text[position:]

    def holds_part_of_a_marker(self) -> bool:
        return bool(self.scan and not self.scan[0].whole.fullmatch(self.held))
