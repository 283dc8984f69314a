"""The grammar of a custom tool, as one regular expression.

The tool's input is a string within a call, often with JSON's escapes. llguidance can hold such a string to a
pattern, but not to a grammar. Lark with no recursion says no more than a pattern does.
"""

import json
import re

from rayllm.chat.markers import literal

MAX_CHARACTERS = 1 << 15
# One that is left open matches too, so that no text is scanned twice.
STRING, REGEX = r'"(?:[^"\\\n]|\\.)*+"?', r"/(?:[^/\\\n]|\\.)++/?"
REPEAT = r"[?*+]|\{\d+(?:,\d*)?\}"
TOKEN = re.compile(rf"(?://|#).*|->\s*\w+|({STRING}i?|{REGEX}[ims]*|{REPEAT}|%?[\w.-]+|\n\s*+\|?|\S)")
BRACKETS = {"(": "(?:", ")": ")", "[": "(?:", "]": ")?", "|": "|"}
COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "NUMBER": r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?",
    "SIGNED_NUMBER": r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
}


def as_pattern(syntax: object, definition: str) -> str | None:
    """One that the whole input must match. None for a grammar that is recursive, huge, or has what is not read here."""
    if len(definition) > MAX_CHARACTERS:
        return None
    try:
        return f"^(?:{unanchored(definition) if syntax == 'regex' else Rules(definition).pattern('start')})$"
    except (KeyError, ValueError, RecursionError):
        return None


def unanchored(regex: str) -> str:
    return re.sub(r"^\^|(?<!\\)\$\Z", "", regex)


class Rules:
    def __init__(self, definition: str) -> None:
        self.bodies: dict[str, list[str]] = {}
        self.patterns: dict[str, str] = {}
        line: list[str] = []
        for token in filter(None, TOKEN.findall(definition + "\n")):
            if not token.isspace():
                line.append(token.lstrip())  # a line that begins with `|` goes on from the last
            elif line:
                self.define(line)
                line = []

    def define(self, line: list[str]) -> None:
        match line:
            case ["%import", path]:
                name = path.removeprefix("common.")
                self.patterns[name] = COMMON[name]
            case ["?" | "!", name, ":", *body] | [name, ":", *body]:
                self.bodies[name] = body
            case _:
                raise ValueError(line)

    def pattern(self, name: str) -> str:
        if name not in self.patterns:
            pattern = ""
            for token in self.bodies.pop(name):  # so a rule that refers to itself is not found
                if len(pattern := pattern + self.translate(token)) > MAX_CHARACTERS:
                    raise ValueError(name)
            self.patterns[name] = pattern
        return self.patterns[name]

    def translate(self, token: str) -> str:
        if token in BRACKETS or re.fullmatch(REPEAT, token):
            return BRACKETS.get(token, token)
        if token[0] not in '"/':
            return f"(?:{self.pattern(token)})"
        text, closed, flags = token[1:].rpartition(token[0])
        if not closed:
            raise ValueError(token)
        return f"(?{flags}:{unanchored(text) if token[0] == '/' else literal(json.loads(token.removesuffix('i')))})"
