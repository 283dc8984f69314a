"""Markers are the fixed texts that give a reply its structure. This finds them in text that is still arriving.

A marker is written as the template writes it, with a slot character where a name or the like goes.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

NAME, KEY, WORD, NUMBER = "\ue000\ue001\ue002\ue003"
# Python and llguidance read these alike. Each repeat is bounded, and so is the text that a reader holds back.
SLOTS = {
    NAME: r"([^\s\"'<>(){}\[\]]{1,256})",
    KEY: r"([^\s\"<>\/][^\n\"<>]{0,255})",
    WORD: r"[A-Za-z0-9_.:\-]{1,64}",
    NUMBER: r"[0-9]{1,4}",
}
SPACE = r"[ \t\r\n]{0,64}"
NEWLINES = r"\n{0,64}"

TAG = re.compile(r'<[^<>\n"=\ue000-\ue003]{1,64}>|\[/?[A-Z_]{4,}\]')
PIECE = re.compile(rf"{TAG.pattern}|\s+|\w+|.")
PUNCTUATION = frozenset("{}[],:")

Atoms = tuple[str, ...]  # regular expressions in sequence. Whatever begins a match of one is itself a match of it.


def pieces(text: str) -> list[str]:
    """Tags, words, runs of whitespace, and other characters one by one."""
    return PIECE.findall(text)


def exactly(text: str) -> Atoms:
    special = {"\n": r"\n", "\r": r"\r", "\t": r"\t", "/": r"\/", " ": " ", **SLOTS}
    return tuple(special.get(character) or re.escape(character) for character in text)


def literal(text: str) -> str:
    """A pattern for just this text."""
    return "".join(c if c.isalnum() or c == "_" else f"\\x{{{ord(c):x}}}" for c in text)


def loosely(text: str) -> Atoms:
    """Allows any whitespace where the text has some, and around JSON's punctuation within it."""
    atoms: list[str] = []
    before = ""
    for piece in pieces(text):
        if before and not before.isspace() and (piece.isspace() or {before, piece} & PUNCTUATION):
            atoms.append(SPACE)
        if not piece.isspace():
            atoms += exactly(piece)
        elif not before:
            atoms.append(SPACE)
        before = piece
    return tuple(atoms)


def padding(whitespace: str) -> Atoms:
    """Takes this whitespace if it is there, and no more."""
    return tuple(f"{atom}?" for atom in exactly(whitespace))


def edges(text: str) -> tuple[str, str]:
    """The whitespace that the text begins with, and that it ends with."""
    return text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]


def spaced(text: str) -> Atoms:
    """A marker that takes the whitespace before it."""
    return (SPACE, *loosely(text.strip()))


def padded(text: str) -> Atoms:
    """A marker beside a string, which keeps all whitespace but the marker's own."""
    before, after = edges(text)
    return (*padding(before), *loosely(text.strip()), *padding(after))


def beginnings(text: str) -> list[str]:
    """The text, then ever shorter beginnings of it. A model may leave out the last of the tags that end a turn."""
    parts = pieces(text.strip())
    return ["".join(parts[:end]) for end in range(len(parts), 0, -1) if not parts[end - 1].isspace()]


class Markers:
    """Labelled alternatives, of which the first that matches wins.

    `partial` also matches where the text ends within a marker. So a match that stops short of the end of the text
    stays the same whatever follows, and how the text was cut cannot change what is read.
    """

    def __init__(self, *choices: tuple[Any, Atoms]) -> None:
        self.labels: dict[int | None, Any] = {}  # by group
        group = 1
        for label, atoms in choices:
            self.labels[group] = label
            group += 1 + re.compile("".join(atoms)).groups
        self.whole = re.compile(either("".join(atoms) for _, atoms in choices))
        partial = either("".join(rf"(?:{atom}|\Z)" for atom in atoms) for _, atoms in choices)
        # Most places are ruled out by one look past the whitespace, rather than by trying each alternative.
        firsts = {next((atom for atom in atoms if not re.fullmatch(atom, "")), "") for _, atoms in choices}
        guard = "|".join(sorted(re.sub(r"^\(", "(?:", atom) for atom in firsts))
        self.partial = re.compile(rf"(?=[ \t\r\n]{{0,256}}+(?:{guard}|\Z))(?:{partial})")


def either(patterns: Iterable[str]) -> str:
    return "|".join(f"({pattern})" for pattern in patterns) or "(?!)"


@lru_cache(64)
def any_of(texts: frozenset[str]) -> str:
    """A pattern for the longest of the texts. It is a trie, since a vocabulary may have thousands of control tokens."""
    return trie(texts) or "(?!)"


def trie(texts: Iterable[str]) -> str:
    rests: dict[str, list[str]] = {}
    for text in texts:
        rests.setdefault(text[:1], []).append(text[1:])
    ends_here = rests.pop("", None)
    branches = [re.escape(first) + trie(rest) for first, rest in sorted(rests.items())]
    return f"(?:{'|'.join(branches)}){'?' if ends_here else ''}" if branches else ""
