"""Builds a grammar in llguidance's Lark out of markers.

To llguidance, special tokens and added ones in angle brackets are control tokens, which no text matches. It lexes
greedily and never backtracks, so each stretch of a marker between control tokens must be one lexeme.
"""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby

from rayllm.chat.markers import PUNCTUATION, SPACE, TAG, any_of, edges, exactly, loosely, padding, pieces
from rayllm.chat.template import ChatTemplate

TEXT = "/(?s:.*)/"


class Lark:
    def __init__(self, template: ChatTemplate, exact: bool) -> None:
        """If `exact`, whitespace is as the template writes it, which keeps a weak model on track."""
        self.control_tokens = {
            token: number
            for token, number in template.added.items()
            if number in template.tokenizer.special_ids or (token[0], token[-1]) == ("<", ">")
        }
        self.splitter = re.compile(f"({any_of(frozenset(self.control_tokens))})")
        free = set(self.control_tokens.values()) - set(template.end_token_ids)
        self.marker_ids = free.intersection(template.marker_token_ids)
        self.other_ids = as_ranges(free - self.marker_ids)
        self.exact = exact
        self.names: dict[tuple[str, str], str] = {}  # by options and body
        self.lines: list[str] = []

    def text(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self.lines])

    def new_name(self) -> str:
        self.lines.append("")
        return f"r{len(self.lines) - 1}"

    def define(self, name: str, body: str, options: str = "") -> None:
        self.lines[int(name[1:])] = f"{name}{options}: {body}"

    def rule(self, *alternatives: str, options: str = "") -> str:
        key = options, " | ".join(dict.fromkeys(body.strip() or '""' for body in alternatives))
        if key not in self.names:
            self.names[key] = self.new_name()
            self.define(self.names[key], key[1], options)
        return self.names[key]

    def repeat(self, alternatives: list[str], times: str) -> str:
        return self.rule(*alternatives) + times if alternatives else ""

    def terminal(self, body: str) -> str:
        name = self.new_name().upper()
        self.define(name, body)
        return name

    def json(self, schema: object) -> str:
        return self.rule(f"%json {json.dumps(schema)}")

    def split(self, marker: str) -> list[str]:
        """Text at the even places, and control tokens at the odd ones."""
        return self.splitter.split(marker)

    def atoms(self, text: str) -> str:
        return "".join(exactly(text) if self.exact else loosely(text))

    def lead(self, marker: str) -> str:
        """The whitespace that may come before a marker."""
        return "".join(padding(edges(marker)[0])) if self.exact else SPACE

    def spell(self, marker: str, before: str = "", after: str = "", fill: Mapping[str, str] | None = None) -> str:
        """`before` and `after` are patterns that join its first and last lexeme. `fill` has patterns for its slots."""
        parts = self.split(marker)
        # Whitespace may stand between a token and JSON's punctuation too.
        spaces = (
            SPACE * (number > 0 and not self.exact and text[:1] in PUNCTUATION)
            for number, text in enumerate(parts[::2])
        )
        parts[::2] = [space + self.atoms(text) for space, text in zip(spaces, parts[::2], strict=True)]
        for slot, pattern in (fill or {}).items():
            parts[::2] = (part.replace(exactly(slot)[0], pattern) for part in parts[::2])
        parts[0] = before + parts[0]
        parts[-1] += after
        parts[::2] = (f"/{part}/" if part else "" for part in parts[::2])
        parts[1::2] = (f"<[{self.control_tokens[token]}]>" for token in parts[1::2])
        return " ".join(filter(None, parts))

    def spaced(self, marker: str, after: str = "", fill: Mapping[str, str] | None = None) -> str:
        return self.spell(marker.strip(), self.lead(marker) if marker.strip() else "", after, fill)

    def first_token(self, marker: str) -> str | None:
        return next(iter(self.split(marker)[1::2]), None)

    def other_tokens(self, markers: Iterable[str] = ()) -> str | None:
        """Any control token that neither ends the reply nor is the first of one of the markers."""
        taken = {self.control_tokens[token] for token in map(self.first_token, markers) if token}
        # Of two sets that overlap llguidance tries only one, so each token of a marker is a set of its own.
        sets = [self.other_ids, *map(str, sorted(self.marker_ids - taken))]
        return self.rule(*(f"<[{ids}]>" for ids in sets if ids)) if any(sets) else None

    def prose(self, *markers: str) -> str:
        """Text and control tokens, up to the last token before any of the markers."""
        tokens = self.other_tokens(markers)
        return f"({TEXT} {tokens})*" if tokens else ""

    def after_text(self, marker: str, fill: Mapping[str, str] | None = None, whole: bool = False) -> str:
        """Any text, and then the marker. From its first control token on, the model must finish the marker.

        Without such a token that holds after the first tag and a little more, or if `whole`, only at its end.
        """
        marker = marker.strip()
        if self.first_token(marker):
            return self.spell(marker, "(?s:.*)", fill=fill)
        parts = pieces(marker)
        tag = next((number for number, piece in enumerate(parts) if TAG.fullmatch(piece)), len(parts))
        cut = len(parts) if whole else next((n + 1 for n in range(tag + 1, len(parts)) if parts[n].strip()), len(parts))
        trigger = self.rule(self.spell("".join(parts[:cut]), "(?s:.*)", fill=fill), options="[lazy]")
        rest = "".join(parts[cut:])
        return f"{trigger} {self.spell(rest, '' if self.exact else SPACE, fill=fill) if rest else ''}"

    def until(self, marker: str, fill: Mapping[str, str] | None = None) -> str:
        """Anything, through the first time that the marker comes."""
        return self.rule(f"{self.prose(marker)} {self.after_text(marker, fill, whole=True)}")


def as_ranges(numbers: set[int]) -> str:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0]))
    return ",".join(f"{run[0]}-{run[-1]}" for run in runs)
