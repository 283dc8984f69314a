"""The grammar of a custom tool, as one regular expression.

The tool's input is a string within a call, often with JSON's escapes. llguidance can hold such a string to a
pattern, but not to a grammar. Lark with no recursion says no more than a pattern does.
"""

import json
import re

from rayllm.chat.markers import literal
from rayllm.errors import RequestError

MAX_CHARACTERS = 1 << 15
# One that is left open matches too, so that no text is scanned twice.
STRING, REGEX = r'"(?:[^"\\\n]|\\.)*+"?', r"/(?:[^/\\\n]|\\.)++/?"
REPEAT = r"[?*+]|\{\d+(?:,\d*)?\}"
TIMES = r"~ *+\d+(?: *+\.\. *+\d+)?"
CHARACTER = r'"(?:[^"\\\n]|\\u\w{4}|\\.)"'
RANGE = rf"{CHARACTER} *+\.\. *+{CHARACTER}"
TOKEN = re.compile(rf"(?://|#).*|->\s*\w+|({RANGE}|{STRING}i?|{REGEX}[ims]*|{REPEAT}|{TIMES}|%?[\w.-]+|\n\s*+\|?|\S)")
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


def as_pattern(name: str, syntax: object, definition: str) -> str:
    """One that the whole input must match."""
    try:
        if len(definition) > MAX_CHARACTERS:
            raise ValueError(f"it has over {MAX_CHARACTERS} characters")
        return f"^(?:{unanchored(definition) if syntax == 'regex' else Rules(definition).pattern('start')})$"
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "its rules nest too deeply"
        raise RequestError(
            f"The grammar of the tool {name!r:.100} cannot be enforced: {cause!s:.200}. "
            "To only show it to the model, move it to the tool's description.",
            "tools",
        ) from None


def unanchored(regex: str) -> str:
    return re.sub(r"^\^|(?<!\\)\$\Z", "", regex)


def is_terminal(token: str) -> bool:
    return token[0] in '"/' or token.isupper()


class Rules:
    def __init__(self, definition: str) -> None:
        self.bodies: dict[str, list[str]] = {}
        self.patterns: dict[str, str] = {}
        self.begun: set[str] = set()
        self.ignored: list[str] = []
        line: list[str] = []
        for token in filter(None, TOKEN.findall(definition + "\n")):
            if not token.isspace():
                line.append(token.lstrip())  # a line that begins with `|` goes on from the last
            elif line:
                self.define(line)
                line = []
        # What is ignored may follow each terminal of a rule.
        self.gap = ""
        self.gap = f"(?:{self.join(self.ignored[1:])})*" if self.ignored else ""

    def define(self, line: list[str]) -> None:
        match line:
            case ["%import", path] if (name := path.removeprefix("common.")) in COMMON:
                self.patterns[name] = COMMON[name]
            case ["%ignore", *body] if body:
                self.ignored += ["|", *body]
            case ["?" | "!", name, ":", *body] | [name, ":", *body]:
                self.bodies[name.partition(".")[0]] = body  # less its priority
            case _:
                raise ValueError(f"`{' '.join(line)}` is not supported")

    def pattern(self, name: str) -> str:
        if name not in self.patterns:
            if name in self.begun or name not in self.bodies:
                raise ValueError(f"`{name}` is {'recursive' if name in self.begun else 'not defined'}")
            self.begun.add(name)
            self.patterns[name] = self.join(self.bodies[name], "" if is_terminal(name) else self.gap)
        return self.patterns[name]

    def join(self, tokens: list[str], gap: str = "") -> str:
        pattern = ""
        for token in tokens:
            pattern += f"(?:{self.translate(token)}{gap})" if gap and is_terminal(token) else self.translate(token)
            if len(pattern) > MAX_CHARACTERS:
                raise ValueError(f"its rules expand to over {MAX_CHARACTERS} characters")
        return pattern

    def translate(self, token: str) -> str:
        if token in BRACKETS or re.fullmatch(REPEAT, token):
            return BRACKETS.get(token, token)
        if re.fullmatch(TIMES, token):
            return "{" + ",".join(re.findall(r"\d+", token)) + "}"
        if re.fullmatch(RANGE, token):
            return f"[{'-'.join(literal(json.loads(end)) for end in re.findall(CHARACTER, token))}]"
        if token[0] not in '"/':
            return f"(?:{self.pattern(token)})"
        text, closed, flags = token[1:].rpartition(token[0])
        if not closed:
            raise ValueError(f"`{token}` is not closed")
        return f"(?{flags}:{unanchored(text) if token[0] == '/' else literal(json.loads(token.removesuffix('i')))})"
