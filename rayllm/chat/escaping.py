"""Keeps a control token that is typed in a message from becoming one in the prompt.

Before the template runs, a breaker goes into each such token. The prompt is then encoded piece by piece between the
breakers, so no piece holds the token's text.
"""

import re
from typing import Any

from rayllm.chat.markers import any_of
from rayllm.engine.inputs.tokenizer import Tokenizer

BREAKER = "\ufdd0"  # Unicode keeps it for a program's own use
BREAKERS = re.compile(rf"{BREAKER}|\\ufdd0")  # a template may write it as an escape
SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """A client that cuts text may leave half of a surrogate pair, which becomes U+FFFD."""
    if text.isascii() or not SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Escaper:
    def __init__(self, tokenizer: Tokenizer, control_tokens: frozenset[str]) -> None:
        self.tokenizer = tokenizer
        rests: dict[str, set[str]] = {"\\": {"ufdd0"}}
        for token in control_tokens:
            rests.setdefault(token[0], set()).add(token[1:])
        # Takes only the first character, since one token may overlap another.
        self.pattern = re.compile("|".join(f"{re.escape(c)}(?={any_of(frozenset(rest))})" for c, rest in rests.items()))
        self.newline = tokenizer.encode("\n", add_special_tokens=False)

    def escape(self, value: Any) -> Any:
        """Takes text, or JSON with text in its keys and values."""
        if isinstance(value, str):
            return self.pattern.sub(rf"\g<0>{BREAKER}", well_formed(value))
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [*map(self.escape, value)] if isinstance(value, list | tuple) else value

    def encode(self, prompt: str) -> list[int]:
        first, *rest = BREAKERS.split(prompt)
        token_ids = self.tokenizer.encode(first, add_special_tokens=False)
        return token_ids + [token for piece in rest for token in self.encode_following(piece)]

    def encode_following(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so this follows a line break, and takes that off again."""
        token_ids = self.tokenizer.encode(f"\n{text}", add_special_tokens=False)
        if token_ids[: len(self.newline)] == self.newline:
            return token_ids[len(self.newline) :]
        return self.tokenizer.encode(text, add_special_tokens=False)
