"""Finds the tool calls in a reply as its text arrives. How the text is cut changes nothing."""

import json
import re
from collections.abc import Collection
from secrets import token_hex

from rayllm.chat.parts import Call, Content, Part
from rayllm.chat.tools import CallFormat
from rayllm.engine.outputs.detokenizer import unfinished_start

HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
FILLER = re.compile(r"(?:[\s\],;]|\[(?!TOOL)|</tool_call>)*")  # around and between calls
PIECE = re.compile(r'[^{}\[\]<>"\\]+|.')  # one character that can change the state, or a run of others
MOST_HELD_SPACE = 64


class JsonScanner:
    """Follows how deep the text so far is within brackets."""

    def __init__(self) -> None:
        self.opened = self.closed = 0
        self.in_string = self.escaped = False

    @property
    def depth(self) -> int:
        return self.opened - self.closed

    def feed(self, piece: str) -> None:
        if self.in_string:
            self.in_string = self.escaped or piece != '"'
            self.escaped = not self.escaped and piece == "\\"
        else:
            self.in_string = piece == '"'
            self.opened += piece in ("{", "[")
            self.closed += piece in ("}", "]")


class CallParser:
    def __init__(self, style: CallFormat, names: Collection[str], several: bool) -> None:
        self.style = style
        self.names = names
        self.several = several
        self.calls = 0
        self.held = ""  # text whose meaning is not known yet
        self.after_tag = False  # so a brace begins a call
        self.at_start = style.untagged
        self.scanner: JsonScanner | None = None  # set within an object
        self.object: list[str] | None = []  # its pieces; None once it is known to be a call
        self.in_arguments = False

    def feed(self, text: str, last: bool) -> list[Part]:
        parts: list[Part] = []
        for piece in PIECE.findall(text):
            parts += self.read_object(piece) if self.scanner else self.read_text(piece)
        if last and (self.object or not self.after_tag):
            parts.append(Content(self.held + "".join(self.object or ())))
        return [part for part in parts if not isinstance(part, Call) or self.several or part.index == 0]

    def read_text(self, piece: str) -> list[Part]:
        if piece == "{" and self.may_begin_call():
            self.scanner, self.object, self.at_start = JsonScanner(), [], False
            self.held = "" if self.after_tag else self.held
            return self.read_object(piece)
        held = self.held + piece
        if held.endswith(self.style.tag):
            before, self.held = held.removesuffix(self.style.tag), ""
            filler = self.after_tag and FILLER.fullmatch(before)
            self.after_tag = True
            return [] if filler else [Content(before.rstrip())]
        certain = held[: min(unfinished_start(held, tag) for tag in (self.style.tag, "</tool_call>"))]
        if self.after_tag and FILLER.fullmatch(certain):
            self.held = held[len(certain) :]
            return []
        if self.after_tag:  # words follow the calls
            self.after_tag, self.held = False, FILLER.sub("", held, count=1)
            return self.read_text("")
        end = max(len(certain.rstrip()), len(certain) - MOST_HELD_SPACE)  # space before a tag is no content
        self.held = held[end:]
        self.at_start = self.at_start and not end
        return [Content(held[:end])]

    def may_begin_call(self) -> bool:
        return bool(FILLER.fullmatch(self.held)) if self.after_tag else self.at_start and not self.held.strip()

    def read_object(self, piece: str) -> list[Part]:
        assert self.scanner
        self.scanner.feed(piece)
        parts: list[Part] = []
        if self.in_arguments:
            parts.append(Call(piece, self.calls - 1))
            self.in_arguments = self.scanner.depth > 1
        elif self.object is not None:
            self.object.append(piece)
            is_second_bracket = piece == "{" and self.scanner.opened == 2 and not self.scanner.in_string
            head = is_second_bracket and HEAD.fullmatch("".join(self.object))
            if head and self.is_call(head[1]):
                self.object, self.in_arguments = None, True
                parts.append(self.begin(head[1], "{"))
        if self.scanner.depth:
            return parts
        text, self.scanner, self.object = self.object, None, []
        return [] if text is None else [self.read_whole("".join(text))]

    def read_whole(self, text: str) -> Part:
        """For an object that did not begin as calls usually do."""
        try:
            call = json.loads(text)
            arguments = call.get("arguments", call.get("parameters")) or {}
            if isinstance(call["name"], str) and self.is_call(call["name"]):
                return self.begin(call["name"], arguments if isinstance(arguments, str) else json.dumps(arguments))
        except (ValueError, KeyError, RecursionError):
            pass
        before, self.held = self.held, ""
        return Content(before + text)

    def is_call(self, name: str) -> bool:
        return self.after_tag or name in self.names

    def begin(self, name: str, arguments: str) -> Call:
        self.calls, self.after_tag, self.held = self.calls + 1, True, ""
        return Call(arguments, self.calls - 1, f"call_{token_hex(12)}", name)
