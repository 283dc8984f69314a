"""Parsers of a call's arguments. They write JSON as the text arrives, and say whether the arguments were complete."""

import json
import re
from functools import cache
from typing import Any

import msgspec

from rayllm.chat.escaping import well_formed
from rayllm.chat.format import CDATA, PYTHON, LiteralSyntax, TaggedSyntax, to_json
from rayllm.chat.markers import SPACE, WORD, Markers, edges, exactly, padded, padding, spaced
from rayllm.chat.parts import Json
from rayllm.chat.scanner import Found, Parser, Scanner, Sink, at, until
from rayllm.chat.schemas import JSON_TYPES, member_branches

MAX_NESTING = 32
BARE_WORD = r"([^\s\"'<>(){}\[\],:=]{1,256})"
HEX = "[0-9a-fA-F]"
CONSTANTS = {"True": "true", "False": "false", "None": "null"}
NUMBER_OR_CONSTANT = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
CDATA_START, CDATA_END = (Markers((None, exactly(text))) for text in CDATA)


def within_string(write: Sink) -> Sink:
    return lambda text: write(msgspec.json.encode(text)[1:-1].decode())


@cache
def literal_markers(raw_quote: str) -> Markers:
    return Markers(
        *([("raw", exactly(raw_quote))] if raw_quote else []),
        ("quote", ("[\"']",)),
        ("open", (r"[(\[{]",)),
        ("close", (r"[)\]}]",)),
        ("key", (BARE_WORD, SPACE, "[:=]")),
        ("word", (BARE_WORD,)),
    )


@cache
def string_markers(quote: str, has_escapes: bool) -> Markers:
    escapes = [
        ("json", (r"\\", r'["\\/bfnrt]')),
        ("json", (r"\\", "u", *[HEX] * 4)),
        ("byte", (r"\\", "x", HEX, HEX)),
        ("apostrophe", (r"\\", "'")),
    ]
    return Markers(("end", exactly(quote)), *(escapes if has_escapes else []))


def read_literal(syntax: LiteralSyntax, write: Sink) -> Parser[bool]:
    """Begins after the opening bracket. JSON passes through as it is."""
    markers, depth = literal_markers(syntax.raw_quote), 1
    write("{")
    while depth:
        token = yield until(markers, write)
        if token is None:
            return False
        if token.label in ("quote", "raw"):
            if not (yield from read_string(string_markers(token.text, token.label == "quote"), write)):
                return False
        elif token.label == "open":
            depth += 1
            write(token.text.replace("(", "["))
        elif token.label == "close":
            depth -= 1
            write(token.text.replace(")", "]") if depth else "}")
        elif token.label == "key":
            write(f"{to_json(token.slot)}: ")
        else:
            word = CONSTANTS.get(token.text, token.text)
            write(word if NUMBER_OR_CONSTANT.fullmatch(word) else to_json(word))
    return True


def read_string(markers: Markers, write: Sink) -> Parser[bool]:
    """A backslash that begins no escape stays a backslash, as in Python."""
    write('"')
    write_text = within_string(write)
    while found := (yield until(markers, write_text)):
        if found.label == "end":
            write('"')
            return True
        write({"json": found.text, "byte": rf"\u00{found.text[2:]}", "apostrophe": "'"}[found.label])
    return False


@cache
def tag_markers(syntax: TaggedSyntax) -> tuple[Markers, Markers]:
    """Those that open a value, labelled by whether they call it a string, and the one that closes it."""
    typed = WORD in syntax.open_other
    choices = [(typed, syntax.open_string), *([(False, syntax.open_other)] if typed else [])]
    opening = Markers(*((label, (*spaced(text), *padding(edges(text)[1]))) for label, text in choices))
    return opening, Markers((None, padded(syntax.close.rstrip())))


class TaggedReader:
    """Tags do not say whether `2` is a number or a string. The tool's schema does."""

    def __init__(self, syntax: TaggedSyntax, root: Json, write: Sink) -> None:
        self.syntax = syntax
        self.root = root
        self.write = write
        self.opening, self.closing = tag_markers(syntax)

    def members(self, tag: Found | None, parents: list[Json], keyed: bool, depth: int = 0) -> Parser[bool]:
        """Begins after the first tag, and leaves the closing bracket to the caller."""
        separator = ""
        while tag:
            self.write(f"{separator}{to_json(tag.slot)}: " if keyed else separator)
            if not (yield from self.value(tag, member_branches(parents, tag.slot, self.root), depth)):
                return False
            tag, separator = (yield at(self.opening)), ", "
        return True

    def value(self, tag: Found, schemas: list[Json], depth: int) -> Parser[bool]:
        kinds = {schema.get("type") for schema in schemas}
        if not kinds or None in kinds:
            kinds = {"string"} if tag.label else set()
        if self.syntax.item and kinds != {"string"} and depth < MAX_NESTING and (child := (yield at(self.opening))):
            keyed = "object" in kinds if kinds & {"object", "array"} else child.slot != self.syntax.item
            self.write("{" if keyed else "[")
            complete = (yield from self.members(child, schemas, keyed, depth + 1)) and bool((yield at(self.closing)))
            self.write(("}" if keyed else "]") if complete else "")
            return complete
        value = Value(kinds, self.write)
        if self.syntax.cdata and (yield at(CDATA_START)):
            yield until(CDATA_END, value.add)
        complete = bool((yield until(self.closing, value.add)))
        value.end(complete)
        return complete


class Value:
    """Streams what can only be a string, and holds any other value until it is whole."""

    def __init__(self, kinds: set[Any], write: Sink) -> None:
        self.kinds = kinds
        self.write = write
        self.write_text = within_string(write)
        self.held: list[str] = []
        self.streams = False
        self.is_text = kinds - {"null"} == {"string"}

    def add(self, text: str) -> None:
        if self.streams:
            return self.write_text(text)
        self.held.append(text)
        if self.is_text and ("null" not in self.kinds or sum(map(len, self.held)) > len("null")):
            self.begin_string()

    def begin_string(self) -> None:
        self.streams = True
        self.write('"')
        self.write_text("".join(self.held))

    def end(self, complete: bool) -> None:
        if not self.streams and complete:
            return self.write(typed("".join(self.held), self.kinds))
        if not self.streams and self.held:
            self.begin_string()
        self.write('"' if complete else "")


def typed(text: str, kinds: set[Any]) -> str:
    """The text as JSON. It stays a string unless it reads as a value of another kind that is allowed."""
    if not text and "string" not in kinds and kinds & {"array", "object"}:
        return "[]" if "array" in kinds else "{}"
    # Some templates write `True` and `['a']`, and so do their models.
    may_be_python = "string" not in kinds and (kinds or text.strip() in CONSTANTS)
    try:
        value = msgspec.json.decode(python_to_json(text) if may_be_python else text)
    except (ValueError, RecursionError):
        return to_json(text)
    kind = JSON_TYPES[type(value)]
    allowed = "string" not in kinds or kind in kinds or (kind == "integer" and "number" in kinds)
    return to_json(value if allowed and kind != "string" else text)


def python_to_json(text: str) -> str:
    written: list[str] = []
    scanner = Scanner(read_literal(PYTHON, written.append))
    scanner.feed(f"{text})", last=True)
    return "".join(written)[1:-1] + scanner.held


class FreeText:
    """Passes on the string within `{"input": "..."}`, as the JSON arrives."""

    OPENING = re.compile(r'[^:]*:\s*"')
    # Stops before the first half of a surrogate pair, until what follows it has come.
    BODY = re.compile(r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB]..$)....)*+')

    def __init__(self, write: Sink) -> None:
        self.write = write
        self.held = ""
        self.begun = False

    def add(self, text: str) -> None:
        self.held += text
        if not self.begun and (opening := self.OPENING.match(self.held)):
            self.begun, self.held = True, self.held[opening.end() :]
        if self.begun and (body := self.BODY.match(self.held)) and body[0]:
            self.held = self.held[body.end() :]
            self.write(well_formed(json.loads(f'"{body[0]}"')))
